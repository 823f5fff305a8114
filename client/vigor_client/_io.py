"""The only code that differs between the two clients.

The SDK's logic is written once, as coroutines over `Io`. With `BlockingIo` they never suspend, so
`finish` runs them on the caller's own thread, with no event loop. That matters to reward functions:
some use signals, which work on the main thread alone.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from typing import Any, Protocol, TypeVar, cast

import httpx

T = TypeVar("T")


class Io(Protocol):
    async def open(self, request: httpx.Request) -> httpx.Response: ...
    def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]: ...
    async def release(self, response: httpx.Response) -> None: ...
    async def sleep(self, seconds: float) -> None: ...
    async def close(self) -> None: ...


class AsyncIo:
    def __init__(self, **options: Any) -> None:
        self._http = httpx.AsyncClient(**options)

    async def open(self, request: httpx.Request) -> httpx.Response:
        return await self._http.send(request, stream=True)

    def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._http.aclose()


class BlockingIo:
    def __init__(self, **options: Any) -> None:
        self._http = httpx.Client(**options)

    async def open(self, request: httpx.Request) -> httpx.Response:
        return self._http.send(request, stream=True)

    async def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._http.close()


def finish(work: Awaitable[T]) -> T:
    try:
        next(work.__await__())
    except StopIteration as done:
        return cast(T, done.value)
    raise TypeError("`Client` cannot await; use `AsyncClient` with an async reward function")
