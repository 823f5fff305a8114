"""How long one call goes on trying, and when it tells the user what it waits for."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from vigor_client._io import Io
from vigor_client.errors import AllocatorError

_LONGEST_PAUSE_S = 5.0
_LONGEST_BETWEEN_REPORTS_S = 600.0
# An update that is under way is normal, so it is reported later than a failure.
_SILENCES_BEFORE_REPORTING_AN_UPDATE = 4

log_wait = logging.getLogger("vigor_client").warning


@dataclass(frozen=True)
class RetrySettings:
    """The `Client`'s arguments of the same names."""

    patience_s: float
    silence_s: float
    on_wait: Callable[[str], None]


class RetryBudget:
    """Paces the retries of one call, and gives up a fixed time after its first failure."""

    timeouts: int
    """Of its failures so far, those in which a replica was silent."""
    _first_failure: float | None
    _pause: float

    def __init__(self, io: Io, settings: RetrySettings, subject: str) -> None:
        self._io = io
        self.settings = settings
        self._subject = subject
        self.restart()

    def restart(self) -> None:
        """The call has made progress."""
        self._began = time.monotonic()
        self._next_report_s = self.settings.silence_s
        self._forget_failures()

    def note_pending(self, cause: str) -> None:
        """The allocator has answered that it is still at work."""
        self._forget_failures()
        if self.waited_s >= _SILENCES_BEFORE_REPORTING_AN_UPDATE * self.settings.silence_s:
            self._report_if_due(cause)

    async def wait_or_raise(self, error: AllocatorError, asked_s: float = 0) -> None:
        now, patience_s = time.monotonic(), self.settings.patience_s
        if self._first_failure is None:
            self._first_failure = now
        left = self._first_failure + patience_s - now
        if left <= 0:
            raise AllocatorError(f"{error} (tried for {patience_s:g} s)", error.problem)
        self._report_if_due(f"{error}; trying again")
        # The system's generator, so that a seeded program draws the same numbers after a retry.
        jitter = random.SystemRandom().uniform(1, 1.25)
        await self._io.sleep(min(max(self._pause, asked_s) * jitter, left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_S, self.settings.silence_s / 3)

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._began

    def _forget_failures(self) -> None:
        self._first_failure = None
        self._pause = 0.05
        self.timeouts = 0

    def _report_if_due(self, cause: str) -> None:
        if (waited_s := self.waited_s) >= self._next_report_s:
            self._next_report_s = waited_s + min(waited_s, _LONGEST_BETWEEN_REPORTS_S)
            self.settings.on_wait(f"waited {waited_s:.0f} s for {self._subject}: {cause}")
