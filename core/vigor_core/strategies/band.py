"""Sampling each prompt until it is clear whether its pass rate lies in a band."""

from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from vigor_core.arrays import Bools, Ints
from vigor_core.settings import Share
from vigor_core.strategy import MAX_ROUNDS, Cost, Round, Strategy
from vigor_core.tally import Tally

# Jeffreys' prior on a pass rate. Like real datasets, it has most of its weight near 0 and 1.
_PRIOR_CORRECT = _PRIOR_WRONG = 0.5


class Band(Strategy):
    """Keeps the prompts whose pass rate lies in a band, and drops the others. For filtering data.

    A prompt stops once all `max_rollouts` would very likely leave it on the side that it is on now.
    """

    name: ClassVar[str] = "band"
    independent: ClassVar[bool] = True

    min_pass_rate: Share = 0.2
    """The band's low end, which belongs to it."""
    max_pass_rate: Share = 0.8
    """The band's high end, which belongs to it."""
    max_rollouts: int = Field(16, ge=1, le=MAX_ROUNDS)
    """The most rollouts for a prompt."""
    confidence: float = Field(0.98, ge=0.5, le=1)
    """How sure it must be that all the rollouts would decide the same. At 1 it is certain."""
    min_correct: int = Field(0, ge=0)
    """A prompt in the band goes on until so many of its rollouts are correct."""

    def next_round(self, batch: Tally) -> Round:
        more = self.rollouts_before_a_stop(batch.correct, batch.size)
        return Round(more, drop=~self.contains(batch.correct, batch.size))

    def cost(self, prompts: int) -> Cost:
        return Cost(prompts * self.max_rollouts, self.max_rollouts)

    def contains(self, correct: Ints, rollouts: Ints | int) -> Bools:
        rate = correct / np.maximum(rollouts, 1)
        inside: Bools = (self.min_pass_rate <= rate) & (rate <= self.max_pass_rate)
        return inside

    def rollouts_before_a_stop(self, correct: Ints, rollouts: Ints | int) -> Ints:
        """The fewest further rollouts that could decide a prompt: 0 for one that is decided.

        A round of that many runs in parallel, and wastes none.
        """
        fewest: Ints = _stopping_table(self)[rollouts, correct]
        return fewest

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        low, high, most = self.min_pass_rate, self.max_pass_rate, self.max_rollouts
        if low > high:
            raise ValueError(f"the band's low end, {low:g}, is above its high end, {high:g}")
        inside = np.flatnonzero(self.contains(np.arange(most + 1), most))
        if not len(inside):
            raise ValueError(
                f"no pass rate of {most} rollouts lies from {low:g} to {high:g}; "
                "widen the band, or allow more rollouts"
            )
        if self.min_correct > inside[-1]:
            raise ValueError(
                f"a pass rate of at most {high:g} allows {inside[-1]} of {most} rollouts to be "
                f"correct, and not {self.min_correct}; ask for fewer, or allow more rollouts"
            )
        return self


@lru_cache(maxsize=32)
def _stopping_table(band: Band) -> Ints:
    """`rollouts_before_a_stop` by rollouts and correct ones, worked out from the last backwards."""
    most, doubt = band.max_rollouts, 1 - band.confidence
    table = np.zeros((most + 1, most + 1), np.int64)
    at_the_end = band.contains(np.arange(most + 1), most)
    # The chances of ending inside and outside. Each is summed by itself, so that 0 is exact.
    ends = np.array([at_the_end, ~at_the_end], np.float64)
    for size in reversed(range(most)):
        correct = np.arange(size + 1)
        next_is_correct = (correct + _PRIOR_CORRECT) / (size + _PRIOR_CORRECT + _PRIOR_WRONG)
        ends = next_is_correct * ends[:, 1:] + (1 - next_is_correct) * ends[:, :-1]
        ends_inside, ends_outside = ends
        is_decided = np.where(
            band.contains(correct, size),
            (ends_outside <= doubt) & (correct >= band.min_correct),
            ends_inside <= doubt,
        )
        soonest = 1 + np.minimum(table[size + 1, correct], table[size + 1, correct + 1])
        table[size, correct] = np.where(is_decided & (size > 0), 0, soonest)
    return table
