"""Trains whatever runs the results file lacks, then prints the ranking."""

import argparse
from pathlib import Path

import torch

from benchmarks.learning.report import Tuned, findings_of, plot, table
from benchmarks.learning.search import REPORTED_SEEDS, RESULTS, Results
from benchmarks.learning.setups import setups
from benchmarks.learning.task import REGIMES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new file starts afresh")
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results, by_regime = Results(args.results), {}
    for regime in REGIMES:
        tuned = {}
        for name, setup in setups(regime).items():
            lr = results.best_rate(regime, setup)
            tuned[name] = Tuned(lr, results.of(regime, setup, lr, REPORTED_SEEDS))
        by_regime[regime] = findings_of(tuned)
        print(f"{regime}\n\n{table(tuned, by_regime[regime])}\n", flush=True)
    if args.plot:
        plot(by_regime, args.plot)


if __name__ == "__main__":
    main()
