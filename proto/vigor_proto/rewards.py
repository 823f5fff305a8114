"""A reward, its named parts, and what of it decides whether a rollout is correct."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field

from vigor_proto.base import Strict

CORRECT = "correct"
"""The name of the part that says how far a rollout solved its task."""

MAX_REWARD_PARTS = 64
LONGEST_PART_NAME = 128
LONGEST_DETAIL = 2000
"""Characters of a rollout's `detail`. The rest is dropped."""
LONGEST_FOUND_ANSWER = 200
"""Characters of a rollout's `found_answer`. The rest is dropped."""

PartName = Annotated[str, Field(min_length=1, max_length=LONGEST_PART_NAME)]
AgentReward = float | Annotated[dict[PartName, float], Field(max_length=MAX_REWARD_PARTS)]
"""What an agent returned: a number, or parts that add up."""


def correctness_of(reward: float, parts: Mapping[str, float] | None) -> float:
    """The part `correct`, or the whole reward if there is no such part.

    Strategies and selectors see this value, so shaping cannot mislead them. A rollout is correct
    if it reaches `success_threshold`.
    """
    return parts.get(CORRECT, reward) if parts else reward


def correctness_from_flag(correct: bool, success_threshold: float) -> float:
    """1 or 0, unless that would be on the wrong side of the threshold."""
    if correct:
        return max(1.0, success_threshold)
    return 0.0 if success_threshold > 0 else success_threshold - 1


class Reward(Strict):
    """A reward that the caller gives."""

    reward: float | None
    """Null says that the prompt cannot be scored, which gives it the outcome `error`."""
    correct: bool | None = None
    """Default: whether the part `correct`, or else `reward`, reaches `success_threshold`."""
    rewards: dict[PartName, float] | None = Field(None, max_length=MAX_REWARD_PARTS)
    """Each part's value by name, before weighting."""
    detail: str | None = None

    @classmethod
    def of(cls, given: "float | Mapping[str, float] | Self | None") -> Self:
        """From what a caller's function returned. Parts are summed. Raises `ValidationError`."""
        if isinstance(given, cls):
            return given
        if isinstance(given, Mapping):
            parts = cls.model_validate({"reward": None, "rewards": given}).rewards or {}
            return cls(reward=sum(parts.values()), rewards=parts)
        return cls.model_validate({"reward": given})

    def parts(self, success_threshold: float) -> dict[str, float] | None:
        """`rewards`, with a part `correct` that agrees with the flag, if the flag is given."""
        if self.correct is None:
            return self.rewards
        parts = self.rewards or {}
        if CORRECT in parts and (parts[CORRECT] >= success_threshold) == self.correct:
            return parts
        return parts | {CORRECT: correctness_from_flag(self.correct, success_threshold)}
