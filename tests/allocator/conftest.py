import contextlib
import uuid

import pytest

from tests.support.allocators import allocator
from tests.support.fake_verifier import FakeVerifier
from tests.support.simulated_engine import SimulatedEngine


@pytest.fixture
async def engine():
    async with SimulatedEngine() as engine:
        yield engine


@pytest.fixture
async def verifier():
    async with FakeVerifier() as verifier:
        yield verifier


@pytest.fixture
def flags(engine, verifier):
    return {"engine": [engine.url], "verifier": [verifier.url], "vocab_size": 50_000}


@pytest.fixture
def shared(redis_url):
    """The flags that make allocators replicas of each other."""
    return {"redis": redis_url, "namespace": uuid.uuid4().hex}


@pytest.fixture
async def start(flags):
    async with contextlib.AsyncExitStack() as running:
        yield lambda **changes: running.enter_async_context(allocator(**flags | changes))


@pytest.fixture
async def api(start):
    return await start()


@pytest.fixture(params=["memory", "redis"])
async def either(request, start, shared):
    """An allocator on each kind of journal."""
    return await start(**shared if request.param == "redis" else {})
