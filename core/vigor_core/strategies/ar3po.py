"""AR3PO's adaptive rollout (arXiv 2509.25808).

It is written from a third party's description of the paper.
"""

from typing import ClassVar

from vigor_core.settings import ComparableRollouts
from vigor_core.strategy import Cost, Round, Rounds, Strategy
from vigor_core.tally import Tally


class Ar3po(Strategy):
    """Samples a prompt until it has one correct rollout."""

    name: ClassVar[str] = "ar3po"
    independent: ClassVar[bool] = True

    rollouts: ComparableRollouts = 4
    """Added in each round."""
    rounds: Rounds = 2
    """The most rounds for a prompt."""

    def next_round(self, batch: Tally) -> Round:
        return Round((batch.correct == 0) * self.rollouts, last=batch.round == self.rounds - 1)

    def cost(self, prompts: int) -> Cost:
        return Cost(prompts * self.rounds * self.rollouts, self.rounds * self.rollouts)
