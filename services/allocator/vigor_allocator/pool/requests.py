"""Pure rules for what callers ask of the policy: updates, sleep, and a batch's start."""

import hashlib
import time

from msgspec.structs import replace

from vigor_allocator.pool import runs
from vigor_allocator.pool.shared.state import (
    LogprobCheck,
    Operation,
    OperationOutcome,
    PoolState,
    Weights,
)
from vigor_allocator.pool.types import PoolError, lost_version
from vigor_proto.batches import BatchSettings
from vigor_proto.policy import PolicyUpdate
from vigor_service.problems import ProblemError


def update_operation(update: PolicyUpdate) -> Operation:
    operation = Operation("update")
    operation.weights = Weights(
        id=operation.id,
        origin="put",
        version=update.version,
        path=update.path,
        adapter=update.adapter,
        run=update.run,
        is_probe=update.probe,
        canary=LogprobCheck(**update.canary.model_dump()) if update.canary else None,
        request=hashlib.sha256(update.model_dump_json().encode()).hexdigest(),
    )
    operation.broadcast = update.broadcast.model_dump_json() if update.broadcast else None
    return operation


def propose(state: PoolState, wanted: Operation) -> str | None:
    """Makes `wanted` the pending operation, or finds an equal one there, and returns its id.
    Returns None if another operation has to end first."""
    if wanted.id in state.outcomes:
        return wanted.id
    pending = state.operation
    if pending and _request(pending) == _request(wanted):
        return pending.id
    if wanted.weights:
        runs.require_may_update(state, wanted.weights.run, wanted.weights.version, time.time())
    operation = _classify(state, wanted)
    if pending:
        # A new run need not wait: the old run may be dead, and its batch have hours left.
        if not (operation.cancels_batches and pending.phase == "waiting"):
            return None
        detail = "a new run took over while this waited for pinned batches"
        state.finish(pending, OperationOutcome(409, detail))
    if operation.weights:
        runs.record_update(state, operation.weights.run, time.time())
    state.operation = operation
    return operation.id


def _request(operation: Operation) -> str:
    return operation.weights.request if operation.weights else operation.kind


def _classify(state: PoolState, wanted: Operation) -> Operation:
    """Tells a repeat of the current policy's `PUT` from a new version, and that from a new run."""
    policy = state.policy
    if wanted.weights is None:
        return wanted
    new = replace(wanted.weights, run=wanted.weights.run or policy.run)
    if new.request == policy.request:
        # A broadcast is not sent again, and its engines must not count as updated by the caller.
        return replace(wanted, kind="repeat" if new.path or not wanted.broadcast else "wake")
    if policy.origin == "adopted":
        # The run that left this version on the engines is unknown.
        is_new_run = new.version < policy.version
    elif policy.origin == "launch":
        # Batches that have not started may be waiting for this very `PUT`, which the SDK sends
        # again when an allocator has lost the policy.
        is_new_run = new.run is not None and bool(state.pins)
    else:
        is_new_run = new.run != policy.run
    # The true weights follow a probe under the same version.
    if policy.origin == "put" and not (is_new_run or policy.is_probe):
        _require_rise(policy, new)
    new = replace(new, model=None if is_new_run else policy.model)
    return replace(wanted, weights=new, cancels_batches=is_new_run)


def _require_rise(policy: Weights, new: Weights) -> None:
    remedy = "versions only rise within a run; to start again, name a new `run`"
    if new.version < policy.version:
        raise ProblemError(409, f"version: {new.version} is behind {policy.version}, and {remedy}")
    has_other_files = (new.path, new.adapter) not in ((None, None), (policy.path, policy.adapter))
    if new.version == policy.version and has_other_files:
        raise ProblemError(409, f"version: {new.version} already has other weights, and {remedy}")


def may_start(state: PoolState, batch_id: str, settings: BatchSettings) -> bool:
    if not runs.serves(state, settings.run):
        return False
    if batch_id in state.pins:
        return bool(state.serving())
    # New pins queue behind an operation, or a steady flow of batches would starve it.
    return (
        state.policy.version >= settings.min_policy_version
        and bool(state.in_state("ready"))
        and not state.policy.is_probe
        and not (settings.pin_policy and state.is_changing())
    )


def why_refused(state: PoolState, settings: BatchSettings) -> str | None:
    """Why waiting will not help: every engine rejects the API key, or another run has the pool."""
    if {engine.obstacle for engine in state.engines.values()} == {"refusal"}:
        return state.why_unready()
    return runs.why_never_served(state, settings.run)


def start(state: PoolState, batch_id: str, settings: BatchSettings, version: int | None) -> bool:
    """Pins the policy for the batch, if it may start. `version` is that of its rollouts so far."""
    if refusal := why_refused(state, settings):
        raise PoolError(refusal)
    if not may_start(state, batch_id, settings):
        return False
    if settings.pin_policy and version not in (None, state.policy.version):
        assert version is not None
        raise lost_version(version, state.policy.version)
    if settings.pin_policy and batch_id not in state.pins:
        state.pins.append(batch_id)
    return True


def unpin(state: PoolState, *batch_ids: str) -> None:
    state.pins = [pin for pin in state.pins if pin not in batch_ids]
