"""`vigor report RUN…`."""

import argparse
import re
import sys
from pathlib import Path

from vigor_trainer.report import write_report
from vigor_trainer.store.folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="default: report.html, in the run's folder or, for several, in this one",
    )
    parser.add_argument(
        "--steps",
        type=_steps,
        metavar="FIRST-LAST",
        help="show the groups of only these steps, in report-FIRST-LAST.html",
    )


def run(args: argparse.Namespace) -> None:
    folders, steps = list(dict.fromkeys(args.runs)), args.steps
    name = f"report-{steps[0]}-{steps[-1]}.html" if steps else "report.html"
    output = args.output or (folders[0] if len(folders) == 1 else Path()) / name
    first = RunFolder(folders[0].resolve())
    if len(folders) == 1 and output.resolve() == first.report and first.is_claimed():
        print("the run is going on, and its trainer keeps this current:", file=sys.stderr)
    else:
        write_report(folders, output, steps)
    print(output)


def _steps(text: str) -> range:
    found = re.fullmatch(r"([1-9]\d{0,9})(?:-(\d{1,10}))?", text)
    if not (steps := found and range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a step, or a range such as 100-120")
    return steps
