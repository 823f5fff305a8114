"""`/v1/engines` and `/v1/policy`."""

import asyncio
import contextlib
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from vigor_allocator.pool import requests, runs
from vigor_allocator.pool.engines.detect import detect
from vigor_allocator.pool.engines.faults import EngineFault
from vigor_allocator.pool.lease_routes import add_lease_routes
from vigor_allocator.pool.link import LEAVING_S
from vigor_allocator.pool.perform import OperationRequest, StillPending, perform, update_or_503
from vigor_allocator.pool.pool import EnginePool
from vigor_allocator.pool.settings import engine_url
from vigor_allocator.pool.shared.state import EngineRecord, Operation, PoolState, engine_id
from vigor_proto.policy import (
    MAX_ENGINES,
    Engine,
    Engines,
    NewEngine,
    PendingUpdate,
    Policy,
    PolicyUpdate,
)
from vigor_service.app import api_router
from vigor_service.problems import ProblemError

_JOIN_WAIT_S = 2.0
_MAY_BE_PENDING: dict[int | str, dict[str, Any]] = {202: {"model": StillPending}}
_Asked = Annotated[OperationRequest, Depends()]


def pool_router(pool: EnginePool) -> APIRouter:
    router = api_router("/v1")

    @router.get("/engines")
    async def list_engines() -> Engines:
        """The pool, with the reason for each engine that is out."""
        await update_or_503(pool.view, lambda _: None)
        return Engines(engines=_engines(pool))

    @router.post("/engines", status_code=201)
    async def add_engine(new: NewEngine) -> Engine:
        """Adds an engine, which need not be up yet. It serves once it holds the policy."""
        return await _add(pool, new.url)

    @router.post("/engines/sleep", response_model=Engines, responses=_MAY_BE_PENDING)
    async def sleep_engines(asked: _Asked) -> Engines | Response:
        """Frees the engines' GPU memory, once the pinned batches and running requests end."""
        pending = await perform(pool.view, Operation("sleep"), asked)
        return pending or Engines(engines=_engines(pool))

    @router.post("/engines/wake", response_model=Engines, responses=_MAY_BE_PENDING)
    async def wake_engines(asked: _Asked) -> Engines | Response:
        """Wakes the engines, and checks that they kept their weights. A policy update also does."""
        pending = await perform(pool.view, Operation("wake"), asked)
        return pending or Engines(engines=_engines(pool))

    @router.delete("/engines/{id}", status_code=204)
    async def remove_engine(id: str) -> None:
        """Removes an engine. Its rollouts go to the others, and then it may be shut down."""
        if not await update_or_503(pool.view, lambda state: state.remove(id)):
            raise ProblemError(404, f"id: there is no engine {id[:64]!r}")
        await pool.view.until(
            lambda: all(id not in x.running for x in pool.view.reports), LEAVING_S
        )

    @router.get("/policy")
    async def get_policy() -> Policy:
        """What the engines should hold, and each one's progress."""
        await update_or_503(pool.view, lambda _: None)
        return _policy(pool)

    @router.put("/policy", response_model=Policy, responses=_MAY_BE_PENDING)
    async def set_policy(update: PolicyUpdate, asked: _Asked) -> Policy | Response:
        """Answers once the engines hold this version. If none takes it, the old policy stays."""
        pending = await perform(pool.view, requests.update_operation(update), asked)
        return pending or _policy(pool)

    add_lease_routes(router, pool.view)
    return router


async def _add(pool: EnginePool, text: str) -> Engine:
    try:
        url = engine_url(text)
    except ValueError as error:
        raise ProblemError(422, f"url: {error}") from None
    id, info, view = engine_id(url), None, pool.view
    with contextlib.suppress(EngineFault, TimeoutError):
        async with asyncio.timeout(_JOIN_WAIT_S):
            info = (await detect(pool.connections.to(url))).info

    def add(state: PoolState) -> EngineRecord:
        if id not in state.engines and len(state.engines) >= MAX_ENGINES:
            raise ProblemError(422, f"url: the pool is at its limit of {MAX_ENGINES} engines")
        if info and (reason := state.incompatibility(id, info)):
            raise ProblemError(409, f"url: the engine is unlike the pool: {reason}")
        state.add(url, "api")
        return state.engines[id]

    record = await update_or_503(pool.view, add)
    if info:
        await view.until(lambda: id not in view.state.in_state("joining"), _JOIN_WAIT_S)
    return _engine(pool, id, view.state.engines.get(id, record))


def _policy(pool: EnginePool) -> Policy:
    policy, operation = pool.view.state.policy, pool.view.state.operation
    pending = None
    if operation and operation.weights:
        pending = PendingUpdate(version=operation.weights.version, phase=operation.phase)
    return Policy(
        version=policy.version,
        path=policy.path,
        adapter=policy.adapter,
        run=policy.run,
        run_status=runs.status(pool.view.state, time.time()),
        pending=pending,
        engines=_engines(pool),
    )


def _engines(pool: EnginePool) -> list[Engine]:
    return [_engine(pool, id, record) for id, record in pool.view.state.engines.items()]


def _engine(pool: EnginePool, id: str, record: EngineRecord) -> Engine:
    engine = Engine(
        id=id,
        url=record.url,
        state=record.state,
        reason=record.reason,
        running=sum(report.running.get(id, ("", 0))[1] for report in pool.view.reports),
        group=record.group,
    )
    if weights := record.weights:
        engine.version, engine.canary_gap = weights.version, weights.canary_gap
    if info := record.info:
        engine.kind, engine.model = info.kind, info.model
        engine.context_length, engine.nccl_version = info.usable_context, info.nccl_version
        engine.takes_broadcast = info.takes_broadcast
        engine.workers = None if record.obstacle == "silence" else info.workers
    link = pool.dispatcher.links.get(id)
    if record.state == "ready" and link and link.breaker.fault:
        engine.reason = f"backing off: {link.breaker.fault}"
    return engine
