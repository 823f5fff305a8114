"""`/v1/policy` and `/v1/engines`: what the engines should hold, and what they do."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from vigor_proto.base import Count, Name, Reply, Strict, TokenId

MAX_ENGINES = 1_024
LEASE_S = 20

RunStatus = Literal["live", "unknown", "ended"]


class Canary(Strict):
    """Tokens, and the logprobs that the new weights must give them."""

    token_ids: list[TokenId] = Field(min_length=2, max_length=1024)
    logprobs: list[float] = Field(max_length=1023)
    """Of each token after the first, at temperature 1."""
    tolerance: float = Field(0.05, gt=0)
    """For the token that is furthest off."""
    mean_tolerance: float | None = Field(None, gt=0)
    """For the mean gap. In 16 bits single tokens are noisy, so this can be far tighter."""
    must_change: bool = False
    """The weights differ from those of every earlier version. An engine that scores these tokens
    exactly as it did for one of those has ignored the load, however small its gap."""

    @model_validator(mode="after")
    def _has_a_logprob_for_each_token(self) -> Self:
        if len(self.logprobs) != len(self.token_ids) - 1:
            raise ValueError("give one logprob for each token after the first")
        return self


class TensorSpec(Strict):
    name: Name
    dtype: Name
    """As torch names it, without the prefix: `bfloat16`."""
    shape: list[Count] = Field(max_length=8)


class BroadcastGroup(Strict):
    """A process group whose rank 0 is the trainer. vLLM and SGLang cannot share one."""

    name: Name
    """Engines join a group once. Use a new name whenever its members change or one restarts."""
    address: Name
    port: int = Field(ge=1, le=65535)
    backend: Literal["nccl", "gloo"] = "nccl"
    engines: list[Name] = Field(min_length=1, max_length=MAX_ENGINES)
    """Ids. The workers of these engines take the ranks from 1, in this order."""


class Broadcast(Strict):
    """Weights that the caller sends by torch.distributed while its `PUT` is open."""

    groups: list[BroadcastGroup] = Field(min_length=1, max_length=MAX_ENGINES)
    buckets: list[Annotated[list[TensorSpec], Field(min_length=1)]] = Field(
        min_length=1, max_length=65_536
    )
    """The tensors in the order of sending. An engine gets one call for each bucket."""


class PolicyUpdate(Strict):
    version: Count
    path: str | None = Field(None, min_length=1, max_length=4096)
    """A model folder that the engines can read. With no `path`, `adapter` or `broadcast`, the
    caller has updated them."""
    adapter: str | None = Field(None, min_length=1, max_length=4096)
    """A PEFT LoRA folder that the engines can read. They serve it on top of `path`, which they
    load only when it changes, or else on top of the weights that they were started with."""
    run: Name | None = None
    """Versions only rise within a run. A new run cancels the open batches, and the run that it
    displaces cannot go on."""
    canary: Canary | None = None
    broadcast: Broadcast | None = None
    """Engines outside its groups load `path`, or stay out if there is none."""
    probe: bool = False
    """These weights only test the engines' loading. Batches wait for the next update."""

    @model_validator(mode="after")
    def _sends_an_adapter_by_folder(self) -> Self:
        if self.adapter and self.broadcast:
            raise ValueError("an adapter cannot be broadcast; give its base weights as `path`")
        return self


class LeaseRequest(Strict):
    """Says that a run is alive for the next 20 seconds."""

    run: Name
    owner: Name | None = None
    """Runs with one owner are never alive together, so each takes the last one's lease at once."""
    begins: bool = False
    """This is no renewal. So the name may be a displaced run's, and may not be a live one's."""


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
    workers: int | None = None
    """The ranks that it takes in a broadcast group. Null while the engine does not answer."""
    takes_broadcast: bool = True
    """False for the built-in engine, and for SGLang with data or pipeline parallelism."""
    nccl_version: str | None = None
    """If it reports one. Every member of a broadcast needs the same."""
    group: str | None = None
    """The broadcast group that it has joined."""
    canary_gap: float | None = None
    """The mean gap between its logprobs and the canary's, when it took its version."""


class Engines(Reply):
    engines: list[Engine]


class PendingUpdate(Reply):
    version: int
    phase: Literal["waiting", "draining", "loading"]
    """`waiting` for pinned batches, `draining` running requests, or `loading` the engines."""


class Policy(Reply):
    version: int
    path: str | None = None
    adapter: str | None = None
    run: str | None = None
    run_status: RunStatus | None = None
    """`live` while the run renews its lease. A run that takes no lease is `unknown` for an hour
    after each update."""
    pending: PendingUpdate | None = None
    engines: list[Engine]
