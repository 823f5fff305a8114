"""Pure rules for which run the pool belongs to.

The policy names the run whose weights the engines hold. Beside it, a lease says whether that run is
still alive, so that others can stay out of its way without ever waiting for a dead one.
"""

from vigor_allocator.pool.shared.state import PoolState, RunLease
from vigor_proto.policy import LEASE_S, LeaseRequest, RunStatus
from vigor_service.problems import ProblemError

# A caller that renews no lease shows life only by its updates, and one step may take this long.
_ASSUMED_LEASE_S = 3600
_DISPLACED_KEPT = 64


def live_lease(state: PoolState, now: float) -> RunLease | None:
    lease = state.lease
    return lease if lease and not lease.is_assumed and now < lease.expires_at else None


def status(state: PoolState, now: float) -> RunStatus | None:
    """Of the run that the policy names."""
    lease, run = state.lease, state.policy.run
    if run is None:
        return None
    if lease is None or lease.run != run or now >= lease.expires_at:
        return "ended"
    return "unknown" if lease.is_assumed else "live"


def renew(state: PoolState, request: LeaseRequest, now: float) -> RunLease | None:
    """Gives the run the lease, or returns another run's lease that is in the way."""
    run, held = request.run, live_lease(state, now)
    if not request.begins and run in state.displaced and run != _next_run(state):
        raise _displaced(state, run)
    is_renewal = held is not None and held.run == run and not request.begins
    if held and not is_renewal and (request.owner is None or held.owner != request.owner):
        return held
    if request.begins:
        state.displaced.pop(run, None)
    _displace_lease(state, by=run)
    state.lease = RunLease(run, now + LEASE_S, request.owner)
    return None


def release(state: PoolState, run: str) -> None:
    if state.lease and state.lease.run == run:
        state.lease = None


def require_may_update(state: PoolState, run: str | None, version: int, now: float) -> None:
    """`run` is as the caller gave it. Without one, an update continues the policy's run."""
    if run is None and status(state, now) == "live":
        raise ProblemError(
            409,
            f"run: the live run {state.policy.run!r} holds the pool, and an update without a "
            "`run` would pass for one of its own; name a run",
        )
    # A displaced run that sends a higher version is trying to go on. With the same or a lower one,
    # the caller is starting again under the old name, which is allowed.
    if run and run != state.policy.run and version > state.displaced.get(run, version):
        raise _displaced(state, run)


def record_update(state: PoolState, run: str | None, now: float) -> None:
    """Notes that an update of `run` has been accepted, and which runs it displaces."""
    if run is None:
        return
    if run != state.policy.run:
        _displace_lease(state, by=run)
        if state.policy.run:
            _remember(state, state.policy.run, state.policy.version)
    state.displaced.pop(run, None)
    if not live_lease(state, now):
        state.lease = RunLease(run, now + _ASSUMED_LEASE_S, is_assumed=True)


def serves(state: PoolState, run: str | None) -> bool:
    """Whether a batch of `run` may start: the pool is its run's, and is not about to change."""
    return run is None or run == state.policy.run == _next_run(state)


def why_never_served(state: PoolState, run: str | None) -> str | None:
    """Refuses a batch only if another run holds the pool. While none does, the batch waits: a
    restarted allocator has forgotten its run, and the SDK will set the policy again."""
    is_held = state.policy.origin == "put"
    if run is None or not is_held or run in (state.policy.run, _next_run(state)):
        return None
    holder = f"the run {state.policy.run!r}" if state.policy.run else "a caller that names no run"
    return f"the batch is for the run {run!r}, but {holder} holds the pool"


def _next_run(state: PoolState) -> str | None:
    """The policy's run, once any pending update has succeeded."""
    pending = state.operation.weights if state.operation else None
    return (pending or state.policy).run


def _displace_lease(state: PoolState, by: str) -> None:
    if (lease := state.lease) and lease.run != by:
        if lease.run != state.policy.run and not lease.is_assumed:
            _remember(state, lease.run, version=-1)  # It had yet to make its first update.
        state.lease = None


def _remember(state: PoolState, run: str, version: int) -> None:
    state.displaced = dict([*state.displaced.items(), (run, version)][-_DISPLACED_KEPT:])


def _displaced(state: PoolState, run: str) -> ProblemError:
    holder = state.lease.run if state.lease else _next_run(state)
    return ProblemError(
        409,
        f"run: {run!r} was displaced by the run {holder!r}, and cannot go on. A namespace serves "
        "one run at a time: give each its own, or name a new `run` to take the pool",
    )
