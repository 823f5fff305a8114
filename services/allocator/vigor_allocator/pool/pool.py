"""The pool, as the rest of the allocator uses it."""

import contextlib
import logging
from collections.abc import AsyncIterator

from prometheus_client import CollectorRegistry
from redis.asyncio import Redis

from vigor_allocator.concurrency import in_background
from vigor_allocator.pool import requests
from vigor_allocator.pool.dispatch import Dispatcher
from vigor_allocator.pool.engines.http import Connections
from vigor_allocator.pool.gauges import Gauges
from vigor_allocator.pool.limits import ModelLimits
from vigor_allocator.pool.metrics import PoolMetrics
from vigor_allocator.pool.reconcile.reconciler import reconcile_while_leader
from vigor_allocator.pool.session import PoolSession
from vigor_allocator.pool.settings import PoolSettings
from vigor_allocator.pool.shared.state import PoolState
from vigor_allocator.pool.shared.store import MemoryStore, RedisStore, StoreUnavailable
from vigor_allocator.pool.shared.view import PoolView
from vigor_allocator.pool.tokenizer import RemoteTokenizer
from vigor_allocator.pool.types import BatchRegistry, PoolError
from vigor_proto.batches import BatchSettings

_log = logging.getLogger(__name__)


class EnginePool:
    def __init__(
        self,
        settings: PoolSettings,
        *,
        batches: BatchRegistry,
        registry: CollectorRegistry,
        redis: Redis | None,
        namespace: str,
        replica: str,
    ) -> None:
        metrics = PoolMetrics(registry)
        store = RedisStore(redis, namespace, replica, settings.lease_s) if redis else MemoryStore()
        self.view = PoolView(store)
        self.connections = Connections(settings)
        self.view.follower = self.dispatcher = Dispatcher(self.view, self.connections, metrics)
        self._batches, self._metrics = batches, metrics
        self._settings = settings
        self._has_warned = False
        registry.register(Gauges(self.view, self.dispatcher))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with (
                self.connections.opened(),
                in_background(
                    self.view.update_with_retry(self._add_flagged),
                    self.view.run(),
                    self.dispatcher.run(),
                    reconcile_while_leader(
                        self.view, self.connections, self._batches, self._metrics
                    ),
                ),
            ):
                yield
        finally:
            await self.view.leave()

    def _add_flagged(self, state: PoolState) -> None:
        for url in self._settings.engine:
            state.add(url, "flag")
        state.deleted_urls = [url for url in state.deleted_urls if url not in self._settings.engine]

    def why_unready(self) -> str | None:
        return self.view.fault or self.view.state.why_unready()

    @property
    def last_failure(self) -> str | None:
        return "the engines are asleep" if self.view.state.asleep else self.dispatcher.last_failure

    def why_stalled(self) -> str | None:
        """Why nothing is generated now: no engine is ready, or all sleep or fail."""
        if self.view.state.policy.is_probe:
            return "the engines hold a probe, and wait for the next PUT /v1/policy"
        links = self.dispatcher.ready
        is_stuck = self.view.state.asleep or (links and all(link.breaker.fault for link in links))
        return self.why_unready() or (self.last_failure if is_stuck else None)

    async def wait_for_version(self, settings: BatchSettings) -> None:
        """Until the policy reaches `min_policy_version`, or `open` would refuse the batch."""
        view = self.view
        await view.until(
            lambda: (
                view.state.policy.version >= settings.min_policy_version
                or requests.why_refused(view.state, settings)
            )
        )

    async def open(
        self, batch_id: str, settings: BatchSettings, accepted_at: float, version: int | None = None
    ) -> PoolSession:
        """Waits until the batch may start. `version` is that of the rollouts it already has."""
        view = self.view
        while not await view.update_with_retry(
            lambda s: requests.start(s, batch_id, settings, version)
        ):
            await view.until(
                lambda: (
                    requests.may_start(view.state, batch_id, settings)
                    or requests.why_refused(view.state, settings)
                )
            )
        limits = self._limits()
        if problem := limits.why_unknown(settings.sampling.stop_token_ids):
            raise PoolError(f"sampling.stop_token_ids {problem}")
        return PoolSession(self.dispatcher, settings, accepted_at, version, limits)

    async def join(self, settings: BatchSettings, accepted_at: float) -> PoolSession:
        """For a batch that its owner has opened, on this replica or another."""
        await self.view.until(lambda: self.view.state.serving())
        return PoolSession(self.dispatcher, settings, accepted_at, None, self._limits())

    async def tokenize(self, text: str) -> list[int]:
        """Waits for an engine. Raises `PromptError`."""
        return await RemoteTokenizer(self.dispatcher, ()).encode_plain(text)

    async def unpin(self, batch_id: str) -> None:
        # A pin that stays is swept by the next update.
        with contextlib.suppress(StoreUnavailable):
            await self.view.update(lambda state: requests.unpin(state, batch_id))

    def _limits(self) -> ModelLimits:
        state = self.view.state
        limits = ModelLimits.of(
            state.serving(), self._settings.vocab_size or state.policy.vocab_size
        )
        if limits.vocab_size is None and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "the vocabulary size is unknown, so token ids go unchecked, and one that is too "
                "large kills an SGLang server; pass --vocab-size"
            )
        return limits
