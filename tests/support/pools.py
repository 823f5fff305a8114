"""The engine pool by itself: its routes and its sessions, with no scheduler."""

import asyncio
import contextlib
import secrets
import time

import httpx
from prometheus_client import CollectorRegistry

from tests.support.simulated_engine import prompt_logprobs
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.pool import EnginePool
from vigor_allocator.pool.routes import pool_router
from vigor_allocator.pool.settings import PoolSettings
from vigor_allocator.pool.types import Priority
from vigor_allocator.redis_client import connect
from vigor_proto.batches import BatchSettings
from vigor_service.app import create_app


async def eventually(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


async def stays_pending(*futures):
    done, _ = await asyncio.wait(futures, timeout=0.3)
    return not done


def prompt(*token_ids, text=None, messages=None, temperature=None):
    source = messages if text is None else text
    encoded = EncodedTokens.of(list(token_ids)) or None
    return {"source": source, "token_ids": encoded, "temperature": temperature}


class SessionTasks:
    """A session whose generations are tasks, as they are in a batch's slots."""

    def __init__(self, session):
        self._session, self._tasks = session, []

    async def prepare(self, prompt):
        return await self._session.prepare(**prompt)

    def start(self, prepared, seed, priority=None):
        generating = self._session.generate(prepared, seed, priority or Priority(needed=True))
        self._tasks.append(asyncio.create_task(generating))
        return self._tasks[-1]

    def close(self):
        for task in self._tasks:
            task.cancel()


def canary_for(weights):
    token_ids = [5, 6, 7, 8]
    return {"token_ids": token_ids, "logprobs": prompt_logprobs(weights, token_ids)}


class Batches:
    def __init__(self):
        self.ended = set()
        self.cancellations = []

    async def is_open(self, batch_id):
        return batch_id not in self.ended

    async def cancel_all(self, reason):
        self.cancellations.append(reason)


class Replica:
    def __init__(self, *engines, redis_url=None, namespace="test", **settings):
        settings = PoolSettings(engine=[engine.url for engine in engines], **settings)
        self.batches, self.registry = Batches(), CollectorRegistry()
        self._redis = connect(redis_url) if redis_url else None
        self.pool = EnginePool(
            settings,
            batches=self.batches,
            registry=self.registry,
            redis=self._redis,
            namespace=namespace,
            replica=secrets.token_hex(4),
        )
        app = create_app("pool", settings, registry=CollectorRegistry(), why_unready=None)
        app.include_router(pool_router(self.pool))
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://pool")

    async def __aenter__(self):
        self._task = asyncio.create_task(self._run())
        await eventually(lambda: self.pool.view.fault is None or self._task.done())
        return self

    async def _run(self):
        async with self.pool.running():
            await asyncio.Future()

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        if self._redis:
            await self._redis.aclose()

    async def open(self, batch_id="batch", version=None, **settings):
        session = await self.pool.open(batch_id, BatchSettings(**settings), time.time(), version)
        return SessionTasks(session)

    async def generate(self, count=1, **settings):
        """A whole batch: one rollout for each of `count` prompts."""
        batch_id = secrets.token_hex(4)
        async with asyncio.timeout(60):
            session = await self.open(batch_id, **settings)
            prompts = [await session.prepare(prompt(1, 2, index)) for index in range(count)]
            samples = await asyncio.gather(*(session.start(each, seed=0) for each in prompts))
        await self.pool.unpin(batch_id)
        return samples

    async def put(self, version, path=None, **fields):
        async with asyncio.timeout(60):
            return await self.http.put(
                "/v1/policy", json={"version": version, "path": path, **fields}
            )

    def member(self, engine):
        members = self.pool.view.state.engines.values()
        return next((member for member in members if member.url == engine.url), None)

    async def sees(self, state, *engines):
        await eventually(lambda: all((m := self.member(e)) and m.state == state for e in engines))

    def metric(self, name, **labels):
        return self.registry.get_sample_value(f"vigor_allocator_{name}", labels)
