"""How long 256 calls of one second take, through a real verifier and allocator.

The judge is a mock that waits for a second, and the engine is simulated and instant.
"""

import asyncio
import random
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from tests.support.mock_judge import MockJudge, mock_judge, opinion
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine
from vigor_client import AsyncClient

CALLS, DELAY_S, REPEATS = 256, 1.0, 3


async def asks_the_mock(prompt: Any, completions: list[str], data: str) -> list[float]:
    """An async reward function, as a user would write one around a paid API."""
    body = {"messages": [{"content": ""}]}
    async with aiohttp.ClientSession() as http:
        await asyncio.gather(*(post(http, f"{data}/chat/completions", body) for _ in completions))
    return [1.0] * len(completions)


async def post(http: aiohttp.ClientSession, url: str, body: Any) -> Any:
    async with http.post(url, json=body, raise_for_status=True) as reply:
        return await reply.json()


def judged() -> dict[str, str]:
    """With a new rubric each time, so that nothing comes from the cache."""
    return {"type": "judge", "rubric": f"Is it polite? {uuid.uuid4()}"}


async def measure(judge: MockJudge, verifier: str, allocator: str) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as http, AsyncClient(allocator) as client:

        async def direct() -> None:
            url, body = f"{judge.url}/chat/completions", {"messages": [{"content": ""}]}
            await asyncio.gather(*(post(http, url, body) for _ in range(CALLS)))

        async def verify(requests: int, task: Callable[[], Any]) -> None:
            async def one_request() -> None:
                items = [{"task": task(), "completions": ["Hi"]} for _ in range(CALLS // requests)]
                reply = await post(http, f"{verifier}/v1/verify", {"items": items})
                assert all(verdict["status"] == "ok" for [verdict] in reply["results"])

            await asyncio.gather(*(one_request() for _ in range(requests)))

        async def batch(prompts: int, **strategy: Any) -> None:
            listed = [
                {"id": str(n), "token_ids": [1, n + 2], "task": judged()} for n in range(prompts)
            ]
            result = await client.run({"prompts": listed, "strategy": strategy})
            assert {group.outcome for group in result.groups} == {"kept"}

        function = {"type": "custom", "name": "asks_the_mock", "data": judge.url}
        cases: dict[str, Callable[[], Awaitable[None]]] = {
            "straight to the judge, as a floor": direct,
            "/v1/verify, one request": lambda: verify(1, judged),
            "/v1/verify, 256 requests": lambda: verify(CALLS, judged),
            "/v1/verify, an async function": lambda: verify(1, lambda: function),
            "a batch, uniform, 32 prompts x 8": lambda: batch(32, name="uniform", rollouts=8),
            "a batch, vigor's first round, 128 x 2": lambda: batch(128, name="vigor", rounds=1),
            "a batch, vigor's 4 rounds, 32 prompts": lambda: batch(32, name="vigor"),
        }
        print(f"{'':40}seconds  (range)       calls  most at once")
        for name, run in cases.items():
            seconds = []
            for _ in range(REPEATS):
                judge.reset()
                judge.answer = lambda _: opinion(random.getrandbits(1))
                began = time.monotonic()
                await run()
                seconds.append(time.monotonic() - began)
            print(
                f"{name:40}{statistics.median(seconds):7.2f}  {min(seconds):.2f} to "
                f"{max(seconds):.2f}  {len(judge.requests):5}  {judge.most_running:12}",
                flush=True,
            )


def main() -> None:
    with mock_judge(DELAY_S) as judge, SimulatedEngine().in_thread() as engine:
        flags = [*judge.flags, "--workers", 2, "--plugin", "benchmarks.judge:asks_the_mock"]
        with (
            vigor_server("verifier", *flags) as verifier,
            vigor_server("allocator", "--engine", engine.url, "--verifier", verifier.url) as server,
        ):
            asyncio.run(measure(judge, verifier.url, server.url))


if __name__ == "__main__":
    main()
