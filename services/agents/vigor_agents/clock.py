"""The time that an agent has used itself. Load on the engines must not change a reward."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator


class AgentClock:
    def __init__(self, limit_s: float, on_expiry: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit_s = self._left_s = limit_s
        self._on_expiry = on_expiry
        self._pauses = 1
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._resume()

    def refill(self) -> None:
        """While it is paused: forgets the time used so far."""
        self._left_s = self._limit_s

    def stop(self) -> None:
        self._pauses += 1
        if self._timer:
            self._left_s = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self._resume()

    def _resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._timer = self._loop.call_later(max(self._left_s, 0), self._on_expiry)
