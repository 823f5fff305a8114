"""Puts the allocator together."""

import contextlib
import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from vigor_allocator.api import bodies, errors
from vigor_allocator.api.batches import BatchRoutes
from vigor_allocator.api.extras import TestSet, extra_router
from vigor_allocator.episodes.routes import EpisodeRoutes
from vigor_allocator.grading.verifiers import Verifiers
from vigor_allocator.journal.memory import MemoryJournal
from vigor_allocator.journal.redis import RedisJournal
from vigor_allocator.journal.store import Capacity, Journal
from vigor_allocator.lease_thread import LeaseThread
from vigor_allocator.metrics import BatchMetrics
from vigor_allocator.pool.pool import EnginePool
from vigor_allocator.pool.routes import pool_router
from vigor_allocator.redis_checks import checked
from vigor_allocator.redis_client import connect
from vigor_allocator.run.owner import Services
from vigor_allocator.scheduler import BatchScheduler
from vigor_allocator.settings import Settings
from vigor_proto import Batch, Group, PlanRequest, RewardRequest, Summary
from vigor_service.app import create_app
from vigor_service.garbage import rare_collections


def build_app(settings: Settings) -> FastAPI:
    registry, replica = CollectorRegistry(), uuid.uuid4().hex
    url = settings.redis.get_secret_value() if settings.redis else None
    redis = connect(url) if url else None
    capacity = Capacity(
        max_bytes=settings.max_journal_mb * 2**20,
        max_open=settings.max_open_batches,
        retention_s=settings.retention_s,
        lease_s=settings.lease_s,
    )
    journal: Journal = (
        RedisJournal(capacity, redis, settings.namespace, replica)
        if redis
        else MemoryJournal(capacity)
    )
    metrics = BatchMetrics(registry)
    pool = EnginePool(
        settings,
        batches=journal,
        registry=registry,
        redis=redis,
        namespace=settings.namespace,
        replica=replica,
    )
    verifiers = Verifiers(settings, journal, metrics)
    services = Services(journal, pool, verifiers, metrics, settings.lookahead)
    scheduler = BatchScheduler(services)

    def parts() -> list[AbstractAsyncContextManager[object]]:
        """In the order in which they start."""
        own = [pool.running(), verifiers.connected(), scheduler.running()]
        if not (url and redis and isinstance(journal, RedisJournal)):
            return [*own]
        namespace = settings.namespace
        thread = LeaseThread(url, namespace, replica, capacity, pool.view, scheduler.leases)
        return [redis, checked(redis, namespace, journal.limit_to), *own, thread.running()]

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for part in parts():
                await stack.enter_async_context(part)
            with rare_collections():
                yield

    async def why_unready() -> str | None:
        return scheduler.journal_failure or pool.why_unready()

    app = create_app(
        "allocator", settings, registry=registry, why_unready=why_unready, lifespan=lifespan
    )
    app.include_router(BatchRoutes(settings, services, scheduler).router())
    app.include_router(EpisodeRoutes(journal, pool, settings.episode_lease_s).router())
    app.include_router(extra_router(journal))
    app.include_router(pool_router(pool))
    errors.install_handlers(app)
    bodies.document(
        app, read=[Batch, PlanRequest, TestSet], written=[Group, Summary, RewardRequest]
    )
    return app
