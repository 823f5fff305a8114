"""Gives a new version to drained engines: which source each one gets, and in what order.

The first engine to pass its checks makes the version the policy, and each engine serves again as
soon as it has passed. None serves the old version after that, so no rollout goes back a version.
Engines that get a broadcast, or that the caller has updated, return together at the end.
"""

import asyncio
import contextlib

from vigor_allocator.concurrency import task_group, wait_at_most
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.faults import CannotServe, EngineFault, KilledByLoad
from vigor_allocator.pool.limits import ModelLimits
from vigor_allocator.pool.reconcile.drained import DrainedEngines
from vigor_allocator.pool.reconcile.engine import ManagedEngine, WeightSource
from vigor_allocator.pool.reconcile.sources import (
    BroadcastSource,
    DeclaredSource,
    LaunchSource,
    stored_source,
)
from vigor_allocator.pool.shared.state import OperationOutcome, PoolState, Weights
from vigor_proto.policy import Broadcast

_MOST_TRIALS = 3
# An engine refuses a bad path at once, while a real load takes seconds or minutes.
_HEAD_START_S = 0.2


class Push:
    def __init__(self, engines: DrainedEngines, weights: Weights) -> None:
        self._engines = engines
        self._weights = weights
        self._old = engines.leader.state.policy
        self._trial_is_over = asyncio.Event()
        self._risked: set[ManagedEngine] = set()
        """The engines that held the old policy when they tried the new one."""
        self._is_unproven = False
        """The folder is its run's first, and the allocator could not check it."""

    async def run(self, broadcast: Broadcast | None, is_resumed: bool) -> OperationOutcome | None:
        """Returns None if some engine took the weights, and otherwise the failure."""
        # A broadcast cannot be resumed, since nothing says how far the caller got.
        to_receive = None if is_resumed else broadcast
        if refusal := self._validate(to_receive):
            return None if self._is_policy else refusal
        if to_receive:
            await self._receive(to_receive)
        if source := stored_source(self._weights):
            await self._load(source)
        elif not broadcast:
            await self.declare()
        if self._is_taken:
            return None
        detail = f"no engine took version {self._weights.version}"
        if broadcast and is_resumed and not source:
            return OperationOutcome(409, f"{detail}: the broadcast was interrupted; send it again")
        return self._engines.failure(422, detail, may_retry=not broadcast)

    @property
    def _is_policy(self) -> bool:
        """Whether an engine has been let back in with the weights, perhaps by an earlier leader."""
        return self._engines.leader.state.policy.id == self._weights.id

    @property
    def _is_taken(self) -> bool:
        return self._is_policy or bool(self._engines.holding(self._weights))

    def _remaining(self) -> list[ManagedEngine]:
        return [x for x in self._engines.without_fault() if not x.holds(self._weights)]

    def _validate(self, broadcast: Broadcast | None) -> OperationOutcome | None:
        """Finds what is wrong with the update before any engine is touched."""
        engines, canary = self._engines, self._weights.canary
        infos = {id: engine.api.info for id, engine in engines.connected.items()}
        if not infos:
            return engines.no_engine_failure()
        vocab_size = engines.leader.connections.settings.vocab_size or self._weights.vocab_size
        limits = ModelLimits.of(list(infos.values()), vocab_size)
        if canary and (problem := limits.why_unusable(EncodedTokens.of(canary.token_ids))):
            return OperationOutcome(422, f"canary.token_ids: the canary {problem}")
        for group in broadcast.groups if broadcast else ():
            for id in group.engines:
                if id not in infos or not infos.pop(id).takes_broadcast:
                    detail = f"broadcast: engine {id} cannot take part, or is named twice"
                    return engines.failure(409, detail)
        return None

    async def _receive(self, broadcast: Broadcast) -> None:
        """A broadcast is a collective: all its engines are called at once, with no trial."""
        steps = []
        for group in broadcast.groups:
            members = [self._engines.connected[id] for id in group.engines]
            rank, world_size = 1, 1 + sum(engine.api.info.workers for engine in members)
            for engine in members:
                source = BroadcastSource(group, rank, world_size, broadcast.buckets)
                steps.append(self._engines.converge([engine], self._weights, source))
                rank += engine.api.info.workers
        await asyncio.gather(*steps)

    async def declare(self) -> None:
        label = str(self._weights.version)
        for engine in self._remaining():
            if self._weights.is_labelled_by_caller and engine.label != label:
                self._engines.faults[engine.id] = CannotServe(
                    f"it holds weights {engine.label!r}, while the caller gave others {label!r}"
                )
        await self._engines.converge(self._remaining(), self._weights, DeclaredSource())

    async def _load(self, source: WeightSource) -> None:
        """A bad path must not cost the whole pool. So it is tried first on the engines that have no
        weights to lose, and then on one at a time, until it seems to be good."""
        # vLLM goes last, since a bad path leaves it without weights. Then drained engines go first.
        view = self._engines.leader.view
        waiting = sorted(
            self._remaining(),
            key=lambda x: (x.api.info.kind == "vllm", not view.is_drained([x.id])),
        )
        nothing_to_lose = [x for x in waiting if not x.holds(self._old)]
        at_risk = [x for x in waiting if x.holds(self._old)]
        # Where every load can be undone, one that has not failed at once is reason enough.
        can_undo = all(map(self._way_back, at_risk)) and not self._weights.is_probe
        if waiting and (self._old.path is None or self._old.run != self._weights.run):
            with contextlib.suppress(CannotServe):  # Each engine will report that for itself.
                self._is_unproven = not await waiting[0].check_folder(self._weights)
        head_start_s = _HEAD_START_S if can_undo and not self._is_unproven else None
        async with task_group() as loads:
            for trial in filter(None, [nothing_to_lose, *([x] for x in at_risk[:_MOST_TRIALS])]):
                if self._is_taken:
                    break
                waiting = [x for x in waiting if x not in trial]
                self._trial_is_over.clear()
                trying = loads.create_task(self._try_on(trial, source))
                await wait_at_most(self._trial_is_over, head_start_s)
                if self._is_taken or not trying.done():
                    break
                if not await self._undo(trial):
                    return
            else:
                return
            for engine in waiting:
                loads.create_task(self._give(engine, source))
        if not self._is_taken:
            await self._undo(list(self._risked))

    async def _try_on(self, engines: list[ManagedEngine], source: WeightSource) -> None:
        await asyncio.gather(*(self._give(engine, source) for engine in engines))
        self._trial_is_over.set()

    async def _give(self, engine: ManagedEngine, source: WeightSource) -> None:
        """Loads one engine and lets it back in, or notes its fault."""
        await self._engines.drain(engine.id)
        try:
            if engine.holds(self._old) and not self._is_taken:
                self._risked.add(engine)
                # The caller checks its weights, so check a rollback too.
                if self._weights.canary and not self._old.canary:
                    await engine.take_fingerprint(self._weights.canary.token_ids)
            await engine.converge(self._weights, source)
        except EngineFault as fault:
            died = fault.cause == "unreachable" and engine.api.info.kind == "sglang"
            is_killed = died and self._is_unproven and not self._is_taken
            self._engines.faults[engine.id] = (
                KilledByLoad(self._weights.path) if is_killed else fault
            )
            return

        def change(state: PoolState) -> None:
            state.serve(self._weights)
            state.admit(engine.id)

        await self._engines.leader.update(change)
        self._engines.readmitted.add(engine.id)
        self._trial_is_over.set()

    async def _undo(self, engines: list[ManagedEngine]) -> bool:
        """Rolls back those that a failed load has left without the old policy. Returns whether to
        risk another."""
        faults = self._engines.faults
        damaged = [x for x in engines if x in self._risked and not x.holds(self._old)]
        self._risked.difference_update(engines)
        answering = [x for x in damaged if not faults[x.id].is_silence]
        may_go_on = await asyncio.gather(*(self._roll_back(x, faults[x.id]) for x in answering))
        return all(may_go_on) and not any(fault.blames_weights for fault in faults.values())

    def _way_back(self, engine: ManagedEngine) -> WeightSource | None:
        if self._old.origin == "launch" and engine.api.info.root:
            return LaunchSource()
        return stored_source(self._old)

    async def _roll_back(self, engine: ManagedEngine, failed_load: EngineFault) -> bool:
        if (source := self._way_back(engine)) is None:
            return False
        try:
            await engine.converge(self._old, source)
        except EngineFault:
            # It cannot load good weights either, so the new ones may not be to blame.
            return not failed_load.is_bad_path
        return True
