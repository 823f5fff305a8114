"""Decides which batches this replica runs: takes leases, keeps them, and hands them over."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from vigor_allocator.concurrency import race, stop
from vigor_allocator.journal.store import BatchGone, JournalUnavailable, Lease, LeaseLost
from vigor_allocator.run.owner import Owner, Services
from vigor_proto import VigorError

_log = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 5
_HAND_OVER_S = 10.0
_RESTART_S = 1.0


class _HandOver(Exception):
    pass


@dataclass
class _OwnedBatch:
    lease: Lease
    interruption: asyncio.Future[Exception]

    def interrupt(self, cause: Exception) -> None:
        if not self.interruption.done():
            self.interruption.set_result(cause)

    async def raise_when_interrupted(self, owner: Owner) -> None:
        if isinstance(cause := await self.interruption, _HandOver):
            await owner.suspend()
        raise cause


class BatchScheduler:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._journal = services.journal
        self._owned: dict[asyncio.Task[None], _OwnedBatch] = {}
        self.journal_failure: str | None = None
        services.metrics.owned_batches.set_function(lambda: len(self._owned))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._renew_leases()
        journal, verifiers = self._journal, self._services.verifiers
        duties = (self._keep_leases, journal.relay_notifications, verifiers.watch)
        tasks = [asyncio.create_task(self._supervise(duty)) for duty in duties]
        try:
            yield
        finally:
            await stop(tasks)
            self._interrupt_all(_HandOver())
            if self._owned:
                await asyncio.wait(self._owned, timeout=_HAND_OVER_S)
            await stop(self._owned)

    def leases(self) -> list[Lease]:
        """Those that it means to keep. Any thread may ask."""
        return [
            owned.lease for owned in list(self._owned.values()) if not owned.interruption.done()
        ]

    async def adopt(self, batch_id: str) -> None:
        """Starts running an open batch, unless a replica does already."""
        if (lease := await self._journal.claim(batch_id)) is None:
            return
        for earlier in self._owned.values():
            if earlier.lease.id == batch_id:
                earlier.interrupt(LeaseLost())
        if lease.fence > 1:
            self._services.metrics.takeovers.inc()
            _log.info("took over", extra={"batch": batch_id, "fence": lease.fence})
        owned = _OwnedBatch(lease, asyncio.get_running_loop().create_future())
        task = asyncio.create_task(self._hold(owned))
        self._owned[task] = owned
        task.add_done_callback(self._owned.pop)

    async def _hold(self, owned: _OwnedBatch) -> None:
        lease = owned.lease
        try:
            if status := await self._run(owned):
                self._services.metrics.batches.labels(status).inc()
            if status or not await self._journal.is_open(lease.id):
                await self._services.pool.unpin(lease.id)
        except Exception as error:
            # The lease will lapse, and the next owner tries again.
            _log.warning("gave up ownership", extra={"batch": lease.id, "cause": repr(error)})

    async def _run(self, owned: _OwnedBatch) -> str | None:
        """Returns the batch's final status, or None if it is still open or was ended elsewhere."""
        lease, owner = owned.lease, None
        try:
            if (state := await self._journal.state(lease.id)) is None:
                raise BatchGone(lease.id)
            owner = Owner(lease, state, self._services)
            await race(owner.run(), owned.raise_when_interrupted(owner))
        except (LeaseLost, BatchGone):
            _log.info("no longer the owner", extra={"batch": lease.id})
            return None
        except Exception as error:
            if owner:
                await owner.save()
            return await self._give_up(lease, error)
        _log.info("completed", extra={"batch": lease.id})
        return "completed"

    async def _give_up(self, lease: Lease, error: Exception) -> str | None:
        if isinstance(error, _HandOver | JournalUnavailable):
            await self._journal.release(lease)
            _log.info("handed over", extra={"batch": lease.id})
            return None
        is_expected = isinstance(error, VigorError)
        cause = str(error) if is_expected else f"internal error: {type(error).__name__}: {error}"
        extra = {"batch": lease.id, "cause": cause}
        _log.error("failed", extra=extra, exc_info=None if is_expected else error)
        await self._journal.fail(lease, cause.encode(errors="replace").decode())
        return "failed"

    async def _keep_leases(self) -> None:
        while True:
            await asyncio.sleep(self._journal.capacity.lease_s / _RENEWALS_PER_LEASE)
            await self._renew_leases()

    async def _renew_leases(self) -> None:
        batches = [owned for owned in self._owned.values() if not owned.interruption.done()]
        try:
            renewal = await self._journal.renew_leases([owned.lease for owned in batches])
            for owned in batches:
                if owned.lease.id in renewal.lost:
                    owned.interrupt(LeaseLost())
            for batch_id in renewal.orphans:
                # A batch that was claimed during this call is not an orphan, however late it is.
                if batch_id not in (lease.id for lease in self.leases()):
                    await self.adopt(batch_id)
        except JournalUnavailable as error:
            if not self.journal_failure:
                _log.warning(str(error))
            self.journal_failure = str(error)
        else:
            self.journal_failure = None
            self._services.metrics.journal_bytes.set(renewal.used_bytes)

    async def _supervise(self, duty: Callable[[], Awaitable[None]]) -> None:
        """Restarts a background task that dies, and fails the batches that would wait for it."""
        while True:
            try:
                return await duty()
            except Exception as error:
                _log.exception("a background task failed", extra={"task": duty.__qualname__})
                self._interrupt_all(error)
            await asyncio.sleep(_RESTART_S)

    def _interrupt_all(self, cause: Exception) -> None:
        for owned in self._owned.values():
            owned.interrupt(cause)
