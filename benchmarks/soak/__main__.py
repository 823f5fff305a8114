"""Trains a tiny real model twice on two allocator replicas: undisturbed, and while each part is
killed, frozen and sent SIGTERM, during a batch and during a push. The weights must be the same.

Other arguments go to `vigor train`. With `--trainer.max_staleness` above 0, timing decides which
version writes a token, so the run only has to finish.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.soak.cluster import Cluster, Command
from tests.support.processes import Server, wait_until
from tests.support.tiny_models import save_tiny_model
from tests.support.training import largest_difference, steps, write_experiment
from vigor_cli.launching import QUIET_LIBRARIES
from vigor_trainer.config import load_config
from vigor_trainer.store.folder import RunFolder

SPARE = ("leader", "other replica", "one engine")
"""The run must go on while one of these is away."""
PARTS = (*SPARE, "both replicas", "both engines", "verifier", "Redis", "trainer")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
FAULTS = list(itertools.product(PARTS, SIGNALS, ("batch", "push")))
FREEZE_S = 4  # Longer than the lease, the engines' health timeout and `allocator.silence_s`.
SETTINGS = [
    '--data.task={type = "custom", name = "checksum"}',
    "--verifier.plugins=[]",
    "--allocator.silence_s=3",
    "--batch.prompts=2",
    "--strategy.rounds=2",
    "--checkpoint.every=10",
    "--optimizer.lr=1e-4",
]


class Run:
    def __init__(self, trainer: Command, folder: RunFolder) -> None:
        self.trainer, self.folder = trainer, folder

    @property
    def step(self) -> int:
        path = self.folder.metrics.path
        return path.read_bytes().count(b"\n") - 1 if path.exists() else 0

    def until(self, condition: Callable[[], object], what: str, pause: float = 0.02) -> None:
        def is_met() -> object:
            if not self.trainer.process.is_alive() and not condition():
                sys.exit(
                    f"the trainer ended before {what}:\n{self.trainer.log.read_text()[-3000:]}"
                )
            return condition()

        wait_until(is_met, what, pause=pause)

    def go_on(self, count: int = 1) -> None:
        wanted = self.step + count
        self.until(lambda: self.step >= wanted, f"step {wanted}")

    def finish(self, last: int) -> None:
        while self.step < last:
            self.go_on()
        self.trainer.wait()
        assert self.trainer.process.exitcode == 0, self.trainer.log.read_text()[-3000:]


def strike(cluster: Cluster, run: Run, fault: tuple, rng: random.Random) -> float:
    """Returns the seconds from the signal until the run has taken two more steps."""
    part, number, moment = fault
    victims = _victims(cluster, run, part, rng)
    time.sleep(rng.uniform(0, 0.1))
    run.until(lambda: cluster.is_in(moment), f"a {moment}", pause=0.002)
    began, step = time.monotonic(), run.step
    for victim in victims:
        victim.signal(number)
    if part in SPARE:
        run.go_on(2)  # The first may have been nearly done.
        stood_s = time.monotonic() - began
    elif number == signal.SIGSTOP:
        time.sleep(FREEZE_S)
    for victim in victims:
        _bring_back(victim, number)
    if part not in SPARE:
        run.until(lambda: run.step > step + 1, f"step {step + 2}")
        stood_s = time.monotonic() - began
    return stood_s


def _victims(cluster: Cluster, run: Run, part: str, rng: random.Random) -> list:
    if part in ("leader", "other replica"):
        return [cluster.leader_first()[part != "leader"]]
    return {
        "one engine": [rng.choice(cluster.engines)],
        "both replicas": cluster.allocators,
        "both engines": cluster.engines,
        "verifier": [cluster.verifier],
        "Redis": [cluster.redis],
        "trainer": [run.trainer],
    }[part]


def _bring_back(victim: Command | Server, number: int) -> None:
    if number == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
        return
    if isinstance(victim, Command):
        victim.wait()
    else:
        victim.process.wait(120)
    victim.kill()
    victim.start()


def soak(folder: Path, last: int, seed: int, overrides: list[str]) -> bool:
    rng, model = random.Random(seed), save_tiny_model(folder / "model")
    config = write_experiment(folder, model)
    overrides = [*SETTINGS, f"--run.steps={last}", *overrides]
    is_repeatable = load_config(config, overrides).trainer.max_staleness == 0
    stood = collections.defaultdict(list)
    services = folder / f"seed-{seed}"
    with Cluster() as cluster:
        cluster.start(services, model)

        def begin(run: Path) -> Run:
            return Run(cluster.trainer(config, run, overrides), RunFolder(run))

        struck = begin(services / "struck")
        for count, fault in enumerate(rng.sample(FAULTS, len(FAULTS))):
            due = 1 + count * (last - 25) // len(FAULTS)
            struck.until(lambda due=due: struck.step >= due, f"step {due}")
            if struck.step > last - 8:
                break
            part, number, moment = fault
            print(
                f"step {struck.step:3}: {number.name} to {part} in a {moment}", end="", flush=True
            )
            stood[part].append(seconds := strike(cluster, struck, fault, rng))
            print(f", {seconds:.1f} s", flush=True)
        struck.finish(last)
        if is_repeatable:
            (calm := begin(folder / "calm")).finish(last)

    for part, seconds in sorted(stood.items()):
        print(f"{part:14}{len(seconds)} faults, two more steps within {max(seconds):.1f} s")
    print(f"faults: {sum(map(len, stood.values()))} of {len(FAULTS)}")
    lines = steps(struck.folder)
    errors = sum(log.read_text().count("internal error") for log in services.glob("*.log"))
    print(f"steps with a gradient: {sum(line['mixed_groups'] > 0 for line in lines)} of {last}")
    print(f"internal errors: {errors}")
    is_sound = not errors and [line["step"] for line in lines] == list(range(1, last + 1))
    if is_repeatable:
        difference = largest_difference(calm.folder, struck.folder)
        print(f"largest difference from the undisturbed run's weights: {difference}")
        is_sound = is_sound and difference == 0
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--keep", type=Path, help="keeps the logs, and the calm run for other seeds"
    )
    args, overrides = parser.parse_known_args()
    os.environ |= {"OMP_NUM_THREADS": "1", **QUIET_LIBRARIES}
    with contextlib.ExitStack() as stack:
        folder = args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sys.exit(not soak(folder.absolute(), args.steps, args.seed, overrides))


if __name__ == "__main__":
    main()
