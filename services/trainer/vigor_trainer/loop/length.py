"""How far a run has come, and how far it goes."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from vigor_trainer.config import Config


@dataclass(frozen=True)
class Position:
    step: int = 0
    """Steps completed, which is also the policy's version."""
    rollouts: int = 0
    """Generated so far."""


@dataclass(frozen=True)
class Length:
    """Exactly one of the two is set."""

    steps: int | None
    rollouts: int | None

    @classmethod
    def of(cls, config: Config, rows: int) -> Self:
        run = config.run
        if run.epochs is None:
            return cls(run.steps, run.rollouts)
        return cls(math.ceil(Fraction(str(run.epochs)) * rows / config.batch.prompts), None)

    def progress(self, position: Position) -> float:
        """From 0 to 1, which it is once the run is over."""
        done = position.step if self.steps else position.rollouts
        return min(1.0, done / (self.steps or self.rollouts or 1))

    def includes(self, step: int) -> bool:
        """Whether the run may take that step."""
        return self.steps is None or step <= self.steps
