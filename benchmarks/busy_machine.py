"""A step of the demo beside other programs that want every core.

Each setting trains the same seeded steps through `vigor train`, at a quarter of the demo's batch.
The other programs are busy loops, each in a session of its own, as from other terminals. With
`--busy 0` it shows what a setting costs on an idle machine.

How long idle threads spin matters little. In one run on two cores with the threads unconfined, a
GOMP_SPINCOUNT of 0, 300 and 2,000 gave 20.2, 21.5 and 21.2 s a step, and one thread 12.8 s.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from tests.support.processes import ROOT, VIGOR

SMALLER = ["--batch.prompts=8", "--replay.updates=1", "--data.eval=null", "--run.steps=100"]
# It ends when its input does, so it cannot outlive this process.
BUSY_LOOP = (
    "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: sum(range(10**5))"
)
UNCONFINED = """
from vigor_cli import main
from vigor_cli.stack.cores import CoreKeeper
CoreKeeper.update = lambda *_: None
main.main()
"""
THREAD_VARIABLES = ("OMP_", "GOMP_", "KMP_", "MKL_")


def variables(setting: str) -> dict[str, str]:
    own = {"default": {}, "unconfined": {}, "one-thread": {"OMP_NUM_THREADS": "1"}}
    kept = {k: v for k, v in os.environ.items() if not k.startswith(THREAD_VARIABLES)}
    return kept | own.get(setting, {"GOMP_SPINCOUNT": setting})


@contextlib.contextmanager
def busy_programs(count: int) -> Iterator[None]:
    command = [sys.executable, "-S", "-c", BUSY_LOOP]
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            )
        yield


def measure(setting: str, busy: int, steps: int) -> list[dict]:
    """The metrics of the steps after the first, which warms up."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        program = [sys.executable, "-c", UNCONFINED] if setting == "unconfined" else VIGOR
        command = [*program, "train", ROOT / "configs/quickstart.toml", f"--run.dir={folder}"]
        with subprocess.Popen(
            [*command, *SMALLER], env=variables(setting), stdout=subprocess.PIPE, text=True
        ) as run:
            try:
                ended = (line for line in run.stdout if line.startswith("step "))
                next(ended)
                with busy_programs(busy):
                    for _ in range(steps):
                        next(ended)
            finally:
                run.kill()  # Its services end with it, and it saves no checkpoint.
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return list(map(json.loads, lines[1 : steps + 1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 2 * os.cpu_count()])
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["default", "unconfined", "one-thread"],
        help="unconfined never keeps threads on one core; a number is a value of GOMP_SPINCOUNT",
    )
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    phases = ("generate", "train", "replay", "push")
    print(f"| busy programs | setting | seconds a step | {' | '.join(phases)} |\n{'|---' * 7}|")
    for busy in args.busy:
        for setting in args.settings:
            lines = measure(setting, busy, args.steps)
            seconds = [fmean(line["step_s"] for line in lines)]
            seconds += [fmean(line["time"][phase] for line in lines) for phase in phases]
            cells = " | ".join(f"{each:.2f}" for each in seconds)
            print(f"| {busy} | {setting} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
