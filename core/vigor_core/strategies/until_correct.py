"""Sampling until a success, in doubling rounds."""

from typing import ClassVar, Self

from pydantic import model_validator

from vigor_core.settings import Rollouts
from vigor_core.strategy import Cost, Round, Strategy
from vigor_core.tally import Tally


class UntilCorrect(Strategy):
    """Doubles a prompt's rollouts until one is correct. Made for the `likelihood` advantage."""

    name: ClassVar[str] = "until_correct"
    independent: ClassVar[bool] = True

    initial_rollouts: Rollouts = 1
    """For each prompt in the first round."""
    max_rollouts: Rollouts = 8
    """The most for a prompt."""

    def next_round(self, batch: Tally) -> Round:
        size = min(self.initial_rollouts * 2**batch.round, self.max_rollouts)
        return Round((batch.correct == 0) * (size - batch.size), last=size == self.max_rollouts)

    def cost(self, prompts: int) -> Cost:
        return Cost(prompts * self.max_rollouts, self.max_rollouts)

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.initial_rollouts > self.max_rollouts:
            raise ValueError("initial_rollouts must be at most max_rollouts")
        return self
