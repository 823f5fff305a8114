"""Pilot-Commit (github.com/databricks/pilot-commit).

The defaults are 4 + 4 rollouts where the source has 16 + 48, and there are at most ten waves. A
prompt that is carried to the next step is piloted again there, so that no rollout is stale.
"""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from vigor_core.settings import ComparableRollouts, Rollouts, Share
from vigor_core.strategies.waves import Waves
from vigor_core.strategy import Cost, Return, Round
from vigor_core.tally import Tally


class PilotCommit(Waves):
    """Tries many prompts with a few rollouts, and commits more to those of middling difficulty."""

    name: ClassVar[str] = "pilot_commit"

    pilot_rollouts: ComparableRollouts = 4
    """For each prompt tried."""
    commit_rollouts: Rollouts = 4
    """Added for each prompt that is kept."""
    min_pass_rate: Share = 0.125
    """The lowest pass rate of a pilot whose prompt is kept."""
    max_pass_rate: Share = 0.75
    """The highest pass rate of a pilot whose prompt is kept."""

    def next_round(self, batch: Tally) -> Round:
        rate = batch.correct / np.maximum(batch.size, 1)
        buffer = (batch.size > 0) & (rate >= self.min_pass_rate) & (rate <= self.max_pass_rate)
        wanted, wave = self.wanted(batch.prompts), self.next_wave(batch)
        if buffer.sum() < wanted and wave.any():
            return Round(wave * self.pilot_rollouts, hold=buffer | (batch.size == 0), drop=True)
        drawn = batch.ranked(among=buffer)[:wanted]
        return Round(batch.give(drawn, self.commit_rollouts), drop=True, last=True)

    def cost(self, prompts: int) -> Cost:
        pilots = self.most_tried(prompts) * self.pilot_rollouts
        commits = self.wanted(prompts) * self.commit_rollouts
        return Cost(pilots + commits, self.pilot_rollouts + self.commit_rollouts)

    def after_drop(self, correct: Sequence[bool]) -> Return:
        if self.min_pass_rate <= sum(correct) / len(correct) <= self.max_pass_rate:
            return "at_once"
        return "never" if all(correct) else "next_epoch"

    @model_validator(mode="after")
    def _some_pilot_can_pass(self) -> Self:
        rates = np.arange(self.pilot_rollouts + 1) / self.pilot_rollouts
        if not ((rates >= self.min_pass_rate) & (rates <= self.max_pass_rate)).any():
            raise ValueError("no pilot can score between min_pass_rate and max_pass_rate")
        return self
