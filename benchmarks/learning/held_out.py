"""Whether SmolLM2's result from `taught` holds on new sums, and under greedy decoding.

Most held-out sums share an addition with a training prompt, and all were used in tuning. Sampled
pass@1 also rises when a model only grows surer of its first choice. So the reported runs are
trained again here, and each evaluation scores them in four ways.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.learning import report, smollm, smollm_study
from benchmarks.learning.results import Point, Results
from benchmarks.learning.setups import BEST, PLAIN, REPLAYED
from benchmarks.learning.smollm_study import BUDGET, SEEDS
from benchmarks.learning.smollm_top import NEW_SUMS, starting_policy
from benchmarks.learning.training import Setup, Spent, TrainingRun

RESULTS = Path(__file__).with_name("held_out.jsonl")
TESTS = ("held-out, sampled", "held-out, greedy", "new, sampled", "new, greedy")

_START = "taught"
_EARLY = (1 / 8, 3 / 16, 1 / 4, 5 / 16, 3 / 8)
_MARKS = {PLAIN: (1,), BEST: _EARLY, REPLAYED: _EARLY}
"""When each set-up is evaluated, as shares of the budget."""


class HeldOutStudy:
    studies = TESTS

    def __init__(self, results: Results) -> None:
        self._results = results
        tuning = Results(smollm_study.RESULTS, train=False)
        self._setups = smollm_study.SmolStudy(tuning, _START).setups

    def curves(self, test: str) -> dict[str, report.Runs]:
        return {name: [self._curve(test, name, seed) for seed in SEEDS] for name in _MARKS}

    def tables(self) -> Iterator[str]:
        rows = []
        for test in TESTS:
            plain, *rivals = self.curves(test).values()
            scores = f"{plain[0][0].pass_at_1:.2f}", report.quality_cell(plain, "pass_at_1", BUDGET)
            shares = [report.share_cell(runs, plain, BUDGET) for runs in rivals]
            rows.append([test, *scores, *shares])
        heads = ["sums, decoding", "starting pass@1", "plain GRPO's", BEST, REPLAYED]
        yield report.markdown(heads, rows)

    def _curve(self, test: str, name: str, seed: int) -> list[Point]:
        setup = self._setups[name]
        return self._results.points(test, setup, seed, lambda: _trained(setup, seed, _MARKS[name]))


def _trained(setup: Setup, seed: int, marks: tuple[float, ...]) -> dict[str, list[Point]]:
    policy = starting_policy(_START, with_new_sums=True)
    curves: dict[str, list[Point]] = {test: [] for test in TESTS}
    spent, steps = Spent(), TrainingRun(policy, setup, seed).steps()
    for mark in (0, *marks):
        while spent.rollouts < mark * BUDGET:
            spent = next(steps)
        qualities = (*policy.qualities(smollm.HELD_OUT), *policy.qualities(NEW_SUMS))
        for test, quality in zip(TESTS, qualities, strict=True):
            curves[test].append(Point.of(spent, quality))
    return curves
