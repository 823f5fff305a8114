"""Decides which batches this replica runs: takes leases, keeps them, and hands them over."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from vigor_allocator.concurrency import race, stop
from vigor_allocator.journal.store import BatchGone, JournalUnavailable, Lease, LeaseLost, gone
from vigor_allocator.run.owner import Owner, Services
from vigor_proto import VigorError

_log = logging.getLogger(__name__)

_ROLL_CALLS_A_LEASE = 5
_HAND_OVER_S = 10.0
_RESTART_S = 1.0


class _HandOver(Exception):
    pass


@dataclass
class _Tenure:
    lease: Lease
    interruption: asyncio.Future[Exception]

    def interrupt(self, cause: Exception) -> None:
        if not self.interruption.done():
            self.interruption.set_result(cause)

    async def raise_when_interrupted(self) -> None:
        raise await self.interruption


class Scheduler:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._journal = services.journal
        self._tenures: dict[asyncio.Task[None], _Tenure] = {}
        self.journal_failure: str | None = None
        services.metrics.owned_batches.set_function(lambda: len(self._tenures))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._call_roll()
        duties = (self._keep_leases, self._journal.relay_news, self._services.verifiers.watch)
        tasks = [asyncio.create_task(self._supervise(duty)) for duty in duties]
        try:
            yield
        finally:
            await stop(tasks)
            self._interrupt_all(_HandOver())
            if self._tenures:
                await asyncio.wait(self._tenures, timeout=_HAND_OVER_S)
            await stop(self._tenures)

    async def adopt(self, batch_id: str) -> None:
        """Starts running an open batch, unless a replica does already."""
        if (lease := await self._journal.claim(batch_id)) is None:
            return
        for earlier in self._tenures.values():
            if earlier.lease.id == batch_id:
                earlier.interrupt(LeaseLost())
        if lease.fence > 1:
            self._services.metrics.takeovers.inc()
            _log.info("took over", extra={"batch": batch_id, "fence": lease.fence})
        tenure = _Tenure(lease, asyncio.get_running_loop().create_future())
        task = asyncio.create_task(self._hold(tenure))
        self._tenures[task] = tenure
        task.add_done_callback(self._tenures.pop)

    async def _hold(self, tenure: _Tenure) -> None:
        lease = tenure.lease
        try:
            if status := await self._run(tenure):
                self._services.metrics.batches.labels(status).inc()
            if status or not await self._journal.is_open(lease.id):
                await self._services.pool.unpin(lease.id)
        except Exception as error:
            # Its lease lapses, and the next owner gets further or comes to the same end.
            _log.warning("let go", extra={"batch": lease.id, "cause": repr(error)})

    async def _run(self, tenure: _Tenure) -> str | None:
        """The status that it ended the batch with, if it did."""
        lease, owner = tenure.lease, None
        try:
            if (state := await self._journal.state(lease.id)) is None:
                raise gone(lease.id)
            owner = Owner(lease, state, self._services)
            await race(owner.run(), tenure.raise_when_interrupted())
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
            await asyncio.sleep(self._journal.capacity.lease_s / _ROLL_CALLS_A_LEASE)
            await self._call_roll()

    async def _call_roll(self) -> None:
        tenures = [tenure for tenure in self._tenures.values() if not tenure.interruption.done()]
        try:
            roll = await self._journal.call_roll([tenure.lease for tenure in tenures])
            for tenure in tenures:
                if tenure.lease.id in roll.lost:
                    tenure.interrupt(LeaseLost())
            for batch_id in roll.orphans:
                await self.adopt(batch_id)
        except JournalUnavailable as error:
            if not self.journal_failure:
                _log.warning(str(error))
            self.journal_failure = str(error)
        else:
            self.journal_failure = None
            self._services.metrics.journal_bytes.set(roll.used_bytes)

    async def _supervise(self, duty: Callable[[], Awaitable[None]]) -> None:
        """A batch must not wait for ever on a task that has died, so it fails with that error."""
        while True:
            try:
                return await duty()
            except Exception as error:
                _log.exception("a background task failed", extra={"task": duty.__qualname__})
                self._interrupt_all(error)
            await asyncio.sleep(_RESTART_S)

    def _interrupt_all(self, cause: Exception) -> None:
        for tenure in self._tenures.values():
            tenure.interrupt(cause)
