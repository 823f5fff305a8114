"""VIGOR (arXiv 2607.22002).

The paper has no official code, so these choices are ours: the variance is the population's,
survivors round up, a round's rollouts round half up, and scores within a relative 1e-11 tie.
`budget` is ours too, and so is auditing the pruned prompts that come first in the order of ties.
"""

import math
from fractions import Fraction
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from vigor_core.arrays import Bools, Ints, ranking, split_evenly
from vigor_core.settings import ComparableRollouts
from vigor_core.strategy import Budgeted, Cost, Round, Rounds
from vigor_core.tally import Tally
from vigor_proto.limits import MAX_PROMPTS, MAX_ROLLOUTS_PER_PROMPT


class Vigor(Budgeted):
    """Each round gives more rollouts to fewer prompts: those whose rewards vary most."""

    name: ClassVar[str] = "vigor"

    initial_rollouts: ComparableRollouts = 2
    """For each prompt in the first round."""
    rounds: Rounds = 4
    """The number of rounds, the first included."""
    keep_fraction: float = Field(0.5, gt=0, le=1)
    """The share of active prompts that go on to the next round, rounded up."""
    growth: float = Field(2.0, ge=1, le=MAX_ROLLOUTS_PER_PROMPT)
    """Each round adds this many times the rollouts of the round before."""
    score: Literal["variance", "variance_then_difficulty", "random", "difficulty"] = "variance"
    """What ranks prompts at a cut. `variance_then_difficulty` gives a tie to the lower mean reward,
    so spare places go to unsolved prompts. `random` and `difficulty` are the paper's ablations."""
    audit: int = Field(0, ge=0, le=MAX_PROMPTS)
    """Pruned prompts that get further rollouts, outside training, to see what the cuts missed."""
    audit_rollouts: ComparableRollouts = 8
    """Further rollouts for each audited prompt."""

    def next_round(self, batch: Tally) -> Round:
        if batch.round == 0:
            active = batch.ranked()
        else:
            # The others were pruned earlier, and are open only as candidates for the audit.
            ranked = self._ranked(batch, batch.size == sum(self._added[: batch.round]))
            active = ranked[: self._survivors(len(ranked))]

        rollouts = len(active) * self._added[batch.round]
        last = batch.round == self.rounds - 1
        if self.budget is not None and (last or batch.spent + rollouts >= self.budget):
            rollouts, last = self.budget - batch.spent, True
        more = batch.give(active, split_evenly(rollouts, len(active)) if len(active) else 0)

        if not self.audit:
            return Round(more, last=last)
        audited = batch.where(batch.ranked(among=more == 0)[: self.audit])
        if last:
            return Round(more + audited * self.audit_rollouts, last=True, audit=audited)
        return Round(more, hold=audited)

    def cost(self, prompts: int) -> Cost:
        self.require_budget_for(prompts, self.initial_rollouts)
        active, total, largest = prompts, 0, 0
        for added in self._added[:-1]:
            total, largest = total + active * added, largest + added
            active = self._survivors(active)
        pruned_largest = largest + self.audit_rollouts if self.audit else 0
        audit = min(self.audit, prompts) * self.audit_rollouts
        if self.budget is None:
            last = self._added[-1]
            return Cost(total + active * last + audit, max(largest + last, pruned_largest))
        topped_up = largest + math.ceil((self.budget - total) / active)
        return Cost(self.budget + audit, max(topped_up, largest, pruned_largest))

    def _ranked(self, batch: Tally, active: Bools) -> Ints:
        if self.score == "random":
            return batch.ranked(among=active)
        if self.score == "variance":
            return batch.ranked(batch.variance, active)
        hardest_first = batch.ranked(-batch.mean, active)
        if self.score == "difficulty":
            return hardest_first
        return hardest_first[ranking(batch.variance[hardest_first], np.arange(len(hardest_first)))]

    def _survivors(self, active: int) -> int:
        # As a decimal fraction: in floats, ceil(0.28 * 25) is 8.
        return math.ceil(Fraction(str(self.keep_fraction)) * active)

    @cached_property
    def _added(self) -> tuple[int, ...]:
        """Rollouts for each active prompt, by round."""
        growth = Fraction(str(self.growth))
        numerator, denominator = self.initial_rollouts, 1
        added: list[int] = []
        while len(added) < self.rounds and sum(added) <= MAX_ROLLOUTS_PER_PROMPT:
            added.append((2 * numerator + denominator) // (2 * denominator))
            numerator, denominator = numerator * growth.numerator, denominator * growth.denominator
        return tuple(added)

    @model_validator(mode="after")
    def _fits_a_group(self) -> Self:
        if sum(self._added) > MAX_ROLLOUTS_PER_PROMPT:
            raise ValueError(
                f"a prompt could get more than {MAX_ROLLOUTS_PER_PROMPT} rollouts; "
                "lower initial_rollouts, rounds or growth"
            )
        return self
