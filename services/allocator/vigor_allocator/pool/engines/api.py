"""What the pool needs of an engine. A new kind of engine implements `EngineApi`."""

import contextlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from vigor_allocator.pool.engines.faults import EngineFault
from vigor_allocator.pool.engines.http import Endpoint, decode
from vigor_allocator.pool.engines.info import EngineInfo
from vigor_allocator.pool.engines.loaded import LoadedWeights
from vigor_allocator.pool.engines.sampling import GenerationRequest, Piece, TokenId
from vigor_proto.policy import BroadcastGroup, TensorSpec

_Positive = Annotated[int, msgspec.Meta(gt=0)]


class _TokenizeReply(msgspec.Struct):
    tokens: list[TokenId]


class ModelCard(msgspec.Struct):
    id: str
    max_model_len: _Positive | None = None
    owned_by: str = ""
    root: str | None = None
    vocab_size: _Positive | None = None


class _ModelList(msgspec.Struct):
    data: Annotated[list[ModelCard], msgspec.Meta(min_length=1)]


async def list_models(endpoint: Endpoint) -> list[ModelCard]:
    """The model, followed by its LoRA adapters."""
    return decode(await endpoint.ask("/v1/models"), _ModelList).data


def new_request_id() -> str:
    """All have one length, since SGLang also aborts each request whose id starts with another's."""
    return secrets.token_hex(16)


class EngineApi(ABC):
    """One engine's routes. `loaded.py` explains the `label`."""

    replies_name_label: bool
    """Whether a generation's reply has the label. If not, `label()` must confirm it later."""
    prefill_adds_generation_prompt: bool
    """What `/tokenize` wants `add_generation_prompt` to be beside `continue_final_message`."""
    can_discard_weights: bool
    """Whether it can sleep without first copying its weights to the host."""
    may_sleep_or_wake_twice: bool

    def __init__(self, endpoint: Endpoint, info: EngineInfo) -> None:
        self.endpoint = endpoint
        self.info = info

    @abstractmethod
    async def generate(
        self, request: GenerationRequest, seed: int, weights: LoadedWeights, request_id: str
    ) -> Piece:
        """Cancelling it frees the engine."""

    @abstractmethod
    async def abort(self, request_ids: list[str]) -> None:
        """Makes these generations return the tokens that they have. It misses, and says nothing
        of, any that the engine has not received yet."""

    @abstractmethod
    async def score(self, token_ids: list[int], lora: str | None) -> list[float]:
        """The logprob of each token after the first."""

    async def tokenize(self, **body: Any) -> list[int]:
        return decode(await self.endpoint.ask("/tokenize", body), _TokenizeReply).tokens

    @abstractmethod
    async def detokenize(self, token_ids: list[int]) -> str:
        """With special tokens kept."""

    @abstractmethod
    async def label(self) -> str | None:
        """None if the engine has no such route."""

    @abstractmethod
    async def set_label(self, label: str) -> None: ...

    @abstractmethod
    async def is_paused(self) -> bool: ...

    @abstractmethod
    async def pause(self) -> None:
        """Returns once nothing is running."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def flush_cache(self) -> None: ...

    @abstractmethod
    async def load(self, path: str, label: str) -> None:
        """Loads a model folder and flushes the prefix cache. Raises `LoadFailed` if refused, or
        `NeedsRestart`."""

    async def loras(self) -> list[str]:
        return [card.id for card in (await list_models(self.endpoint))[1:]]

    @abstractmethod
    async def load_lora(self, name: str, path: str) -> None: ...

    @abstractmethod
    async def unload_lora(self, name: str) -> None: ...

    @abstractmethod
    async def join_group(self, group: BroadcastGroup, rank: int, world_size: int) -> None: ...

    @abstractmethod
    async def leave_group(self, group: str) -> None: ...

    @abstractmethod
    async def receive(self, group: str, buckets: list[list[TensorSpec]], label: str) -> None:
        """Takes the trainer's broadcast. After a failure, it is ready for the next."""

    @abstractmethod
    async def close_update(self) -> None:
        """Ends a broadcast's update that was left open, with whatever tensors have arrived."""

    @abstractmethod
    async def sleep(self, keeps_weights: bool) -> None:
        """Gives up its GPU memory."""

    @abstractmethod
    async def wake(self) -> None: ...


@contextlib.contextmanager
def explained_lora_refusal(flags: str | None) -> Iterator[None]:
    """Adds the remedy to a failed load of a LoRA adapter, which the servers' messages lack."""
    try:
        yield
    except EngineFault as fault:
        if fault.is_silence:
            raise
        needs = "it must see the adapter's folder at that path, and support each adapted layer"
        needs += f", and be started with {flags}" if flags else ""
        raise EngineFault(fault.cause, f"{fault} ({needs})", fault.status) from None
