import contextlib
import secrets

import pytest

from tests.support.pools import Replica
from tests.support.simulated_engine import SimulatedEngine


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture(params=["vllm", "sglang"])
def dialect(request):
    return request.param


@pytest.fixture
def engine(stack):
    return lambda *args, **options: stack.enter_async_context(SimulatedEngine(*args, **options))


@pytest.fixture
def replica(stack):
    async def start(*engines, ready=True, **settings):
        replica = await stack.enter_async_context(Replica(*engines, **settings))
        if ready:
            await replica.sees("ready", *engines)
        return replica

    return start


@pytest.fixture
def shared(redis_url):
    """Settings for the replicas of one namespace."""
    return {"redis_url": redis_url, "namespace": secrets.token_hex(4)}
