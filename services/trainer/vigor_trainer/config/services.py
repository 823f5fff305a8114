"""The sections that say where each service is, or how to start it when it has no URL."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vigor_proto.base import Strict


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _has_scheme_and_host(url: str) -> str:
    parts = urlsplit(url)
    if not (parts.scheme and parts.hostname):
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_has_scheme_and_host)]
Urls = Annotated[list[Url], BeforeValidator(_listed)]
Strings = Annotated[list[str], BeforeValidator(_listed)]
Gpus = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_listed)]


class EngineConfig(Strict):
    """`[engine]`: the servers that generate, and how weights reach them."""

    kind: Literal["builtin", "vllm", "sglang"] = "builtin"
    """Which server to start. The kind of one given by `url` is detected."""
    url: Urls = []
    """Servers that already run: one URL or a list. With none, they are started."""
    replicas: int = Field(1, ge=1, le=256)
    """How many servers to start."""
    python: str | None = None
    """The interpreter of the environment that holds the server. Default: this one."""
    gpus: Gpus = []
    """The engines' GPUs, `tensor_parallel` for each replica. The trainer gets the others."""
    tensor_parallel: int = Field(1, ge=1)
    """GPUs for each vLLM or SGLang server."""
    memory_fraction: float | None = Field(None, gt=0, le=1)
    """The share of a GPU's memory that vLLM or SGLang may take. Default: the server's own, or
    0.6 with `colocate`."""
    context_length: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its completion. Default: the model's."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type the servers compute in. `auto` is float32 on a CPU, and the model's on a GPU."""
    args: Strings = []
    """More arguments for each server's command line."""
    env: dict[str, str] = {}
    """More environment variables for each server."""
    colocate: bool = False
    """Share the trainer's GPUs, and sleep while it trains. This is how one GPU works."""
    transport: Literal["folder", "broadcast"] = "folder"
    """How weights travel: as safetensors on a shared folder, or by torch.distributed. LoRA
    adapters always take the folder."""
    weights_dir: Path | None = None
    """The shared folder, at the same path for every engine. Default: `weights/` in the run, or
    shared memory for colocated engines where two versions fit there."""
    broadcast_host: str | None = None
    """The trainer's address as the engines see it. Default: found from the route to them."""
    canary_tolerance: float | None = Field(None, gt=0)
    """The mean logprob gap allowed after a push. Default: 0.01 in float32, else 0.15. If set,
    the probe allows at least as much."""

    @property
    def has_own_gpus(self) -> bool:
        """As far as the config says: nothing is known of a server that only has a URL."""
        return not self.colocate and (bool(self.gpus) or self.kind != "builtin")

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        needed = self.replicas * self.tensor_parallel
        if self.gpus and len(self.gpus) != needed:
            raise ValueError(
                f"gpus lists {len(self.gpus)}, but replicas x tensor_parallel needs {needed}"
            )
        if self.kind == "builtin" and self.tensor_parallel > 1:
            raise ValueError('tensor_parallel above 1 needs kind = "vllm" or "sglang"')
        return self

    @model_validator(mode="after")
    def _can_receive_weights(self) -> Self:
        if self.transport == "broadcast" and self.colocate:
            raise ValueError("a broadcast cannot stay on one GPU; with colocate, use the folder")
        if self.transport == "broadcast" and self.kind == "builtin" and not self.url:
            raise ValueError('transport = "broadcast" needs kind = "vllm" or "sglang"')
        return self


class AllocatorConfig(Strict):
    """`[allocator]`: the service that runs the strategy. Every key but `url` and `silence_s`
    applies only to one that the run starts."""

    url: Urls = []
    """Replicas that already run: one URL or a list. With none, one is started."""
    silence_s: float = Field(15, ge=3, le=3600)
    """How long a replica may leave a request unanswered before the next one is tried."""
    redis: str | None = None
    """The URL of the Redis that holds the journal. Default: in memory."""
    namespace: str | None = None
    """Keeps this policy apart from others in the same Redis."""
    lookahead: bool = True
    """Start rollouts that the next round will almost surely need, before this one ends."""
    args: Strings = []
    """More arguments for `vigor serve allocator`."""


class VerifierConfig(Strict):
    """`[verifier]`: the service that grades. Every key but `url` applies only to one that the run
    starts."""

    url: Urls = []
    """Verifiers that already run: one URL or a list. With none, one is started."""
    workers: int | None = Field(None, ge=1)
    """Processes that grade. Default: the verifier's own choice."""
    plugins: Strings = []
    """Reward functions for tasks of type `custom`, each as `module:function`."""
    args: Strings = []
    """More arguments for `vigor serve verifier`."""
