"""What a rollout of 256 tokens costs the allocator with Redis on, at 640 and at 6,400 prompts.

The cost is the whole process's: parsing the batch, generating, verifying, journalling, look-ahead
and streaming the groups. It is shared among the rollouts in the groups, so discarded work counts.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import math
import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import psutil
import uvloop

from tests.support.allocators import Caller
from tests.support.processes import Server, redis_server, vigor_server
from tests.support.simulated_engine import REAL_TIMING, SimulatedEngine
from tests.support.timed_stack import timed_stack

TOKENS, ENGINES = 256, 8
MEDIAN_TOKENS = TOKENS / math.exp(REAL_TIMING["sigma"] ** 2 / 2)
HEALTH_EVERY_S = 0.25


async def engine_reply() -> bytes:
    request = {"prompt": [*range(1000, 1064)], "max_tokens": TOKENS, "seed": 0}
    async with SimulatedEngine(median_tokens=TOKENS, sigma=0) as engine, Caller(engine.url) as api:
        return bytes((await api.post("/v1/completions", json=request)).content)


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


class Watch:
    """Samples the allocator while it works, and the baseline under the same conditions."""

    def __init__(self, port: int, process: psutil.Process, reply: bytes) -> None:
        self.health_s: list[float] = []
        self.health_cpu_s: list[float] = []
        """What the allocator did while a check waited: its delay, had the machine been idle."""
        self.loads_s: list[float] = []
        self.rss = [process.memory_info().rss]
        self.done = threading.Event()
        # In a thread, since this process's event loop is busy playing the engines.
        self.task = asyncio.create_task(asyncio.to_thread(self._sample, port, process, reply))

    def _sample(self, port: int, process: psutil.Process, reply: bytes) -> None:
        loads = timeit.Timer(lambda: json.loads(reply), timer=time.thread_time)
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        while not self.done.wait(HEALTH_EVERY_S):
            began, spent = time.monotonic(), cpu_s(process)
            connection.request("GET", "/healthz")
            connection.getresponse().read()
            self.health_s.append(time.monotonic() - began)
            self.health_cpu_s.append(cpu_s(process) - spent)
            self.loads_s.append(loads.timeit(10) / 10)
            self.rss.append(process.memory_info().rss)


@contextlib.asynccontextmanager
async def own_process(started: list[Server], **settings: Any) -> AsyncIterator[Caller]:
    env = {
        f"VIGOR_{name.upper()}": " ".join(value) if isinstance(value, list) else str(value)
        for name, value in settings.items()
    }
    with contextlib.ExitStack() as running:
        server = await asyncio.to_thread(running.enter_context, vigor_server("allocator", env=env))
        started.append(server)
        async with Caller(server.url) as api:
            yield api


async def measure(redis: Server, prompts: int, reply: bytes) -> str:
    servers, flags = [redis], {"redis": redis.url, "namespace": f"n{prompts}"}
    async with timed_stack(ENGINES, MEDIAN_TOKENS, partial(own_process, servers), **flags) as stack:
        await stack.run(8, 0, sampling={"max_tokens": 16})
        processes = [psutil.Process(server.process.pid) for server in reversed(servers)]
        before = [cpu_s(process) for process in processes]
        watch = Watch(servers[1].port, processes[0], reply)
        _, summary = await stack.run(prompts, 1, sampling={"max_tokens": 8 * TOKENS})
        watch.done.set()
        await watch.task
        rollouts = summary["rollouts"]
        own, store = ((cpu_s(p) - b) / rollouts for p, b in zip(processes, before, strict=True))
        await asyncio.sleep(3)  # For the next heartbeat, which updates the gauge.
        stored = await stack.api.metric("journal_bytes") / rollouts
    loads = statistics.fmean(watch.loads_s)
    return (
        f"{prompts:7}  {own * 1e6:6.0f}  {loads * 1e6:13.0f}  {own / loads:4.1f}x"
        f"  {store * 1e6:8.0f}  {(max(watch.rss) - watch.rss[0]) / rollouts / 1e3:9.1f}"
        f"  {stored / 1e3:10.1f}  {statistics.median(watch.health_s) * 1e3:10.0f}"
        f" / {max(watch.health_s) * 1e3:.0f} / {max(watch.health_cpu_s) * 1e3:.0f}"
    )


async def main(sizes: list[int]) -> None:
    reply = await engine_reply()
    print("For each rollout:")
    print(
        "prompts  CPU us  json.loads us  ratio  Redis us  memory KB  journal KB"
        "  /healthz ms, median / worst / worst in CPU time"
    )
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as redis:
        for prompts in sizes:
            print(await measure(redis, prompts, reply), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=int, nargs="*", default=[640, 6400])
    uvloop.run(main(parser.parse_args().prompts))
