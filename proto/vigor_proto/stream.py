"""The lines of `GET /v1/batches/{id}/groups`, and the answers to its reward requests."""

from typing import Any, Literal

from pydantic import Field

from vigor_proto.base import Count, Name, Reply, Strict
from vigor_proto.limits import MAX_ROLLOUTS_PER_BATCH
from vigor_proto.rewards import Reward
from vigor_proto.rollout import FinishReason, Rollout

Outcome = Literal["kept", "dropped", "skipped", "error"]


class Group(Reply):
    type: Literal["group"] = "group"
    seq: int
    position: int = 0
    """From 0, in the order in which the strategy closes groups. Unlike `seq`, free of timing."""
    prompt_id: str
    prompt_token_ids: list[int]
    metadata: dict[str, Any] = Field(default_factory=dict)
    outcome: Outcome
    error: str | None = None
    rollouts: list[Rollout]


class Summary(Reply):
    type: Literal["summary"] = "summary"
    status: Literal["completed", "cancelled", "failed"]
    groups: int
    rollouts: int
    """In the groups, apart from audit rollouts."""
    discarded_rollouts: int = 0
    """Started by look-ahead, and not needed."""
    audit_rollouts: int = 0
    engines_busy_s: float | None = None
    """For how long an engine had, or was about to get, one of its rollouts. With agents, for how
    long the batch ran. Null unless one replica saw it from its start to its completion."""
    error: str | None = None
    warnings: list[str] = Field(default_factory=list)


class RewardRequest(Reply):
    """Asks the caller to score one rollout of an `external` task. Repeated after a reconnect."""

    type: Literal["reward_request"] = "reward_request"
    prompt_id: str
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason


class ExternalReward(Reward):
    prompt_id: Name
    index: Count


class ExternalRewards(Strict):
    rewards: list[ExternalReward] = Field(max_length=MAX_ROLLOUTS_PER_BATCH)
    attempt: str | None = None
    """The attempt that asked. Answers to another attempt's requests are refused."""
