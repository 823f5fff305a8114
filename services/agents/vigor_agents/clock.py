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
        self._timer: asyncio.Handle | None = None
        self._resumed_at = 0.0
        """Kept here, since under uvloop a timer that is already due has no `when`."""

    def start(self) -> None:
        self._resume()

    def refill(self) -> None:
        """While it is paused: forgets the time used so far."""
        self._left_s = self._limit_s

    def spend(self, seconds: float) -> None:
        """While it is paused: counts time that the agent used elsewhere."""
        self._left_s -= seconds

    def stop(self) -> None:
        self._pauses += 1
        if self._timer:
            self._left_s -= self._loop.time() - self._resumed_at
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
            self._resumed_at = self._loop.time()
            self._timer = self._loop.call_later(max(self._left_s, 0), self._on_expiry)
