"""What a caller remembers of each prompt, and sends as its `prior`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from vigor_proto.batches import Prior

Visits = Mapping[str, Sequence[bool]]
"""For each prompt of a step: whether each of its fresh rollouts was correct."""


class Priors(ABC):
    """A record for each prompt seen. `records` is its whole state, and is plain JSON."""

    def __init__(self) -> None:
        self.records: dict[str, Any] = {}

    @abstractmethod
    def observe(self, visits: Visits) -> None: ...

    @abstractmethod
    def prior(self, prompt_id: str) -> Prior | None: ...


def add_decayed(records: dict[str, Any], visits: Visits, decay: float) -> None:
    """Count wins and losses. Each visit fades the earlier ones, since the policy has moved on."""
    for prompt_id, correct in visits.items():
        wins, losses = records.get(prompt_id, (0.0, 0.0))
        won = sum(correct)
        records[prompt_id] = [decay * wins + won, decay * losses + len(correct) - won]


class DecayedCounts(Priors):
    def observe(self, visits: Visits) -> None:
        add_decayed(self.records, visits, decay=0.7)

    def prior(self, prompt_id: str) -> Prior | None:
        if prompt_id not in self.records:
            return None
        wins, losses = self.records[prompt_id]
        return Prior(mean_reward=wins / (wins + losses), rollouts=wins + losses)
