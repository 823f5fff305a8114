"""XRPO's allocator (arXiv 2510.06672).

It follows the authors' code, without the in-context examples and the novelty bonus. The last round
takes the remainder of the budget, so that the total is exact.
"""

import heapq
import math
from collections import defaultdict
from functools import cache
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from vigor_core.arrays import Floats, Ints
from vigor_core.settings import ComparableRollouts
from vigor_core.strategy import MAX_ROUNDS, Budgeted, Cost, Round
from vigor_core.tally import Tally
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT


class Xrpo(Budgeted):
    """Gives each next rollout to the prompt whose confidence interval it would narrow most."""

    name: ClassVar[str] = "xrpo"

    rollouts: ComparableRollouts = 8
    """The mean for a prompt. A `budget` replaces it."""
    initial_rollouts: ComparableRollouts = 4
    """For each prompt in the first round."""
    rounds: int = Field(3, ge=2, le=MAX_ROUNDS)
    """The first round included."""
    exploration: float = Field(0.1, ge=0, le=1000)
    """The weight of the bonus for prompts with few rollouts."""

    def next_round(self, batch: Tally) -> Round:
        if batch.round == 0:
            return Round(self.initial_rollouts)
        remaining = max(self.total(len(batch), self.rollouts) - batch.spent, 0)
        rounds_left = self.rounds - batch.round
        more = self._distribute(batch, math.ceil(remaining / rounds_left))
        return Round(more, hold=True, last=rounds_left == 1)

    def cost(self, prompts: int) -> Cost:
        self.require_budget_for(prompts, self.initial_rollouts)
        total = self.total(prompts, self.rollouts)
        to_one = min(total - self.initial_rollouts * (prompts - 1), MAX_ROLLOUTS_PER_PROMPT)
        return Cost(total, max(to_one, math.ceil(total / prompts)))

    def _distribute(self, batch: Tally, rollouts: int) -> Ints:
        deviation = np.sqrt(batch.variance * batch.size / (batch.size - 1))
        order = batch.ranked(deviation)
        by_rank = deviation[order].tolist()
        # Among prompts of one size the largest deviation always wins, so only each size's best
        # is compared: placing a rollout takes one pass over the sizes, not over the prompts.
        ranks_by_size: dict[int, list[int]] = defaultdict(list)
        for rank, size in enumerate(batch.size[order].tolist()):
            ranks_by_size[size].append(rank)
        narrowing, rarity = _by_size()
        gains = np.full(len(narrowing), -np.inf)

        def refresh(size: int) -> None:
            ranks = ranks_by_size[size]
            has_room = ranks and size < MAX_ROLLOUTS_PER_PROMPT
            gains[size] = by_rank[ranks[0]] * narrowing[size] if has_room else -np.inf

        for size in list(ranks_by_size):
            refresh(size)
        given, end = [0] * len(batch), max(ranks_by_size) + 1
        for j in range(min(rollouts, int((MAX_ROLLOUTS_PER_PROMPT - batch.size).sum()))):
            bonus = self.exploration * math.sqrt(math.log(1 + max(j, 1)))
            size = int((gains[:end] + bonus * rarity[:end]).argmax())
            rank = heapq.heappop(ranks_by_size[size])
            heapq.heappush(ranks_by_size[size + 1], rank)
            given[rank] += 1
            refresh(size)
            refresh(size + 1)
            end = max(end, size + 2)
        return batch.give(order, np.array(given))

    @model_validator(mode="after")
    def _has_rollouts_to_allocate(self) -> Self:
        if self.budget is None and self.initial_rollouts >= self.rollouts:
            raise ValueError("initial_rollouts must be below rollouts")
        return self


@cache
def _by_size() -> tuple[Floats, Floats]:
    """By group size: how much one more rollout narrows the 95% interval, and 1 / sqrt(size)."""
    # Imported late: it takes longer than all the rest of this package.
    from scipy.special import stdtrit

    sizes = np.maximum(np.arange(MAX_ROLLOUTS_PER_PROMPT + 2), 2)
    half_width = stdtrit(sizes - 1, 0.975) / np.sqrt(sizes)
    return half_width[:-1] - half_width[1:], 1 / np.sqrt(sizes[:-1])
