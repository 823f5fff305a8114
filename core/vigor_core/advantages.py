"""Advantages. Each uses its group's own size, so ragged groups need no padding."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from vigor_core.arrays import FLAT_WITHIN
from vigor_core.settings import Settings, by_name

_EPSILON = 1e-6


def is_mixed(rewards: Sequence[float]) -> bool:
    return len(rewards) > 1 and max(rewards) - min(rewards) > FLAT_WITHIN


def _centred(rewards: Sequence[float]) -> list[float]:
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def _deviation(rewards: Sequence[float], ddof: int = 0) -> float:
    return math.hypot(*_centred(rewards)) / math.sqrt(len(rewards) - ddof)


class Advantage(Settings):
    def scores(self, rewards: Sequence[float]) -> list[float]:
        # Rounding in the mean must not give a flat group a gradient.
        return self._of_mixed(rewards) if is_mixed(rewards) else [0.0] * len(rewards)

    def left_out(self, rewards: Sequence[float]) -> int | None:
        """A rollout that only served as the baseline."""
        return None

    @abstractmethod
    def _of_mixed(self, rewards: Sequence[float]) -> list[float]: ...


class Grpo(Advantage):
    """The distance from the group's mean, in standard deviations."""

    name: ClassVar[str] = "grpo"

    ddof: int = Field(0, ge=0, le=1)
    """0 for the population standard deviation; 1 for the sample one, as in verl and TRL."""

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        scale = _deviation(rewards, self.ddof) + _EPSILON
        return [distance / scale for distance in _centred(rewards)]


class DrGrpo(Advantage):
    """The distance from the group's mean."""

    name: ClassVar[str] = "dr_grpo"

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        return _centred(rewards)


class Rloo(Advantage):
    """The distance from the mean of the other rollouts."""

    name: ClassVar[str] = "rloo"

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        scale = len(rewards) / (len(rewards) - 1)
        return [distance * scale for distance in _centred(rewards)]


class McGrpo(Advantage):
    """The distance from the group's median, in median absolute deviations."""

    name: ClassVar[str] = "mc_grpo"

    def left_out(self, rewards: Sequence[float]) -> int | None:
        if len(rewards) % 2 == 0 or len(rewards) == 1:
            return None
        return rewards.index(statistics.median(rewards))

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        median = statistics.median(rewards)
        scale = statistics.median(abs(reward - median) for reward in rewards)
        # An odd group of 0/1 rewards always has a median deviation of 0.
        if scale <= _EPSILON:
            scale = _deviation(rewards)
        return [(reward - median) / scale for reward in rewards]


class RlZvp(Grpo):
    """GRPO, except that the trainer gives a flat group's tokens advantages from their entropy."""

    name: ClassVar[str] = "rl_zvp"

    alpha: float = Field(0.1, gt=0, le=10)
    """Multiplies the entropy."""


ADVANTAGES: dict[str, type[Advantage]] = by_name(Grpo, DrGrpo, Rloo, McGrpo, RlZvp)
