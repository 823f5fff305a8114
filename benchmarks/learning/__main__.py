"""Prints the learning studies' tables from the stored runs. With --train, it adds missing runs."""

import argparse
from pathlib import Path

import torch

from benchmarks.learning import held_out, report, smollm_study, tiny_study
from benchmarks.learning.results import Results

_STUDIES = {
    "tiny": (tiny_study.TinyStudy, tiny_study.RESULTS, tiny_study.BUDGET),
    "smollm": (smollm_study.SmolStudies, smollm_study.RESULTS, smollm_study.BUDGET),
    "held-out": (held_out.HeldOutStudy, held_out.RESULTS, smollm_study.BUDGET),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("study", nargs="?", choices=_STUDIES, default="tiny")
    parser.add_argument("--train", action="store_true", help="it can be stopped and run again")
    parser.add_argument(
        "--results", type=Path, help="another file of runs; a new one starts afresh"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    args = parser.parse_args()
    if args.results and not args.results.exists() and not args.train:
        parser.error(f"{args.results} does not exist; add --train to make it")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    build, stored, budget = _STUDIES[args.study]
    study = build(Results(args.results or stored, args.train))
    if args.plot:
        report.plot({name: study.curves(name) for name in study.studies}, budget, args.plot)
    for table in study.tables():
        print(f"{table}\n", flush=True)


if __name__ == "__main__":
    main()
