"""Knapsack RL (arXiv 2509.25849).

It follows the authors' code, but is greedy where that uses dynamic programming, with the same
optimum. What the caps leave over is spread evenly, and advantages are not clipped at 5.
"""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from vigor_core.arrays import Floats, Ints, split_evenly
from vigor_core.priors import Priors, Visits
from vigor_core.settings import ComparableRollouts
from vigor_core.strategies.greedy import spend_greedily
from vigor_core.strategy import Budgeted, Cost, Round
from vigor_core.tally import Tally
from vigor_proto.batches import Prior
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT

_WINDOW = 16


class Knapsack(Budgeted):
    """Spends a batch's rollouts where they most likely give a gradient, by past pass rates."""

    name: ClassVar[str] = "knapsack"

    rollouts: ComparableRollouts = 8
    """The mean for a prompt. A `budget` replaces it."""
    min_rollouts: ComparableRollouts = 2
    """The fewest for a prompt."""
    max_rollouts: ComparableRollouts = 128
    """For a prompt that is sometimes solved. One that never was may get more."""
    min_history: float = Field(8, gt=0)
    """A prompt with fewer rewards on record gets the mean."""

    def next_round(self, batch: Tally) -> Round:
        order, total = batch.ranked(), self.total(len(batch), self.rollouts)
        p = batch.prior_mean[order].clip(0, 1)
        known = batch.prior_rollouts[order] >= self.min_history
        unsolved, partly = known & (p == 0), known & (p > 0) & (p < 1)
        if not (unsolved | partly).any():
            return Round(batch.give(order, split_evenly(total, len(batch))), last=True)

        sizes = np.where(known, self.min_rollouts, total // len(batch))
        surplus = total - int(sizes.sum()) - self._need(p[partly])
        _spread(sizes, surplus, np.flatnonzero(unsolved if unsolved.any() else known & ~partly))
        sizes[partly] = spend_greedily(
            total - int(sizes.sum()),
            p[partly],
            _gain,
            least=self.min_rollouts,
            most=self.max_rollouts,
        )
        _spread(sizes, total - int(sizes.sum()), np.arange(len(sizes)))
        return Round(batch.give(order, sizes), last=True)

    def cost(self, prompts: int) -> Cost:
        self.require_budget_for(prompts, self.min_rollouts)
        total = self.total(prompts, self.rollouts)
        return Cost(total, max(min(total, MAX_ROLLOUTS_PER_PROMPT), math.ceil(total / prompts)))

    def priors(self) -> Priors:
        return LatestRewards()

    def _need(self, p: Floats) -> int:
        """The rollouts needed for each prompt to show its rarer result with a chance of 90%."""
        rarer = np.minimum(p, 1 - p).clip(1e-9)
        return int(np.floor(math.log(0.1) / np.log1p(-rarer)).clip(0, self.max_rollouts).sum())

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_rollouts > min(self.rollouts, self.max_rollouts):
            raise ValueError("min_rollouts must be at most rollouts and max_rollouts")
        return self


def _gain(p: float, n: int) -> float:
    """The rise in the chance of a mixed group, times the information in one."""
    return (p**n * (1 - p) + (1 - p) ** n * p) * p * (1 - p) ** 2


def _spread(sizes: Ints, rollouts: int, prompts: Ints) -> None:
    """Add `rollouts` evenly, without passing the limit for one prompt."""
    while rollouts > 0 and len(prompts := prompts[sizes[prompts] < MAX_ROLLOUTS_PER_PROMPT]):
        room = MAX_ROLLOUTS_PER_PROMPT - sizes[prompts]
        shares = np.minimum(split_evenly(rollouts, len(prompts)), room)
        sizes[prompts] += shares
        rollouts -= int(shares.sum())


class LatestRewards(Priors):
    """The pass rate of the last visit, or of the latest 16 rollouts if that had fewer."""

    def observe(self, visits: Visits) -> None:
        for prompt_id, correct in visits.items():
            latest = self.records.get(prompt_id, "") + "".join("01"[right] for right in correct)
            self.records[prompt_id] = latest[-max(_WINDOW, len(correct)) :]

    def prior(self, prompt_id: str) -> Prior | None:
        if not (latest := self.records.get(prompt_id)):
            return None
        return Prior(mean_reward=latest.count("1") / len(latest), rollouts=len(latest))
