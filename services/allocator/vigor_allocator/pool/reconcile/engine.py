"""Changes one engine's weights. Each step is recorded before the next depends on it, so that
another leader can take over at any point."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, Self

from msgspec.structs import replace

from vigor_allocator.pool.engines.api import EngineApi
from vigor_allocator.pool.engines.detect import api_for, detect
from vigor_allocator.pool.engines.faults import (
    AwaitsRestart,
    CannotServe,
    EngineFault,
    EnginePaused,
    LoadFailed,
    NeedsRestart,
)
from vigor_allocator.pool.engines.info import model_difference
from vigor_allocator.pool.engines.loaded import (
    ASLEEP_PREFIX,
    LAUNCH_BASE,
    LAUNCH_LABEL,
    RECEIVING_LABEL,
    RESTART_LABEL,
    UNTRUSTED_LABELS,
    UNVERIFIED_LABEL,
    LoadedWeights,
    version_in,
)
from vigor_allocator.pool.reconcile.canary import check_logprobs
from vigor_allocator.pool.reconcile.folder_check import check_folder
from vigor_allocator.pool.reconcile.leader import Leader
from vigor_allocator.pool.shared.state import EngineRecord, LogprobCheck, PoolState, Weights

LORA_PREFIX = "vigor-"
"""LoRA adapters under other names belong to someone else, and are left alone."""
_FINGERPRINT_TOKENS = list(range(10, 14))
_FINGERPRINT_TOLERANCE = 0.25  # Wide enough for the noise between two runs in bfloat16.


class WeightSource(Protocol):
    async def transfer(self, engine: "ManagedEngine", label: str) -> None:
        """Gives a paused engine the weights and the label, and flushes its prefix cache."""


class ManagedEngine:
    """An engine that no replica is sending requests to, so that the leader may change it."""

    def __init__(self, leader: Leader, id: str, api: EngineApi, label: str | None) -> None:
        self.leader = leader
        self.id = id
        self.api = api
        self.label = label
        """As last read from the engine, or set on it."""
        self.base = LAUNCH_BASE if self._awake_label == LAUNCH_LABEL else None
        """`LoadedWeights.base`, also while a load is under way."""
        if self._weights:
            self.base = self._weights.base

    @classmethod
    async def connect(cls, leader: Leader, id: str, record: EngineRecord) -> Self:
        endpoint = leader.connections.to(record.url)
        if record.info and record.state == "updating":
            api = api_for(endpoint, record.info)
            # With a version as its label it has not restarted, so it need not be detected again.
            if version_in(label := await api.label()) is not None:
                return cls(leader, id, api, label)
        api = await detect(endpoint)
        # SGLang forgets its names at a reload.
        if not api.info.names and record.info and record.info.root == api.info.root:
            api.info = replace(api.info, names=record.info.names)
        if (label := await api.label()) == RESTART_LABEL:
            raise AwaitsRestart
        return cls(leader, id, api, label)

    @property
    def record(self) -> EngineRecord:
        """Blank if the engine has been removed from the pool meanwhile."""
        return self.leader.state.engines.get(self.id) or EngineRecord(self.api.endpoint.url, "api")

    @property
    def is_asleep(self) -> bool:
        return (self.label or "").startswith(ASLEEP_PREFIX)

    @property
    def _awake_label(self) -> str | None:
        return self.label and self.label.removeprefix(ASLEEP_PREFIX)

    @property
    def _weights(self) -> LoadedWeights | None:
        """The recorded weights, if the engine's label still agrees with them."""
        weights = self.record.weights
        return weights if weights and weights.label == self._awake_label else None

    def holds(self, weights: Weights) -> bool:
        return self._weights is not None and self._weights.id == weights.id

    async def record_identity(self) -> None:
        """Records what the engine is, and what it has lost if its label shows a restart."""

        def change(state: PoolState) -> None:
            if record := state.engines.get(self.id):
                record.info = self.api.info
                if record.obstacle == "silence":
                    record.obstacle = None
                if not record.last_loaded or record.last_loaded.label != self._awake_label:
                    record.is_verified, record.fingerprint, record.group = False, None, None

        await self.leader.update(change)

    async def converge(self, weights: Weights, source: WeightSource | None) -> None:
        """Leaves the engine awake and verified to hold `weights`, or raises `EngineFault`.

        An update, a join, a restart, a wake and a rollback all come here. The weights are loaded
        from `source` only if the engine does not have them already. It is not yet let back in:
        `PoolState.admit` does that.
        """
        if self.label == RESTART_LABEL:
            raise AwaitsRestart
        if weights.model and (difference := model_difference(self.api.info, weights.model)):
            raise CannotServe(
                f"it has another model than the policy: {difference}. It stays out until a new run"
            )
        await self.wake()
        if self.holds(weights) or self._came_with(weights):
            try:
                if await self.api.is_paused():
                    raise EnginePaused
                await self._verify(weights)
                return
            except (CannotServe, EnginePaused) as fault:
                if isinstance(fault, CannotServe):
                    self.base = None
                    await self._mark_unverified()
                if source is None:
                    raise
        if source is None:
            raise CannotServe(
                f"it holds weights {self.label!r}, and policy version {weights.version} has no "
                "path to load; it stays out until the next PUT /v1/policy"
            )
        await self._load(weights, source)

    def _came_with(self, weights: Weights) -> bool:
        """Before any `PUT` there is nothing to load, and the engine's label has to do."""
        if weights.origin == "put" or self.label in UNTRUSTED_LABELS:
            return False
        return (version_in(self.label) or 0) == weights.version

    async def _load(self, weights: Weights, source: WeightSource) -> None:
        if self.label is None:
            raise CannotServe("it has no /weight_info; start vLLM with VLLM_SERVER_DEV_MODE=1")
        await self.check_folder(weights)
        previous = self._weights
        # An allocator that restarts with no record must not take a probe for a version.
        label = UNVERIFIED_LABEL if weights.is_probe else str(weights.version)
        await self.leader.update_engine(self.id, is_verified=False)
        try:
            await self.leader.confirm_leadership()
            await self.api.pause()
            await self.leader.confirm_leadership()
            if self.label == RECEIVING_LABEL:
                await self.api.close_update()
            for name in await self._loras():
                await self.set_label(UNVERIFIED_LABEL)
                await self.api.unload_lora(name)
            await self.leader.confirm_leadership()
            await source.transfer(self, label)
            self.label = label
            await self.leader.confirm_leadership()
            await self.api.resume()
            await self._verify(weights)
        except EngineFault as fault:
            is_intact = isinstance(fault, LoadFailed) and fault.left_weights_intact
            if is_intact and previous and previous.label == self.label:
                await self.api.resume()
                await self.leader.update_engine(self.id, is_verified=True)
                self.base = previous.base
            elif isinstance(fault, NeedsRestart):
                await self._mark_unverified(RESTART_LABEL)
                self.label = RESTART_LABEL  # Even if the engine did not take it.
            elif not fault.is_silence:
                await self._mark_unverified()
            raise

    async def check_folder(self, weights: Weights) -> bool:
        """Raises `CannotServe` if their folder does not fit. Returns whether it is known to."""
        policy = self.leader.state.policy
        loaded = policy.path if self.holds(policy) else None
        return await check_folder(weights, self.api.info, loaded)

    async def _verify(self, weights: Weights) -> None:
        """Checks the engine's LoRA adapter, logprobs and label, and records what it holds."""
        lora, gap, digest = None, None, None
        # Adopted weights come with whichever adapter the earlier allocator loaded.
        if weights.adapter or weights.origin != "put":
            lora = next(iter(await self._loras()), None)
        if weights.adapter and lora != LORA_PREFIX + weights.id:
            raise CannotServe(f"it does not list the adapter {weights.adapter}")
        previous = self.record.last_loaded
        fingerprint = self.record.fingerprint if previous and previous.id == weights.id else None
        if check := weights.canary or fingerprint:
            logprobs = await self._score(check.token_ids, lora)
            gap, digest = check_logprobs(logprobs, check, weights, previous)
        if (label := await self.api.label()) != self.label:
            raise CannotServe(f"its weight version is {label!r} where {self.label!r} was expected")
        loaded = LoadedWeights(
            weights.id, weights.version, label, weights.run, self.base, lora, gap, digest
        )
        await self.leader.update_engine(
            self.id, last_loaded=loaded, is_verified=True, fingerprint=None
        )

    async def _mark_unverified(self, label: str = UNVERIFIED_LABEL) -> None:
        """Marks the engine too, so that not even an allocator with no record will trust it."""
        await self.leader.update_engine(self.id, is_verified=False)
        if self.label is not None:
            await self.leader.confirm_leadership()
            with contextlib.suppress(EngineFault):
                await self.set_label(label)

    async def take_fingerprint(self, token_ids: list[int] = _FINGERPRINT_TOKENS) -> None:
        """Records its present logprobs, so that `converge` can tell if it has these weights."""
        if self._weights and not self.record.fingerprint:
            lora = self._weights.lora
            await self.wake()
            logprobs = await self._score(token_ids, lora)
            check = LogprobCheck(token_ids, logprobs, _FINGERPRINT_TOLERANCE)
            await self.leader.update_engine(self.id, fingerprint=check)

    async def sleep(self, keeps_weights: bool) -> None:
        if not keeps_weights:
            self.base = None
            await self.leader.update_engine(self.id, is_verified=False)
            await self.leader.confirm_leadership()
            await self.set_label(UNVERIFIED_LABEL)
        await self.leader.confirm_leadership()
        await self.api.pause()
        await self._relabelled(
            partial(self.api.sleep, keeps_weights), f"{ASLEEP_PREFIX}{self.label}"
        )

    async def wake(self) -> None:
        if self.label and self.is_asleep:
            await self.leader.confirm_leadership()
            await self._relabelled(self.api.wake, self.label.removeprefix(ASLEEP_PREFIX))
            await self.api.resume()
        elif self.leader.state.asleep and self._weights:
            await self.api.resume()  # The last leader may have died before it did.

    async def _relabelled(self, sleep_or_wake: Callable[[], Awaitable[None]], label: str) -> None:
        """The call takes seconds, and goes on in the engine if this leader dies. A second one
        kills SGLang, so there the label changes first, and the next leader does not repeat it."""
        if self.api.may_sleep_or_wake_twice:
            await sleep_or_wake()
            await self.set_label(label)
            return
        before = self.label
        await self.set_label(label)
        try:
            await sleep_or_wake()
        except EngineFault as fault:
            if before and not fault.is_silence:
                await self.set_label(before)
            raise

    async def set_label(self, label: str) -> None:
        await self.api.set_label(label)
        self.label = label

    async def _loras(self) -> list[str]:
        return [name for name in await self.api.loras() if name.startswith(LORA_PREFIX)]

    async def _score(self, token_ids: list[int], lora: str | None) -> list[float]:
        logprobs, expected = await self.api.score(token_ids, lora), len(token_ids) - 1
        if len(logprobs) != expected:
            raise CannotServe(f"it scored {len(logprobs)} of the canary's {expected} tokens")
        return logprobs
