"""What the two studies share: a method's set-ups to choose from, its tuning, and its runs."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.learning.report import Runs
from benchmarks.learning.results import Results, Scenario
from benchmarks.learning.search import late_quality, rollouts_needed
from benchmarks.learning.training import Setup

TUNING_SEED = 100
REPORTED_SEEDS = range(10, 15)


class Arm(NamedTuple):
    """One row of a comparison."""

    candidates: Sequence[Setup]
    """The best on the tuning seed is the one measured."""
    share: float = 1.0
    """The length of a run, as a share of the budget."""


class Study:
    """Runs of one scenario. Plain GRPO's set-up is the best of `plain`, and sets the target."""

    def __init__(self, results: Results, scenario: Scenario, plain: Sequence[Setup]) -> None:
        self._results, self.scenario = results, scenario
        self.plain = Arm(plain)

    def cost(self, setup: Setup, share: float) -> float:
        """On the tuning seed. A full run ranks by score, a shorter one by rollouts to target."""
        if share >= 1:
            points = self._results.curve(self.scenario, setup, TUNING_SEED, 1)
            return -late_quality(points).pass_at_1
        plain = self._results.curve(self.scenario, self.tuned(self.plain), TUNING_SEED, 1)
        target = late_quality(plain)
        points = self._results.curve(self.scenario, setup, TUNING_SEED, share, until=target)
        return rollouts_needed(points, target)

    def tuned(self, arm: Arm) -> Setup:
        if len(arm.candidates) == 1:
            return arm.candidates[0]
        return min(arm.candidates, key=lambda setup: self.cost(setup, arm.share))

    def runs(self, arm: Arm, seeds: Sequence[int] = REPORTED_SEEDS) -> Runs:
        setup = self.tuned(arm)
        return [self._results.curve(self.scenario, setup, seed, arm.share) for seed in seeds]


def changed(setup: Setup, **changes: object) -> Setup:
    return Setup.model_validate(setup.model_dump() | changes)


def with_rates(setup: Setup, *factors: float) -> list[Setup]:
    return [changed(setup, lr=float(f"{setup.lr * factor:.2g}")) for factor in factors]


def with_random_cuts(setup: Setup) -> Setup:
    """VIGOR's rounds, with the prompts that go on chosen at random."""
    return changed(setup, strategy=setup.strategy.model_dump() | {"score": "random"})
