"""The baseline."""

import math
from typing import ClassVar

from vigor_core.arrays import split_evenly
from vigor_core.settings import Rollouts
from vigor_core.strategy import Budgeted, Cost, Round
from vigor_core.tally import Tally


class Uniform(Budgeted):
    """Every prompt gets the same number of rollouts, as in plain GRPO."""

    name: ClassVar[str] = "uniform"

    rollouts: Rollouts = 8
    """For each prompt. A `budget` replaces it."""

    def next_round(self, batch: Tally) -> Round:
        shares = split_evenly(self.total(len(batch), self.rollouts), len(batch))
        return Round(batch.give(batch.ranked(), shares), last=True)

    def cost(self, prompts: int) -> Cost:
        self.require_budget_for(prompts, 1)
        total = self.total(prompts, self.rollouts)
        return Cost(total, math.ceil(total / prompts))
