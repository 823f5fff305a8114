"""`POST /v1/plan`: a strategy alone, for stacks that do their own generation."""

from typing import Self

from pydantic import Field, model_validator

from vigor_proto.base import Name, Reply, Strict
from vigor_proto.batches import Allocation, Prior, require_distinct
from vigor_proto.limits import MAX_PROMPTS, MAX_ROLLOUTS_PER_PROMPT
from vigor_proto.stream import Outcome


class PlanPrompt(Strict):
    id: Name
    rewards: list[float] = Field(default_factory=list, max_length=MAX_ROLLOUTS_PER_PROMPT)
    """All its rewards so far, in the order in which the rollouts were asked for."""
    correct: list[bool] | None = None
    """One for each reward, where the rewards are shaped. The strategy then goes by these alone."""
    prior: Prior | None = None

    @model_validator(mode="after")
    def _one_flag_each(self) -> Self:
        if self.correct is not None and len(self.correct) != len(self.rewards):
            raise ValueError("correct must have one entry for each reward")
        return self


class PlanRequest(Allocation):
    prompts: list[PlanPrompt] = Field(min_length=1, max_length=MAX_PROMPTS)

    @model_validator(mode="after")
    def _has_distinct_prompts(self) -> Self:
        require_distinct(prompt.id for prompt in self.prompts)
        return self


class NextRollouts(Reply):
    id: str
    rollouts: int
    """How many more it needs now."""


class PlannedGroup(Reply):
    id: str
    outcome: Outcome
    advantages: list[float]
    train: list[bool]


class PlanReply(Reply):
    done: bool
    next: list[NextRollouts]
    groups: list[PlannedGroup] | None = None
    """When done: every prompt, in the request's order."""
