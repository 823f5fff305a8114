"""vLLM's routes, with its names and shapes, so that one adapter drives both."""

import asyncio
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from fastapi import Query, Request, Response

from vigor_engine import text, wire
from vigor_engine.completions import Json, complete
from vigor_engine.engine import MEMORY_PARTS, BuiltinEngine
from vigor_proto import VigorError
from vigor_service.app import api_router
from vigor_service.callers import while_connected
from vigor_service.problems import ProblemError

router = api_router()


def _engine(request: Request) -> BuiltinEngine:
    engine: BuiltinEngine = request.app.state.engine
    return engine


@router.post("/v1/completions")
async def completions(body: wire.CompletionRequest, request: Request) -> Response:
    """Generates. Closing the connection stops the work."""
    engine = _engine(request)
    with engine.place_in_queue(body.n):
        reply = await while_connected(request, complete(engine, body))
    return Response(msgspec.json.encode(reply), media_type="application/json")


@router.post("/abort_requests")
async def abort_requests(body: wire.AbortRequest, request: Request) -> Json:
    """Each answers with the tokens that it has. An id that is not running is ignored."""
    await _engine(request).abort(body.request_ids)
    return {"status": "aborted"}


@router.get("/v1/models")
async def models(request: Request) -> Json:
    engine = _engine(request)
    model = {
        "id": engine.name,
        "object": "model",
        "owned_by": "vigor",
        "root": str(engine.folder),
        "max_model_len": engine.runner.context_length,
        "vocab_size": engine.vocab_size,
    }
    adapters = [
        {"id": name, "object": "model", "owned_by": "vigor", "root": str(adapter.folder)}
        | {"parent": engine.name}
        for name, adapter in engine.adapters.items()
    ]
    return {"object": "list", "data": [model, *adapters]}


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: wire.LoadAdapterRequest, request: Request) -> Response:
    """Serves a PEFT folder to requests whose `model` is its name."""
    folder = Path(body.lora_path)
    try:
        await _engine(request).load_adapter(body.lora_name, folder, replace=body.load_inplace)
    except VigorError as error:
        raise ProblemError(400, str(error)) from error
    return Response(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: wire.UnloadAdapterRequest, request: Request) -> Response:
    await _engine(request).unload_adapter(body.lora_name)
    return Response(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


@router.get("/health")
async def health(request: Request) -> Response:
    """200 also while paused or asleep."""
    if fault := _engine(request).fault():
        raise ProblemError(503, fault)
    return Response()


@router.get("/version")
async def server_version() -> Json:
    return {"version": version("vigor-rl")}


@router.post("/tokenize")
async def tokenize(body: wire.TokenizeRequest, request: Request) -> Json:
    engine = _engine(request)
    tokens = await text.tokenize(engine.tokenizer, body)
    return {"count": len(tokens), "max_model_len": engine.runner.context_length, "tokens": tokens}


@router.post("/detokenize")
async def detokenize(body: wire.DetokenizeRequest, request: Request) -> Json:
    engine = _engine(request)
    text.check_vocabulary(body.tokens, engine.vocab_size)
    return {"prompt": await asyncio.to_thread(engine.tokenizer.decode, body.tokens)}


@router.post("/pause")
async def pause(request: Request, mode: wire.PauseMode = "abort") -> Json:
    """New requests wait until `/resume`. `mode` says what becomes of the running ones."""
    await _engine(request).pause(mode)
    return {"status": "paused"}


@router.post("/resume")
async def resume(request: Request) -> Json:
    await _engine(request).resume()
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(request: Request) -> Json:
    return {"is_paused": _engine(request).is_paused}


@router.post("/collective_rpc")
async def collective_rpc(body: wire.RpcRequest, request: Request) -> Json:
    """Reloads the weights from a model folder. One that does not fit changes nothing."""
    try:
        await _engine(request).reload(body.arguments.weights_path)
    except VigorError as error:
        raise ProblemError(400, str(error)) from error
    return {"results": [None]}


@router.post("/update_weight_version")
async def update_weight_version(body: wire.VersionRequest, request: Request) -> Json:
    _engine(request).weight_version = body.new_version
    return {"success": True, "new_version": body.new_version}


@router.get("/weight_info")
async def weight_info(request: Request) -> Json:
    return {"weight_version": _engine(request).weight_version}


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Json:
    await _engine(request).flush()
    return {"success": True}


@router.post("/sleep")
async def sleep(
    request: Request,
    level: Annotated[int, Query(ge=0, le=2)] = 1,
    mode: wire.PauseMode = "abort",
) -> Json:
    """Level 0 only stops. Level 1 also frees the GPU, and level 2 drops the weights to do so."""
    await _engine(request).sleep(level, mode)
    return {"status": "sleeping", "level": level}


@router.post("/wake_up")
async def wake_up(
    request: Request,
    tags: Annotated[list[Literal["weights", "kv_cache"]] | None, Query()] = None,
) -> Json:
    """Requests go on once both parts are awake."""
    engine = _engine(request)
    await engine.wake(frozenset(tags or MEMORY_PARTS))
    return {"status": "sleeping" if engine.is_asleep else "awake", "tags": tags}


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Json:
    return {"is_sleeping": _engine(request).is_asleep}
