"""Finds out what is behind a URL."""

import asyncio
import re
from pathlib import PurePosixPath
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from vigor_allocator.pool.engines.api import EngineApi, list_models
from vigor_allocator.pool.engines.faults import EngineFault, EnginePaused
from vigor_allocator.pool.engines.http import Endpoint, decode, if_served
from vigor_allocator.pool.engines.info import EngineInfo
from vigor_allocator.pool.engines.model_files import find_folder, model_sizes, read_config
from vigor_allocator.pool.engines.sglang import ModelInfo, SglangApi
from vigor_allocator.pool.engines.vllm import VllmApi

T = TypeVar("T")
_NCCL_PACKAGE = re.compile(r"^nvidia[-_]nccl[-_]cu\d+==(\d+\.\d+\.\d+)", re.MULTILINE)
# SGLang's `max_req_input_len` is this far below its context or its KV cache, whichever is less.
_SGLANG_INPUT_MARGIN = 6


class _WorldSize(msgspec.Struct):
    world_size: int = 1


class _Loads(msgspec.Struct):
    num_accelerators: int = 1
    loads: list[Any] = []


class _SglangServerInfo(msgspec.Struct):
    """Decode only these fields: the reply also holds the server's API keys."""

    dp_size: int = 1
    pp_size: int = 1
    max_req_input_len: int | None = None


class _VllmModelConfig(msgspec.Struct):
    logprobs_mode: str = ""


class _VllmParallelConfig(msgspec.Struct):
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1


class _VllmConfig(msgspec.Struct):
    model_config: _VllmModelConfig
    parallel_config: _VllmParallelConfig | None = None


class _VllmServerInfo(msgspec.Struct):
    vllm_config: _VllmConfig
    vllm_env: dict[str, Any] = {}
    system_env: dict[str, Any] = {}


def api_for(endpoint: Endpoint, info: EngineInfo) -> EngineApi:
    return (SglangApi if info.kind == "sglang" else VllmApi)(endpoint, info)


async def detect(endpoint: Endpoint) -> EngineApi:
    card = (await list_models(endpoint))[0]
    if card.max_model_len is None:
        raise EngineFault("refused", "/v1/models has no max_model_len: it is not vLLM or SGLang")
    info = EngineInfo(
        kind="builtin" if card.owned_by == "vigor" else "vllm",
        model=card.id,
        root=card.root,
        names=_names(card.id, card.root),
        context_length=card.max_model_len,
        vocab_size=card.vocab_size,
        workers=1,
    )
    info = await (_as_sglang if card.owned_by == "sglang" else _as_vllm)(endpoint, info)
    return api_for(endpoint, await asyncio.to_thread(_with_files, info))


async def _as_sglang(endpoint: Endpoint, info: EngineInfo) -> EngineInfo:
    await _require_warmed_up(endpoint)
    model = decode(await endpoint.ask("/model_info"), ModelInfo)
    loads = await _optional(endpoint, "/v1/loads", _Loads) or _Loads()
    server = await _optional(endpoint, "/server_info", _SglangServerInfo) or _SglangServerInfo()
    root, names = model.model_path, _names(info.model, model.model_path)
    # A reload puts the new folder in place of both the name and the launch path.
    if model.tokenizer_path not in (None, root) and info.model == root:
        root, names = model.tokenizer_path, ()
    room = server.max_req_input_len and server.max_req_input_len + _SGLANG_INPUT_MARGIN
    return replace(
        info,
        kind="sglang",
        root=root,
        names=names,
        workers=loads.num_accelerators * max(len(loads.loads), 1),
        cache_tokens=room if room and room < info.context_length else None,
        # It refuses with data parallelism, and its pipeline stages would take the same ranks.
        takes_broadcast=server.dp_size == server.pp_size == 1,
    )


async def _require_warmed_up(endpoint: Endpoint) -> None:
    """SGLang answers before its warm-up request is done, and a pause would strand that request."""
    try:
        await if_served(endpoint.ask("/ping"))
    except EngineFault as fault:
        if fault.status == 503:
            raise EnginePaused from None
        raise


async def _as_vllm(endpoint: Endpoint, info: EngineInfo) -> EngineInfo:
    if info.kind == "builtin":
        return replace(info, takes_broadcast=False)
    workers = (await _optional(endpoint, "/get_world_size", _WorldSize) or _WorldSize()).world_size
    info = replace(info, workers=workers, is_sharded=workers > 1)
    server = await _optional(endpoint, "/server_info?config_format=json", _VllmServerInfo)
    if server is None:
        return info
    model, parallel = server.vllm_config.model_config, server.vllm_config.parallel_config
    if parallel:
        shards = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        info = replace(info, is_sharded=shards > 1)
    stops = server.vllm_env.get("VLLM_MAX_STOP_STRINGS")
    nccl = _NCCL_PACKAGE.search(str(server.system_env.get("pip_packages")))
    return replace(
        info,
        has_raw_logprobs=model.logprobs_mode == "raw_logprobs",
        most_stop_strings=stops if isinstance(stops, int) else None,
        nccl_version=nccl[1] if nccl else None,
    )


def _with_files(info: EngineInfo) -> EngineInfo:
    """Adds what the model's folder says, if it is on this machine."""
    folder = find_folder(info.root, info.model)
    sizes = model_sizes(read_config(folder))
    return replace(
        info,
        sizes=sizes,
        vocab_size=info.vocab_size or sizes.get("vocab_size"),
        real_root=str(folder.resolve()) if folder else None,
    )


def _names(*paths: str | None) -> tuple[str, ...]:
    return tuple(sorted({PurePosixPath(path).name for path in paths if path}))


async def _optional(endpoint: Endpoint, path: str, shape: type[T]) -> T | None:
    """Not every version, set-up or proxy serves these, and the engine can work without them."""
    try:
        return decode(await endpoint.ask(path), shape)
    except EngineFault as fault:
        if fault.cause == "unreachable":
            raise
        return None
