"""Between operations: takes out engines that fail, and brings in those that join or return."""

import asyncio
import contextlib
import logging
import time

from vigor_allocator.concurrency import stop
from vigor_allocator.pool import runs
from vigor_allocator.pool.backoff import backoff_s
from vigor_allocator.pool.engines.detect import api_for
from vigor_allocator.pool.engines.faults import CannotServe, EngineFault, EnginePaused
from vigor_allocator.pool.engines.info import model_difference
from vigor_allocator.pool.engines.loaded import ASLEEP_PREFIX, version_in
from vigor_allocator.pool.reconcile.engine import ManagedEngine
from vigor_allocator.pool.reconcile.leader import Leader
from vigor_allocator.pool.reconcile.sources import stored_source
from vigor_allocator.pool.shared.state import EngineRecord, PoolState, Weights

_log = logging.getLogger(__name__)
_CHECK_EVERY_S = 1.0
_RETRY_S = 0.2
_LONGEST_BACKOFF_S = 30
_STABLE_AFTER_S = 60
_ADOPTION_WAIT_S = 2


async def check_engine(leader: Leader, id: str) -> bool:
    """Takes the engine out, and returns False, unless it answers with the label on record."""
    if not (record := leader.state.engines.get(id)) or not record.info:
        return False
    api = api_for(leader.connections.to(record.url), record.info)
    try:
        try:
            label = await api.label()
        except EngineFault as fault:
            # Taking it out throws away its running requests, so one quick failure is not enough.
            if fault.cause == "timeout":
                raise
            await asyncio.sleep(_RETRY_S)
            label = await api.label()
        if record.state == "ready" and record.weights and label != record.weights.label:
            raise CannotServe(
                f"it restarted or was changed: it holds weights {label!r}, "
                f"not {record.weights.label!r}"
            )
        if record.state == "asleep" and not (label or "").startswith(ASLEEP_PREFIX):
            raise CannotServe("it restarted or was woken while the pool was asleep")
    except EngineFault as fault:
        await leader.take_out(id, fault)
        return False
    return True


class HealthMonitor:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._failures: dict[str, tuple[int, float]] = {}
        """For each engine: the number of its recent failures, and the time of the last."""

    async def run(self) -> None:
        """Keeps one task watching each engine of the pool."""
        view = self._leader.view
        # These engines have just passed an operation's checks, so earlier failures do not count.
        for id in view.state.in_state("ready"):
            self._failures.pop(id, None)
        await view.until(lambda: view.state.engines)
        await self._adopt_highest_version()
        watchers: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            try:
                while True:
                    for id in watchers.keys() - view.state.engines.keys():
                        await stop([watchers.pop(id)])
                        self._failures.pop(id, None)
                    for id in view.state.engines.keys() - watchers.keys():
                        watchers[id] = tasks.create_task(self._watch(id))
                    await view.until(lambda: watchers.keys() != view.state.engines.keys())
            finally:
                # The task group would cancel each only once, which a library can swallow.
                await stop(watchers.values())

    async def _adopt_highest_version(self) -> None:
        """Reads all labels first. Otherwise the first engine to answer would set the policy."""
        leader, versions = self._leader, [0]

        async def read_version(id: str, record: EngineRecord) -> None:
            with contextlib.suppress(EngineFault, TimeoutError):
                async with asyncio.timeout(_ADOPTION_WAIT_S):
                    engine = await ManagedEngine.connect(leader, id, record)
                versions.append(version_in(engine.label) or 0)

        if len(leader.state.engines) > 1 and _has_no_history(leader.state):
            await asyncio.gather(*(read_version(*item) for item in leader.state.engines.items()))
            await leader.update(lambda state: _adopt(state, max(versions)))

    async def _watch(self, id: str) -> None:
        while True:
            record, pause_s = self._leader.state.engines.get(id), _CHECK_EVERY_S
            if record and record.state not in ("joining", "out"):
                if not await check_engine(self._leader, id):
                    pause_s = self._back_off(id)
            elif record and _may_connect(self._leader.state):
                pause_s = await self._try_to_bring_in(id, record)
            await asyncio.sleep(pause_s)

    async def _try_to_bring_in(self, id: str, record: EngineRecord) -> float:
        """Returns the seconds to wait before the next look at the engine."""
        engine = None
        try:
            engine = await ManagedEngine.connect(self._leader, id, record)
            await self._bring_in(engine)
        except EngineFault as fault:
            await self._leader.take_out(id, fault)
            if engine and not isinstance(fault, EnginePaused):
                return self._back_off(id)
            return _RETRY_S if fault.cause == "unreachable" else _CHECK_EVERY_S
        return _CHECK_EVERY_S

    async def _bring_in(self, engine: ManagedEngine) -> None:
        leader = self._leader
        await engine.record_identity()
        await leader.update(_forget_policy_of_absent_model)
        if leader.state.asleep:
            raise CannotServe("it restarted or joined while the pool was asleep")
        if reason := leader.state.incompatibility(engine.id, engine.api.info):
            raise CannotServe(reason)
        await leader.update(lambda state: _adopt(state, version_in(engine.label)))
        # Replicas must first drop their replies from the restarted engine. After the reload its
        # label is right again, and would seem to confirm them.
        await leader.wait_until_drained(engine.id)
        await engine.converge(leader.state.policy, stored_source(leader.state.policy))
        await leader.update(lambda state: state.admit(engine.id) if _may_admit(state) else None)
        _log.info("engine is in", extra={"engine": engine.api.endpoint.url})

    def _back_off(self, id: str) -> float:
        now = time.monotonic()
        failures, last = self._failures.get(id, (0, now))
        failures = 1 if now - last > _STABLE_AFTER_S else failures + 1
        self._failures[id] = (failures, now)
        return backoff_s(failures, _LONGEST_BACKOFF_S)


def _may_connect(state: PoolState) -> bool:
    return state.operation is None or state.operation.phase == "waiting"


def _may_admit(state: PoolState) -> bool:
    return not state.asleep and _may_connect(state)


def _forget_policy_of_absent_model(state: PoolState) -> None:
    """Redis outlives a deployment. Once every engine has come back with another model, and nothing
    is using the policy, the pool starts again from the weights that they were started with."""
    model, infos = state.policy.model, [x.info for x in state.engines.values() if x.info]
    is_in_use = state.pins or state.operation or runs.status(state, time.time()) == "live"
    if model and infos and not is_in_use and all(model_difference(info, model) for info in infos):
        state.policy, state.asleep = Weights(), False


def _has_no_history(state: PoolState) -> bool:
    has_admitted = any(engine.last_loaded for engine in state.engines.values())
    return state.policy.origin == "launch" and not has_admitted


def _adopt(state: PoolState, version: int | None) -> None:
    """An allocator with no record takes up the version that an earlier one left on the engines."""
    if version and _has_no_history(state):
        state.policy = Weights(id="adopted", origin="adopted", version=version)
