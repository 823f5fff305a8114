"""Renews this replica's leases from a thread, so that a busy event loop does not lose them.

Otherwise another replica would take over the very batch that made this one busy, throw away its
running rollouts, and become as busy itself. A process that dies or freezes takes the thread with
it, and the thread gives up on an event loop that has stopped for good.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from vigor_allocator.concurrency import in_background
from vigor_allocator.journal.redis import RedisJournal
from vigor_allocator.journal.store import Capacity, JournalUnavailable, Lease
from vigor_allocator.pool.shared.store import RedisStore, StoreUnavailable
from vigor_allocator.pool.shared.view import PoolView
from vigor_allocator.redis_client import connect

_log = logging.getLogger(__name__)
_RENEWALS_PER_LEASE = 5
_LONGEST_LAG_IN_LEASES = 12
_LOG_EVERY_S = 60


@dataclass(frozen=True)
class LeaseThread:
    redis_url: str
    namespace: str
    replica: str
    capacity: Capacity
    view: PoolView
    batch_leases: Callable[[], Sequence[Lease]]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stopped = Future[None]()

        async def renew_until_stopped() -> None:
            async with in_background(self._renew()):
                await asyncio.wrap_future(stopped)

        thread = threading.Thread(target=asyncio.run, args=[renew_until_stopped()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            if not stopped.done():
                stopped.set_result(None)
            await asyncio.to_thread(thread.join)

    async def _renew(self) -> None:
        lease_s, log_after = self.capacity.lease_s, 0.0
        async with connect(self.redis_url) as redis:
            store = RedisStore(redis, self.namespace, self.replica, lease_s)
            journal = RedisJournal(self.capacity, redis, self.namespace, self.replica)
            while True:
                await asyncio.sleep(lease_s / _RENEWALS_PER_LEASE)
                if (lag_s := self._lag_s) > _LONGEST_LAG_IN_LEASES * lease_s:
                    continue
                with contextlib.suppress(StoreUnavailable, JournalUnavailable):
                    await journal.renew_leases(self.batch_leases())
                    now = time.monotonic()
                    if not await store.extend_lease():
                        continue
                    self.view.extend_freshness(sent_at=now)
                    # Before the calls and after, or a pause of Redis would pass for lag.
                    if min(lag_s, self._lag_s) > lease_s and now > log_after:
                        log_after = now + _LOG_EVERY_S
                        _log.warning("this replica is %.0f s behind, and needs more CPU", lag_s)

    @property
    def _lag_s(self) -> float:
        return time.monotonic() - self.view.last_beat_at
