"""DAPO's dynamic sampling (arXiv 2503.14476).

It follows verl's recipe, except that after the last wave it trains on the groups that it holds,
where verl raises an error.
"""

from typing import ClassVar

import numpy as np

from vigor_core.settings import ComparableRollouts
from vigor_core.strategies.waves import Waves
from vigor_core.strategy import Cost, Round
from vigor_core.tally import Tally


class Dapo(Waves):
    """Drops flat groups, and tries new prompts until it holds enough mixed ones."""

    name: ClassVar[str] = "dapo"

    rollouts: ComparableRollouts = 8
    """For each prompt tried."""

    def next_round(self, batch: Tally) -> Round:
        missing = self.wanted(batch.prompts) - batch.kept
        taken = np.flatnonzero(batch.mixed)[:missing]
        drop = ~batch.where(taken)
        wave = self.next_wave(batch)
        if len(taken) == missing or not wave.any():
            return Round(drop=drop)
        return Round(wave * self.rollouts, hold=batch.size == 0, drop=drop)

    def cost(self, prompts: int) -> Cost:
        return Cost(self.most_tried(prompts) * self.rollouts, self.rollouts)
