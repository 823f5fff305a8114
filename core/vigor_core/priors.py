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

    def retired(self, prompt_id: str) -> bool:
        """Whether the prompt has left the data set for good."""
        return False


class DecayedCounts(Priors):
    """Wins and losses. Each visit fades the earlier ones, since the policy has moved on."""

    def __init__(self, decay: float = 0.7) -> None:
        super().__init__()
        self._decay = decay

    def counts(self, prompt_id: str) -> tuple[float, float]:
        wins, losses = self.records.get(prompt_id, (0.0, 0.0))
        return wins, losses

    def observe(self, visits: Visits) -> None:
        for prompt_id, correct in visits.items():
            wins, losses = self.counts(prompt_id)
            self.records[prompt_id] = [
                self._decay * wins + sum(correct),
                self._decay * losses + len(correct) - sum(correct),
            ]

    def prior(self, prompt_id: str) -> Prior | None:
        wins, losses = self.counts(prompt_id)
        if wins + losses == 0:
            return None
        return Prior(mean_reward=wins / (wins + losses), rollouts=wins + losses)
