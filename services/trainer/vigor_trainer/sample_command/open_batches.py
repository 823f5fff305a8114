"""Several batches at once, so that the engines never wait for the last rollouts of one."""

import contextlib
import math
import queue
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from vigor_client import BatchFailed, BatchRestarted, Client
from vigor_proto import Batch, Group, Summary
from vigor_trainer.data.loading import LoadedRow


@dataclass
class OpenBatch:
    batch: Batch
    rows: dict[str, LoadedRow]
    """Those whose groups have not come yet, by prompt id, in the order of the data."""
    failures: list[str] = field(default_factory=list)
    started_at: float = field(default_factory=time.monotonic)


class BatchEvent(NamedTuple):
    of: OpenBatch
    what: Group | Summary | Exception
    """A batch's last event is its summary, or else what ended it."""


class OpenBatches(dict[str, OpenBatch]):
    """By id, the oldest first. A thread reads each one."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        # The caller bounds the open rows, and with them this queue.
        self._events: queue.SimpleQueue[BatchEvent] = queue.SimpleQueue()
        self._last_group_at = -math.inf

    @property
    def rows(self) -> int:
        return sum(len(batch.rows) for batch in self.values())

    def first_position(self, default: int) -> int:
        firsts = (next(iter(batch.rows.values())) for batch in self.values() if batch.rows)
        return min((row.position for row in firsts), default=default)

    def start(self, batch: OpenBatch) -> None:
        self[str(batch.batch.id)] = batch
        threading.Thread(target=self._read, args=(batch,), daemon=True).start()

    def take(self, wait_s: float) -> list[BatchEvent]:
        """All that has come, or else nothing after `wait_s`."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=wait_s))
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        return events

    def may_be_sent_again(self, batch: OpenBatch, error: Exception) -> bool:
        """If the allocator lost it, or if it ran out of time while rows were still finishing."""
        now, deadline_s = time.monotonic(), batch.batch.deadline_s
        was_only_slow = now - self._last_group_at < deadline_s <= now - batch.started_at
        return isinstance(error, BatchRestarted) or (
            isinstance(error, BatchFailed) and was_only_slow
        )

    def _read(self, batch: OpenBatch) -> None:
        try:
            with self._client.stream(batch.batch) as groups:
                for group in groups:
                    self._last_group_at = time.monotonic()
                    self._events.put(BatchEvent(batch, group))
            assert groups.summary
            self._events.put(BatchEvent(batch, groups.summary))
        except Exception as error:  # The thread that takes the events raises it.
            self._events.put(BatchEvent(batch, error))
