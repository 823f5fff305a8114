"""A real allocator on a socket, inside the test's own event loop, and a plain HTTP caller."""

import asyncio
import contextlib
import inspect
import json
import socket
import ssl

import httpx
import uvicorn

from tests.support.simulated_engine import TASK
from vigor_allocator.app import build_app
from vigor_allocator.settings import Settings

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def batch_of(prompts, name="batch", task=TASK, **settings):
    listed = [{"id": f"p{n}", "token_ids": [1, n + 2], "task": task} for n in range(prompts)]
    return {"id": name, "prompts": listed, **settings}


def uniform(rollouts):
    return {"name": "uniform", "rollouts": rollouts}


async def eventually(condition):
    async with asyncio.timeout(90):
        while True:
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.02)


class Caller(httpx.AsyncClient):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=120, trust_env=False, verify=_NO_TLS)

    async def submit(self, batch):
        reply = await self.post("/v1/batches", json=batch)
        assert reply.is_success, reply.text
        return reply.json()

    async def progress(self, name="batch"):
        return (await self.get(f"/v1/batches/{name}")).raise_for_status().json()

    async def until(self, condition, name="batch"):
        async def check():
            progress = await self.progress(name)
            return progress if condition(progress) else None

        return await eventually(check)

    async def lines(self, name="batch", **query):
        async with self.stream("GET", f"/v1/batches/{name}/groups", params=query) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                if (record := json.loads(line))["type"] != "ping":
                    yield record

    async def read(self, name="batch", **query):
        """The groups, and the summary."""
        async with asyncio.timeout(120):
            *groups, summary = [line async for line in self.lines(name, **query)]
        return groups, summary

    async def run(self, batch):
        return await self.read((await self.submit(batch))["id"])

    async def metric(self, name):
        """The sum over the samples that start with `name`."""
        lines = (await self.get("/metrics")).text.splitlines()
        wanted = [line for line in lines if line.startswith(f"vigor_allocator_{name}")]
        return sum(float(line.rpartition(" ")[2]) for line in wanted)


class _Server(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


@contextlib.asynccontextmanager
async def allocator(**flags):
    """Leaving it is a clean shutdown, which hands batches over."""
    app = build_app(Settings(**flags))
    config = uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1)
    server = _Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with app.router.lifespan_context(app):
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with Caller(f"http://127.0.0.1:{listener.getsockname()[1]}") as caller:
                    yield caller
            finally:
                server.should_exit = True
                await serving


def by_prompt(groups):
    """Groups without `seq`, which depends on timing."""
    found = {group["prompt_id"]: {**group, "seq": None} for group in groups}
    assert len(found) == len(groups)
    return found
