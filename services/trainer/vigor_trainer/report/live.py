"""Keeps a run's `report.html` current, from a thread, so that no step waits for it.

Between rewrites the thread renews a heartbeat in the file. A page whose heartbeat has gone stale
says that the run has stopped, which is how a `kill -9` is told from a step that takes an hour.
"""

import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from vigor_proto import VigorError
from vigor_trainer.report.page import renew_heartbeat
from vigor_trainer.report.runs import RunReader, write_runs
from vigor_trainer.store.credentials import text_without_credentials
from vigor_trainer.store.folder import RunFolder

HEARTBEAT_S = 5.0
_SHARE_OF_TIME = 0.01
"""Rewrites are spaced so that they take at most this share of the run's time."""
_LONGEST_PAUSE_S = 120.0
"""After a slow rewrite, such as the first of a resumed run, which reads the logs from the start."""
_LAST_WRITE_S = 300.0
_LONGEST_ERROR = 2000


class LiveReport:
    """A context manager. At its end the page says that the run is done, or why it stopped."""

    def __init__(
        self, folder: RunFolder, step: int, planned_steps: int | None, warn: Callable[[str], None]
    ) -> None:
        """`step` is the one at which this launch begins, whose line may yet gain scores."""
        self._path, self._planned_steps, self._warn = folder.report, planned_steps, warn
        self._reader = RunReader(folder.path, folder.path.resolve().name)
        self._unsettled_from = step
        self._is_stale, self._has_ended = True, False
        self._error: str | None = None
        self._inode = 0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_current, name="report", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, VigorError):
            self._error = text_without_credentials(str(error))[:_LONGEST_ERROR]
        self._has_ended = True
        self._wake.set()
        self._thread.join(_LAST_WRITE_S)

    def settle(self, step: int) -> None:
        """Says that the lines of metrics up to that step will not change again."""
        self._unsettled_from = step + 1

    def update(self) -> None:
        """Says that the logs have changed."""
        self._is_stale = True
        self._wake.set()

    def _keep_current(self) -> None:
        due = 0.0
        while not self._has_ended:
            started = time.monotonic()
            if self._is_stale and started >= due:
                self._is_stale = False
                self._attempt(self._rewrite)
                pause = (time.monotonic() - started) / _SHARE_OF_TIME
                due = started + min(pause, _LONGEST_PAUSE_S)
            else:
                self._attempt(self._beat)
            until_due = due - time.monotonic() if self._is_stale else HEARTBEAT_S
            self._wake.wait(min(until_due, HEARTBEAT_S))
            self._wake.clear()
        self._attempt(self._rewrite)

    def _rewrite(self) -> None:
        run = self._reader.for_page(not self._has_ended, self._unsettled_from)
        run |= {"error": self._error, "planned_steps": self._planned_steps}
        write_runs([run], self._path, by_trainer=True)
        self._inode = self._path.stat().st_ino

    def _beat(self) -> None:
        if self._path.exists() and self._path.stat().st_ino == self._inode:
            renew_heartbeat(self._path)
        else:  # Somebody has deleted or replaced it.
            self._is_stale = True

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # A failure to write the report must not end the run.
            self._is_stale = True
            self._warn(f"the report is not up to date: {error}")
