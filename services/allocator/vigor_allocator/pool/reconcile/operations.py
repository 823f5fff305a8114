"""The loading phase of each kind of operation, from drained engines to its outcome."""

import asyncio
import contextlib

from msgspec.structs import replace

from vigor_allocator.concurrency import in_background
from vigor_allocator.pool.engines.faults import CannotServe, EngineFault
from vigor_allocator.pool.engines.model_files import configured_vocab_size
from vigor_allocator.pool.reconcile.drained import DrainedEngines
from vigor_allocator.pool.reconcile.engine import ManagedEngine
from vigor_allocator.pool.reconcile.health import check_engine
from vigor_allocator.pool.reconcile.leader import Leader
from vigor_allocator.pool.reconcile.push import Push
from vigor_allocator.pool.reconcile.sources import FolderSource, stored_source
from vigor_allocator.pool.shared.state import Operation, OperationOutcome, PoolState, Weights
from vigor_proto.policy import Broadcast


async def run_operation(leader: Leader, operation: Operation) -> OperationOutcome:
    """`operation` is as the leader found it. If its phase was `loading`, it is being resumed."""
    if operation.kind == "repeat":
        # The caller may know of a restart before the health checks do.
        await asyncio.gather(*(check_engine(leader, id) for id in leader.state.in_state("ready")))
        await leader.wait_until_drained()
    engines = DrainedEngines(leader)
    async with engines.connecting(waits_for_all=not is_engine_by_engine(operation)):
        if operation.kind == "update":
            return await _update(engines, operation)
        if operation.kind == "sleep":
            return await _sleep(engines, operation)
        if operation.kind == "repeat" and not stored_source(leader.state.policy):
            await Push(engines, leader.state.policy).declare()
        await engines.restore_policy(engines.without_fault())
        return await _commit(engines, operation, leader.state.policy)


def is_engine_by_engine(operation: Operation) -> bool:
    """Whether it is an update from files, in which no engine need wait for another."""
    has_files = operation.weights is not None and stored_source(operation.weights) is not None
    return operation.kind == "update" and has_files and not operation.broadcast


async def _update(engines: DrainedEngines, operation: Operation) -> OperationOutcome:
    assert operation.weights is not None
    old, new = engines.leader.state.policy, operation.weights
    is_resumed = operation.phase == "loading"
    # After a change of leader, a new label may be the allocator's own.
    is_labelled = not is_resumed and any(_was_labelled(x, new) for x in engines.connected.values())
    vocab_size = await asyncio.to_thread(configured_vocab_size, new.path)
    new = replace(new, vocab_size=vocab_size, is_labelled_by_caller=is_labelled)
    broadcast = Broadcast.model_validate_json(operation.broadcast) if operation.broadcast else None
    async with in_background(engines.watch_readmitted()):
        failure = await Push(engines, new).run(broadcast, is_resumed)
        if await engines.connect_late() and (failure is None or failure.status == 503):
            failure = await Push(engines, new).run(broadcast, is_resumed)
    if failure:
        # Engines that were rolled back or left alone go on with the old policy.
        await engines.restore_policy(engines.holding(old))
        return await _commit(engines, operation, old, failure)
    return await _commit(engines, operation, new)


def _was_labelled(engine: ManagedEngine, new: Weights) -> bool:
    """Whether the engine already has the new version's label, which the allocator did not set."""
    last = engine.record.last_loaded
    return engine.label == str(new.version) and last is not None and last.label != engine.label


async def _sleep(engines: DrainedEngines, operation: Operation) -> OperationOutcome:
    """All the engines that answer go to sleep, or none does."""
    policy = engines.leader.state.policy

    async def sleep_one(engine: ManagedEngine) -> None:
        try:
            if engine.label is None:
                raise CannotServe("it has no /sleep; start vLLM with VLLM_SERVER_DEV_MODE=1")
            # Some set-ups wake with their weights gone, and answer 200 all the same.
            if engine.holds(policy) and not policy.canary:
                await engine.take_fingerprint()
            await engine.sleep(keeps_weights=not _can_discard(engine, policy))
        except EngineFault as fault:
            engines.faults[engine.id] = fault
            with contextlib.suppress(EngineFault):
                await engine.api.resume()

    await asyncio.gather(*(sleep_one(x) for x in engines.connected.values() if not x.is_asleep))
    if engines.faults.keys() & engines.connected.keys():
        failure = engines.failure(409, "an engine cannot sleep", may_retry=True)
        await engines.restore_policy(engines.connected.values())
        return await _commit(engines, operation, policy, failure)

    def change(state: PoolState) -> None:
        for id, fault in engines.faults.items():
            state.take_out(id, fault)
        state.put_to_sleep(engines.connected)
        state.finish(operation, OperationOutcome())

    await engines.leader.update(change)
    return OperationOutcome()


def _can_discard(engine: ManagedEngine, policy: Weights) -> bool:
    """Dropping the weights saves a copy to the host and back. That is safe once the engine has
    loaded them from their folder and passed their canary."""
    source = stored_source(policy)
    has_loaded = isinstance(source, FolderSource) and engine.base == source.base
    is_checked = policy.canary is not None and engine.holds(policy)
    return engine.api.can_discard_weights and has_loaded and is_checked


async def _commit(
    engines: DrainedEngines,
    operation: Operation,
    policy: Weights,
    failure: OperationOutcome | None = None,
) -> OperationOutcome:
    """Sets the policy, lets the engines back in and ends the operation, in one write."""

    def change(state: PoolState) -> OperationOutcome:
        state.serve(policy)
        for engine in engines.without_fault():
            if engine.id not in engines.readmitted:  # It may have failed since.
                state.admit(engine.id)
        for id in state.in_state("updating", "asleep"):
            state.take_out(id, CannotServe(f"it was not given policy version {policy.version}"))
        for id, fault in engines.faults.items():
            state.take_out(id, fault)
        is_served = state.in_state("ready")
        outcome = failure or (OperationOutcome() if is_served else engines.no_engine_failure())
        state.finish(operation, outcome)
        return outcome

    return await engines.leader.update(change)
