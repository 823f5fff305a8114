"""Small tools for running tasks together, and for keeping the event loop prompt."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_CHUNK = 512
_CANCELLED_AT_ONCE = 4096
_TIMEOUT_TICKS = 32


async def race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs them until one returns or raises, which this then does too. None outlives it."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(tasks)
    for task in tasks:
        if task in done:
            task.result()


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A `TaskGroup` that raises its first error as it is, and not in an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


@contextlib.asynccontextmanager
async def in_background(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs the loops for the length of a block. An error in one ends the block, which raises it."""
    async with task_group() as group:
        tasks = [group.create_task(loop) for loop in loops]
        try:
            yield
        finally:
            await stop(tasks)


async def stop(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancels the tasks, and returns once all have ended, even if the caller is cancelled too."""
    remaining, interruption = list(tasks), None
    while remaining:
        # In chunks, so that a large batch does not hold up the loop. The newest go first, or they
        # would be handed the engines that the oldest free.
        chunk, remaining[-_CANCELLED_AT_ONCE:] = remaining[-_CANCELLED_AT_ONCE:], []
        while unfinished := [task for task in chunk if not task.done()]:
            # Repeated, since a library's own timeout can swallow a cancellation.
            for task in unfinished:
                task.cancel()
            try:
                await asyncio.wait(unfinished, timeout=0.5)
            except asyncio.CancelledError as error:
                interruption = error
        for task in chunk:
            if not task.cancelled():
                task.exception()  # Or asyncio would log it as never retrieved.
    if interruption:
        raise interruption


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


@contextlib.asynccontextmanager
async def peer_timeout(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """`asyncio.timeout` for an answer from another process. This one's own lag does not count.

    The time is counted in ticks, and a tick that comes late is still only one. So however busy or
    frozen the event loop is, it gets that many turns in which to read an answer that has arrived.
    """
    loop, tick_s = asyncio.get_running_loop(), seconds / _TIMEOUT_TICKS
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(tick_s, tick, left - 1)
        elif not deadline.expired():
            deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(tick_s, tick, _TIMEOUT_TICKS - 1)
        try:
            yield deadline
        finally:
            timer.cancel()


async def in_chunks(items: Sequence[T], size: int = _CHUNK) -> AsyncIterator[Sequence[T]]:
    """Lets other tasks run between the chunks."""
    for start in range(0, len(items), size):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + size]


async def by_weight(items: Iterable[T], weigh: Callable[[T], int], most: int) -> AsyncIterator[T]:
    """Lets other tasks run each time that the items given so far weigh `most`."""
    weight = 0
    for item in items:
        if weight >= most:
            await asyncio.sleep(0)
            weight = 0
        weight += weigh(item)
        yield item
