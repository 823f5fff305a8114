"""Finds out what is behind a URL, and whether it fits the pool."""

import asyncio
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec

from vigor_allocator.pool.engines.adapter import Adapter, EngineInfo, Kind
from vigor_allocator.pool.engines.http import Endpoint, EngineFault, decode
from vigor_allocator.pool.engines.sglang import ModelInfo, Sglang
from vigor_allocator.pool.engines.vllm import Vllm
from vigor_allocator.pool.engines.vocabulary import configured_vocab_size

T = TypeVar("T")
_Positive = Annotated[int, msgspec.Meta(gt=0)]


class _Card(msgspec.Struct):
    id: str
    max_model_len: _Positive | None = None
    owned_by: str = ""
    root: str | None = None
    vocab_size: _Positive | None = None


class _Cards(msgspec.Struct):
    data: Annotated[list[_Card], msgspec.Meta(min_length=1)]


class _WorldSize(msgspec.Struct):
    world_size: int = 1


class _Loads(msgspec.Struct):
    num_accelerators: int = 1
    loads: list[Any] = []


class _ModelConfig(msgspec.Struct):
    logprobs_mode: str


class _VllmConfig(msgspec.Struct):
    model_config: _ModelConfig


class _ServerInfo(msgspec.Struct):
    vllm_config: _VllmConfig


def adapter_for(endpoint: Endpoint, info: EngineInfo) -> Adapter:
    return (Sglang if info.kind == "sglang" else Vllm)(endpoint, info)


async def detect(endpoint: Endpoint) -> Adapter:
    card = decode(await endpoint.ask("/v1/models"), _Cards).data[0]
    if card.max_model_len is None:
        raise EngineFault("refused", "/v1/models has no max_model_len: it is not vLLM or SGLang")
    kind: Kind
    root, names = card.root, [card.id, card.root]
    if card.owned_by == "sglang":
        model = decode(await endpoint.ask("/model_info"), ModelInfo)
        loads = await _optional(endpoint, "/v1/loads", _Loads) or _Loads()
        kind, workers = "sglang", loads.num_accelerators * max(len(loads.loads), 1)
        root, names = model.model_path, [card.id, model.model_path]
        # A reload puts the new folder in place of both the name and the launch path.
        if model.tokenizer_path not in (None, root) and card.id == root:
            root, names = model.tokenizer_path, []
    else:
        world = await _optional(endpoint, "/get_world_size", _WorldSize) or _WorldSize()
        kind, workers = "builtin" if card.owned_by == "vigor" else "vllm", world.world_size
    info = EngineInfo(
        kind=kind,
        model=card.id,
        root=root,
        names=tuple(sorted({PurePosixPath(name).name for name in names if name})),
        context_length=card.max_model_len,
        vocab_size=card.vocab_size or await asyncio.to_thread(configured_vocab_size, root, card.id),
        workers=workers,
        has_raw_logprobs=kind == "vllm" and await _has_raw_logprobs(endpoint),
    )
    return adapter_for(endpoint, info)


async def _has_raw_logprobs(endpoint: Endpoint) -> bool:
    reply = await _optional(endpoint, "/server_info?config_format=json", _ServerInfo)
    return reply is not None and reply.vllm_config.model_config.logprobs_mode == "raw_logprobs"


async def _optional(endpoint: Endpoint, path: str, shape: type[T]) -> T | None:
    """Not every version, set-up or proxy serves these, and the engine can work without them."""
    try:
        return decode(await endpoint.ask(path), shape)
    except EngineFault as fault:
        if fault.cause == "unreachable":
            raise
        return None


def first_difference(new: EngineInfo, pool: Iterable[EngineInfo]) -> str | None:
    """Why an engine cannot serve one policy with these."""
    return next(filter(None, (_difference(new, old) for old in pool)), None)


def _difference(new: EngineInfo, old: EngineInfo) -> str | None:
    if new.vocab_size and old.vocab_size and new.vocab_size != old.vocab_size:
        return f"its vocabulary has {new.vocab_size} tokens, and the pool's has {old.vocab_size}"
    if new.names and old.names and set(new.names).isdisjoint(old.names):
        return (
            f"it serves the model {new.model!r}, and the pool serves {old.model!r}; "
            "if they are one model, give them one --served-model-name"
        )
    if new.context_length != old.context_length:
        return f"its context is {new.context_length} tokens, and the pool's is {old.context_length}"
    return None
