"""Sampling each prompt until it has so many correct rollouts."""

from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from vigor_core.settings import Rollouts
from vigor_core.strategy import Cost, Round, Strategy
from vigor_core.tally import Tally

# A round adds at least one rollout for each so many that a prompt has had. The largest group then
# stays within the limit on rounds.
_SLOWEST_GROWTH = 32


class Collect(Strategy):
    """Asks for as many rollouts as a prompt still lacks correct ones. For collecting answers.

    Past 64 rollouts the rounds grow, so a prompt may then get a few more than it needed.
    """

    name: ClassVar[str] = "collect"
    independent: ClassVar[bool] = True

    correct: Rollouts = 1
    """A prompt stops with this many correct rollouts."""
    max_rollouts: Rollouts = 16
    """The most rollouts for a prompt."""

    def next_round(self, batch: Tally) -> Round:
        lacking = self.correct - batch.correct
        wanted = np.maximum(lacking, batch.size // _SLOWEST_GROWTH)
        return Round(np.where(lacking > 0, np.minimum(wanted, self.max_rollouts - batch.size), 0))

    def cost(self, prompts: int) -> Cost:
        return Cost(prompts * self.max_rollouts, self.max_rollouts)

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.correct > self.max_rollouts:
            raise ValueError(
                f"{self.max_rollouts} rollouts cannot hold {self.correct} correct ones; "
                "ask for fewer, or allow more rollouts"
            )
        return self
