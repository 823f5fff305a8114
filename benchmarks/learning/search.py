"""The learning-rate search, and the file that makes it resumable."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from benchmarks.learning.task import REGIMES
from benchmarks.learning.training import EVALUATIONS, ROLLOUTS, Result, Setup, train

RESULTS = Path(__file__).with_name("results.jsonl")
TUNING_SEEDS = (100,)
REPORTED_SEEDS = (0, 1, 2, 3, 4)
_FIRST_RATES = (0.001, 0.002, 0.004)
_MOST_RATES = 6


class Results:
    """Finished runs, a line each. A run that is not there yet is trained and added."""

    def __init__(self, path: Path, rollouts: int = ROLLOUTS) -> None:
        self._path, self._rollouts = path, rollouts
        lines = path.read_text().splitlines() if path.exists() else []
        self._runs = {tuple(key): Result(*result) for key, result in map(json.loads, lines)}

    def of(self, regime: str, setup: Setup, lr: float, seeds: Iterable[int]) -> list[Result]:
        return [self._run(regime, setup, lr, seed) for seed in seeds]

    def best_rate(self, regime: str, setup: Setup) -> float:
        """Rates a factor of 2 apart, and further ones for as long as the best is at an end."""

        def late_score(lr: float) -> float:
            runs = self.of(regime, setup, lr, TUNING_SEEDS)
            return fmean(score for run in runs for score in run.scores[-EVALUATIONS // 4 :])

        rates = list(_FIRST_RATES)
        while True:
            best = max(rates, key=late_score)
            if best not in (rates[0], rates[-1]) or len(rates) == _MOST_RATES:
                return best
            rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])

    def _run(self, regime: str, setup: Setup, lr: float, seed: int) -> Result:
        described = (
            f"{REGIMES[regime]} {self._rollouts} {setup.model_dump_json(exclude_defaults=True)}"
        )
        key = (regime, hashlib.sha256(described.encode()).hexdigest()[:8], lr, seed)
        if key not in self._runs:
            self._runs[key] = train(regime, setup, lr, seed, self._rollouts)
            # Replaced whole, so that a kill cannot leave half a line.
            lines = [json.dumps(run, separators=(",", ":")) + "\n" for run in self._runs.items()]
            (draft := self._path.with_suffix(".tmp")).write_text("".join(lines))
            draft.replace(self._path)
        return self._runs[key]
