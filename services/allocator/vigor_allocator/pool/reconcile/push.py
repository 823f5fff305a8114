"""Gives drained engines a new policy version, by path, by broadcast or by declaration."""

import asyncio
import contextlib
from collections.abc import Awaitable

from msgspec.structs import replace

from vigor_allocator.pool.engines.adapter import blames_path
from vigor_allocator.pool.engines.http import EngineFault
from vigor_allocator.pool.reconcile.control import HeldEngine, Lead, Unfit
from vigor_allocator.pool.shared.state import Check, Weights
from vigor_proto.policy import Broadcast, BroadcastGroup

_MOST_TRIALS = 3


class Push:
    def __init__(self, lead: Lead, weights: Weights, engines: list[HeldEngine]) -> None:
        self.faults: dict[str, EngineFault] = {}
        self._lead = lead
        self._weights = weights
        self._engines = {engine.id: engine for engine in engines}

    @property
    def has_taken(self) -> bool:
        return any(engine.holds(self._weights) for engine in self._engines.values())

    def _remaining(self) -> list[HeldEngine]:
        engines = self._engines.values()
        return [x for x in engines if not x.holds(self._weights) and x.id not in self.faults]

    async def declare(self) -> None:
        label = str(self._weights.version)
        for engine in self._remaining():
            if self._weights.is_labelled_by_caller and engine.label != label:
                self.faults[engine.id] = Unfit(
                    f"it holds weights {engine.label!r}, while the caller gave others {label!r}"
                )
        await asyncio.gather(*(self._try(x, x.declare(self._weights)) for x in self._remaining()))

    async def load(self, path: str) -> None:
        """One engine at a time until one has taken it, so that a bad path cannot cost the pool."""
        # Those that have nothing to lose go first, and vLLM, which a bad path breaks, goes last.
        old = self._lead.state.policy
        order = sorted(
            self._remaining(), key=lambda x: (x.holds(old), x.adapter.info.kind == "vllm")
        )
        trials = 0
        for engine in order:
            if self.has_taken or trials == _MOST_TRIALS:
                break
            trials += engine.holds(old)
            if not await self._trial(engine, path):
                break
        if self.has_taken:
            rest = self._remaining()
            await asyncio.gather(*(self._try(x, x.load(self._weights, path)) for x in rest))

    async def _trial(self, engine: HeldEngine, path: str) -> bool:
        """Rolls the engine back if it fails. Says whether another may be tried."""
        old, canary = self._lead.state.policy, self._weights.canary
        had_policy, check = engine.holds(old), old.canary
        try:
            if had_policy and canary and not check:
                await engine.wake()
                check = await engine.fingerprint(canary.token_ids)
            await engine.load(self._weights, path)
        except EngineFault as fault:
            self.faults[engine.id] = fault
            if engine.holds(old):
                return True
            if had_policy and not fault.is_silence:
                return await self._roll_back(engine, fault, check)
            await engine.disown(fault)
        return True

    async def _roll_back(self, engine: HeldEngine, fault: EngineFault, check: Check | None) -> bool:
        old = self._lead.state.policy
        source = old.path or (engine.adapter.info.root if old.origin == "launch" else None)
        with contextlib.suppress(EngineFault):
            if engine.adapter.is_intact_after(fault):
                await engine.adapter.resume()
                await engine.accept(old, check)
                return True
            if source:
                await engine.load(replace(old, canary=check), source)
                return True
        await engine.disown(fault)
        # It is lost. Another is risked only if this one cannot load good weights either.
        return source is not None and not blames_path(fault)

    async def receive(self, broadcast: Broadcast) -> None:
        """A collective: every member must be called at once, and none can be tried first."""
        steps = []
        for group in broadcast.groups:
            members = [self._engines[id] for id in group.engines]
            world_size, rank = 1 + sum(x.adapter.info.workers for x in members), 1
            for engine in members:
                step = self._receive(engine, broadcast, group, rank, world_size)
                steps.append(self._try(engine, step))
                rank += engine.adapter.info.workers
        await asyncio.gather(*steps)

    async def _receive(
        self,
        engine: HeldEngine,
        broadcast: Broadcast,
        group: BroadcastGroup,
        rank: int,
        world_size: int,
    ) -> None:
        async def transfer(label: str) -> None:
            member = self._lead.state.members.get(engine.id)
            if member and member.group != group.name:
                if member.group:
                    with contextlib.suppress(EngineFault):
                        await engine.adapter.leave(member.group)
                await engine.adapter.join(group, rank, world_size)
            await self._lead.edit(engine.id, lambda member: setattr(member, "group", group.name))
            await engine.adapter.receive(group.name, broadcast.buckets, label)

        await engine.install(self._weights, transfer)

    async def _try(self, engine: HeldEngine, step: Awaitable[None]) -> None:
        try:
            await step
        except EngineFault as fault:
            self.faults[engine.id] = fault
            await engine.disown(fault)
