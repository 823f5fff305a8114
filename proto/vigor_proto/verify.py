"""`POST /v1/verify`."""

from typing import Any, Literal

from pydantic import Field

from vigor_proto.base import Reply, Strict
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT, MAX_VERIFY_ITEMS
from vigor_proto.tasks import VerifiedTask


class VerifyItem(Strict):
    task: VerifiedTask
    completions: list[str] = Field(max_length=MAX_ROLLOUTS_PER_PROMPT)
    prompt: str | list[dict[str, Any]] | None = None
    """Passed to custom rewards. For math, it says whether `<think>` is already open."""


class VerifyRequest(Strict):
    items: list[VerifyItem] = Field(max_length=MAX_VERIFY_ITEMS)


class Verdict(Reply):
    status: Literal["ok", "invalid_task", "error"]
    """`ok`: judged. `invalid_task`: the task is at fault. `error`: the verifier is; try again."""
    reward: float | None = None
    passed: int | None = None
    total: int | None = None
    detail: str | None = None


class VerifyReply(Reply):
    results: list[list[Verdict]]
