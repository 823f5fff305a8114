"""How well the example of `vigor init --agent` learns, and how long it takes.

Each seed is one `vigor train` of the example as it is written. Run again, this goes on with the
seeds that `--results` lacks.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from vigor_cli.compare.analysis import estimate
from vigor_trainer.store.folder import RunFolder

VIGOR = [sys.executable, "-m", "vigor_cli"]
# Two different guesses among six colors: the most that a policy wins without reading the clue.
WITHOUT_FEEDBACK = 2 / 6
_TIMEOUT_S = 1800


def train(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*VIGOR, "init", "--agent", folder], check=True, capture_output=True)
        started, cpu_before = time.monotonic(), _cpu_s()
        command = [*VIGOR, "train", "train.toml", f"--run.seed={seed}"]
        subprocess.run(command, cwd=folder, check=True, timeout=_TIMEOUT_S)
        lines = RunFolder(Path(folder, "runs/game")).metrics.read()
    scores = [line["eval_reward"] for line in lines if "eval_reward" in line]
    times = {"wall_s": time.monotonic() - started, "cpu_s": _cpu_s() - cpu_before}
    return {"seed": seed, "before": scores[0], "after": scores[-1], **times}


def _cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=Path(".cache/agent_example.jsonl"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    runs = {run["seed"]: run for run in map(json.loads, args.results.read_text().splitlines())}
    for seed in range(args.seeds):
        if seed not in runs:
            runs[seed] = train(seed)
            with args.results.open("a") as results:
                print(json.dumps(runs[seed]), file=results)
    print(f"{len(runs)} seeds; without the clue, a policy wins at most {WITHOUT_FEEDBACK:.2f}")
    for name in ("before", "after", "wall_s", "cpu_s"):
        found = estimate(np.array([run[name] for run in runs.values()]))
        interval = f" (95%: {found.low:.2f} to {found.high:.2f})" if len(runs) > 1 else ""
        print(f"{name}: {found.mean:.2f}{interval}")


if __name__ == "__main__":
    main()
