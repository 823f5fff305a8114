"""The demo's task at staleness 0 and at 1, through the real services, with pushes that interrupt.

The demo's five-token rollouts would all end long before the next push. So at staleness 1 the engine
is paused from the end of each batch until that step's push, as if its rollouts took that long.
A run takes about two CPU-minutes. Finished runs are kept in `--results`, and not repeated.
"""

import argparse
import contextlib
import json
import signal
import subprocess
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np

from tests.support.processes import ROOT, VIGOR, Server, vigor_server, wait_until
from vigor_cli.compare.analysis import estimate
from vigor_client import AllocatorError, Client

CONFIG = ROOT / "configs/quickstart.toml"
DEMO = tomllib.loads(CONFIG.read_text())
STEPS = range(1, DEMO["run"]["steps"] + 1)
RUN_TIMEOUT_S = 3600
# With fewer places than a batch has rollouts, the next batch is still running when this one ends.
ALLOCATOR_FLAGS = ["--engine-concurrency", 32, "--engine-health-timeout-s", RUN_TIMEOUT_S]


def train(staleness: int, seed: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine = stack.enter_context(vigor_server("engine", "--model", DEMO["model"]["name"]))
        verifier = stack.enter_context(vigor_server("verifier", "--workers", 1))
        services = ["--engine", engine.url, "--verifier", verifier.url]
        allocator = stack.enter_context(vigor_server("allocator", *services, *ALLOCATOR_FLAGS))
        client = stack.enter_context(Client(allocator.url))
        command = [*VIGOR, "train", str(CONFIG), f"--allocator.url={allocator.url}"]
        command += [f"--run.dir={folder}", f"--run.seed={seed}"]
        command += [f"--trainer.max_staleness={staleness}"]
        trainer = stack.enter_context(subprocess.Popen(command))
        stack.callback(trainer.kill)
        for step in STEPS[:-1] if staleness else ():
            pause_until_push(step, engine, client, trainer, folder)
        assert trainer.wait(RUN_TIMEOUT_S) == 0, "the trainer failed"
        lines = [json.loads(text) for text in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "before": lines[0]["eval_reward"],
        "after": lines[-1]["eval_reward"],
        "rollouts": sum(line.get("generated_rollouts", 0) for line in lines),
        "continued": sum(line.get("continued_rollouts", 0) for line in lines),
    }


def pause_until_push(
    step: int, engine: Server, client: Client, trainer: subprocess.Popen[bytes], folder: Path
) -> None:
    def batch_has_ended() -> bool:
        assert trainer.poll() is None, "the trainer failed"
        with contextlib.suppress(AllocatorError):
            return client.progress(f"{client.policy().run}-step{step}").status == "completed"
        return False

    def weights_are_written() -> bool:
        assert trainer.poll() is None, "the trainer failed"
        return any(folder.glob(f"weights/v{step}-*"))

    wait_until(batch_has_ended, f"step {step}'s batch", RUN_TIMEOUT_S)
    engine.signal(signal.SIGSTOP)
    wait_until(weights_are_written, f"step {step}'s push", RUN_TIMEOUT_S)
    time.sleep(0.5)  # For the push to reach the engine.
    engine.signal(signal.SIGCONT)


def with_interval(values: list[float]) -> str:
    mean = estimate(np.array(values))
    return f"{mean.mean:.3f}" + (f" ({mean.low:.3f} to {mean.high:.3f})" if values[1:] else "")


def main(results: Path, stalenesses: list[int], seeds: list[int]) -> None:
    results.mkdir(parents=True, exist_ok=True)
    scores = {}
    for staleness in stalenesses:
        files = [results / f"staleness-{staleness}-seed-{seed}.json" for seed in seeds]
        for seed, file in zip(seeds, files, strict=True):
            if not file.exists():
                file.write_text(json.dumps(train(staleness, seed)))
        runs = [json.loads(file.read_text()) for file in files]
        scores[staleness] = [run["after"] for run in runs]
        print(
            f"staleness {staleness}: held-out reward from"
            f" {with_interval([run['before'] for run in runs])}"
            f" to {with_interval(scores[staleness])}, by seed {scores[staleness]};"
            f" {sum(run['continued'] for run in runs)} of {sum(run['rollouts'] for run in runs)}"
            " rollouts had several versions"
        )
    first, *others = stalenesses
    for other in others:
        gaps = np.subtract(scores[other], scores[first]).tolist()
        print(f"staleness {other} minus {first}, paired by seed: {with_interval(gaps)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/stale-learning"))
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    main(options.results, options.staleness, options.seeds)
