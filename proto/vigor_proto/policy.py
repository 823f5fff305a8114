"""`/v1/policy` and `/v1/engines`: what the engines should hold, and what they do."""

from typing import Literal, Self

from pydantic import Field, model_validator

from vigor_proto.base import Count, Name, Reply, Strict, TokenId


class Canary(Strict):
    """Tokens, and the logprobs that the new weights must give them."""

    token_ids: list[TokenId] = Field(min_length=2, max_length=1024)
    logprobs: list[float] = Field(max_length=1023)
    """Of each token after the first, at temperature 1."""
    tolerance: float = Field(0.05, gt=0)

    @model_validator(mode="after")
    def _has_a_logprob_for_each_token(self) -> Self:
        if len(self.logprobs) != len(self.token_ids) - 1:
            raise ValueError("give one logprob for each token after the first")
        return self


class PolicyUpdate(Strict):
    version: Count
    path: str | None = Field(None, min_length=1, max_length=4096)
    """A model folder that the engines can read. Without it, the caller has updated them."""
    run: Name | None = None
    """Versions only rise within a run. A new run cancels the open batches."""
    canary: Canary | None = None


class NewEngine(Strict):
    url: str = Field(max_length=2048)


class Engine(Reply):
    id: str
    url: str
    kind: Literal["vllm", "sglang", "builtin"] | None = None
    model: str | None = None
    context_length: int | None = None
    state: Literal["joining", "ready", "updating", "asleep", "out"]
    reason: str | None = None
    """Why it is out."""
    version: int | None = None
    running: int = 0


class Engines(Reply):
    engines: list[Engine]


class Policy(Reply):
    version: int
    path: str | None = None
    run: str | None = None
    engines: list[Engine]
