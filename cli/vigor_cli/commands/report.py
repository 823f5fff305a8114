"""`vigor report RUN…`."""

import argparse
from pathlib import Path

from vigor_trainer.report import write_report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="default: report.html, in the run's folder or, for several, in this one",
    )


def run(args: argparse.Namespace) -> None:
    folders = list(dict.fromkeys(args.runs))
    output = args.output or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    write_report(folders, output)
    print(output)
