"""What the training loop needs from a model and its task."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn


class Answer(NamedTuple):
    """One rollout."""

    problem: int
    tokens: tuple[int, ...]


class Quality(NamedTuple):
    """Means over the held-out problems, at temperature 1."""

    pass_at_1: float
    pass_at_8: float
    entropy: float
    """Of a whole answer, in nats."""

    @classmethod
    def of(cls, pass_rates: np.ndarray, entropy: float) -> "Quality":
        return cls(float(pass_rates.mean()), float(1 - ((1 - pass_rates) ** 8).mean()), entropy)


Forward = Callable[[], Tensor]
"""Each token's logprob under the current weights, answer after answer."""


class Policy(Protocol):
    problems: Sequence[int]
    """Those to train on."""

    def parameters(self) -> Iterable[nn.Parameter]: ...

    def sample(self, problems: Sequence[int], random: np.random.Generator) -> list[Answer]: ...

    def reward(self, answer: Answer) -> float: ...

    def prepare(self, answers: Sequence[Answer]) -> Forward:
        """Does once whatever does not depend on the trained weights."""

    def evaluate(self) -> Quality: ...
