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
    flat_groups_teach: ClassVar[bool] = False

    @abstractmethod
    def scores(self, rewards: Sequence[float]) -> list[float]: ...

    def scores_of_shaped(
        self, rewards: Sequence[float], correctness: Sequence[float]
    ) -> list[float]:
        """For rewards that may hold more than their correctness. Most methods need not care."""
        return self.scores(rewards)

    def left_out(self, rewards: Sequence[float]) -> int | None:
        """The index of a rollout that served only as the baseline, and is not trained on."""
        return None


class Relative(Advantage):
    """Compares a group's rollouts with each other."""

    def scores(self, rewards: Sequence[float]) -> list[float]:
        # Rounding in the mean must not give a flat group a gradient.
        return self._of_mixed(rewards) if is_mixed(rewards) else [0.0] * len(rewards)

    @abstractmethod
    def _of_mixed(self, rewards: Sequence[float]) -> list[float]: ...


class Grpo(Relative):
    """The distance from the group's mean, in standard deviations."""

    name: ClassVar[str] = "grpo"

    ddof: int = Field(0, ge=0, le=1)
    """0 for the population standard deviation; 1 for the sample one, as in verl and TRL."""

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        scale = _deviation(rewards, self.ddof) + _EPSILON
        return [distance / scale for distance in _centred(rewards)]


class DrGrpo(Relative):
    """The distance from the group's mean."""

    name: ClassVar[str] = "dr_grpo"

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        return _centred(rewards)


class Rloo(Relative):
    """The distance from the mean of the other rollouts."""

    name: ClassVar[str] = "rloo"

    def _of_mixed(self, rewards: Sequence[float]) -> list[float]:
        scale = len(rewards) / (len(rewards) - 1)
        return [distance * scale for distance in _centred(rewards)]


class McGrpo(Relative):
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
    """GRPO, except that the trainer gives a flat group's tokens advantages from their entropy.

    In an all-correct group, a token gets `alpha` times its entropy. In an all-wrong one, it gets
    minus `alpha` times the distance from its rollout's highest entropy. A group is correct by
    `success_threshold`, where the paper asks for a positive reward.
    """

    name: ClassVar[str] = "rl_zvp"
    flat_groups_teach: ClassVar[bool] = True

    alpha: float = Field(0.1, gt=0, le=10)
    """Multiplies the entropy."""


class Likelihood(Advantage):
    """The reward over the group's mean: the gradient of the logarithm of the expected reward.

    With 0/1 rewards, every solved prompt weighs the same, however rare its successes, and wrong
    rollouts need no backward pass. Negative rewards count as 0. This is the estimator of MaxRL
    (arXiv 2602.02710) without its baseline.
    """

    name: ClassVar[str] = "likelihood"
    flat_groups_teach: ClassVar[bool] = True

    def scores(self, rewards: Sequence[float]) -> list[float]:
        gains = [max(reward, 0.0) for reward in rewards]
        total = sum(gains)
        return [gain / total * len(gains) if total > FLAT_WITHIN else 0.0 for gain in gains]

    def scores_of_shaped(
        self, rewards: Sequence[float], correctness: Sequence[float]
    ) -> list[float]:
        """Only successes gain. Shaping shares the prompt's weight among them, by its exponential.

        So a bonus never has a wrong rollout imitated, and a penalty never hides a success.
        """
        pairs = list(zip(rewards, correctness, strict=True))
        most = max((reward - value for reward, value in pairs if value > 0), default=0.0)
        return self.scores(
            [value * math.exp(reward - value - most) if value > 0 else 0 for reward, value in pairs]
        )


ADVANTAGES: dict[str, type[Advantage]] = by_name(Grpo, DrGrpo, Rloo, McGrpo, RlZvp, Likelihood)
