"""Reinforce-Ada (arXiv 2510.04996).

It follows the authors' code. A prompt that never meets the exit rule is cut to `keep` like the
others. The baseline is the mean reward, which for rewards of 0 and 1 is their pass rate.
"""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from vigor_core.arrays import Bools
from vigor_core.settings import ComparableRollouts, Rollouts
from vigor_core.strategy import Cost, Round, Rounds, Strategy
from vigor_core.tally import Tally


class ReinforceAda(Strategy):
    """Samples a prompt until it has right and wrong answers, then trains on a few of each."""

    name: ClassVar[str] = "reinforce_ada"
    independent: ClassVar[bool] = True
    subsamples: ClassVar[bool] = True

    rollouts: Rollouts = 8
    """Added in each round."""
    rounds: Rounds = 4
    """The most rounds for a prompt."""
    keep: ComparableRollouts = 4
    """Rollouts to train on in each group."""
    exit: Literal["balanced", "positive"] = "balanced"
    """A prompt leaves with half of `keep` of each kind, or with one correct rollout."""

    def next_round(self, batch: Tally) -> Round:
        if self.exit == "balanced":
            enough = np.minimum(batch.correct, batch.size - batch.correct) >= self.keep // 2
        else:
            enough = batch.correct >= 1
        enough &= batch.size >= self.keep
        return Round(~enough * self.rollouts, last=batch.round == self.rounds - 1)

    def cost(self, prompts: int) -> Cost:
        return Cost(prompts * self.rounds * self.rollouts, self.rounds * self.rollouts)

    def subsample(self, correct: Bools) -> Bools:
        wrong = len(correct) - int(correct.sum())
        right_kept = min(int(correct.sum()), max(self.keep // 2, self.keep - wrong))
        return np.where(
            correct, correct.cumsum() <= right_kept, (~correct).cumsum() <= self.keep - right_kept
        )

    @model_validator(mode="after")
    def _generates_what_it_keeps(self) -> Self:
        if self.keep > self.rounds * self.rollouts:
            raise ValueError("keep must be at most rounds times rollouts")
        return self
