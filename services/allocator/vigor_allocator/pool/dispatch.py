"""Gives each generation an engine, and another one if that fails."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Sequence

from vigor_allocator.pool.backoff import backoff_s
from vigor_allocator.pool.engines.faults import EngineFault, UnknownToken
from vigor_allocator.pool.engines.http import Connections
from vigor_allocator.pool.engines.sampling import Piece
from vigor_allocator.pool.jobs import Job, JobQueue, Withdrawn
from vigor_allocator.pool.link import LEAVING_S, Link
from vigor_allocator.pool.metrics import PoolMetrics
from vigor_allocator.pool.shared.state import PoolState, ReplicaReport
from vigor_allocator.pool.shared.view import PoolView
from vigor_allocator.pool.types import PoolError, PromptError

_log = logging.getLogger(__name__)
_TICK_S = 0.25
_LOG_EVERY_S = 5
_MOST_REJECTIONS = 3
# How much busier than the idlest engine a prompt's own may be: a few requests, or a share.
_AFFINITY_SLACK = 8
_AFFINITY_SHARE = 1 / 8
# How long after the first engine is back from an update the others' shares of the work are kept for
# them: a second, or a share of the time that the first one took.
_SHARES_KEPT_S = 1.0
_SHARES_KEPT_SHARE = 1 / 4


class Dispatcher:
    def __init__(self, view: PoolView, connections: Connections, metrics: PoolMetrics) -> None:
        self.view = view
        self.queue = JobQueue()
        self.links: dict[str, Link] = {}
        self.ready: list[Link] = []
        self.last_failure: str | None = None
        self._connections = connections
        self._settings = connections.settings
        self._metrics = metrics
        self._is_assignment_due = False
        self._logged_at = 0.0
        self._leaving: dict[Link, tuple[str, float]] = {}
        """Removed engines that still have requests open: the id, and when to give those up."""
        self._updating = 0
        self._closed_at: float | None = None
        """When an update closed the engines, until the first of them is back."""
        self._shares_kept_until = 0.0

    async def generate(self, job: Job) -> Piece:
        """Tries until an engine answers. Raises only `PromptError`, `PoolError` and `Withdrawn`."""
        for tries in itertools.count(1):
            link = await self._wait_for_engine(job)
            job.priority.started, sent_at = True, time.monotonic()
            try:
                piece = await link.generate(
                    job, job.request, job.seed, is_interruptible=job.is_interruptible
                )
                break
            except EngineFault as fault:
                self._blame(job, link, fault, sent_at)
            if pause_s := backoff_s(tries - len(job.rejected_by), longest=5):
                await asyncio.sleep(pause_s)
        link.breaker.succeed()
        # Only now is it known that the engines that rejected the prompt were at fault.
        for other in job.rejected_by:
            blame = EngineFault("invalid", "it rejects requests that other engines serve")
            other.breaker.fail(blame, sent_at, time.monotonic())
        if piece.ending == "abort":
            self._metrics.interruptions.inc()
        return piece

    def withdraw(self, job: Job) -> None:
        """Makes `generate` end soon: with the tokens that an engine has, or with `Withdrawn`."""
        job.is_withdrawn = True
        if (engine := self.queue.remove(job)) and not engine.cancelled():
            engine.set_exception(Withdrawn())
        elif job.link:
            job.link.interrupt([job])

    def promote(self, job: Job) -> None:
        """Moves a job that has become needed ahead of the guesses, if it is waiting."""
        if engine := self.queue.remove(job):
            self.queue.push(job, engine)
            self._assign_soon()

    async def _wait_for_engine(self, job: Job) -> Link:
        queued_at = time.monotonic()
        while not job.is_withdrawn:
            self.queue.push(job, engine := asyncio.Future[Link]())
            self._assign_soon()
            try:
                link = await engine
            except asyncio.CancelledError:
                if not self.queue.remove(job) and job.link:
                    job.link.release(job)
                raise
            if link in self.ready and not job.is_withdrawn:
                self._metrics.waits[job.priority.needed].observe(time.monotonic() - queued_at)
                return link
            link.release(job)  # Its state changed before this task woke.
        raise Withdrawn

    def _blame(self, job: Job, link: Link, fault: EngineFault, sent_at: float) -> None:
        """Counts a failure against the prompt or the engine. Raises if no retry can help."""
        message = self.note_failure(link, fault)
        if fault.cause == "invalid":
            job.rejected_by += (link,)
            if isinstance(fault, UnknownToken) or not self.untried(job.rejected_by):
                raise PromptError(message) from None
            return
        link.breaker.fail(fault, sent_at, time.monotonic())
        others = (other for other in self._serving() if other is not link)
        if fault.cause == "refused" and all(other.breaker.is_refusing for other in others):
            raise PoolError(message) from None

    def note_failure(self, link: Link, fault: EngineFault) -> str:
        self._metrics.failures.labels(fault.cause).inc()
        self.last_failure = message = f"engine {link.engine.url}: {fault}"
        if (now := time.monotonic()) > self._logged_at + _LOG_EVERY_S:
            self._logged_at = now
            _log.warning(message, extra={"cause": fault.cause})
        return message

    def untried(self, rejected_by: Sequence[Link]) -> list[Link]:
        """Engines that may still take a rejected request, since a rejection can be their fault."""
        if len(rejected_by) >= _MOST_REJECTIONS:
            return []
        return [x for x in self._serving() if x not in rejected_by and not x.breaker.fault]

    def _serving(self) -> list[Link]:
        return [x for x in self.links.values() if x.engine.state in ("ready", "updating")]

    def _assign_soon(self) -> None:
        """Not at once, so that everything asked for in one turn of the loop goes out in order."""
        if not self._is_assignment_due:
            self._is_assignment_due = True
            asyncio.get_running_loop().call_soon(self._assign)

    def _assign(self) -> None:
        """Gives the engines' free places to the jobs that wait."""
        self._is_assignment_due = False
        if not self.view.is_fresh or self.view.state.policy.is_probe:
            return
        share = self._share_during_update()
        for lane in self.queue.lanes():
            while (job := self.queue.first(lane)) and (link := self._route(job, share)):
                if (engine := self.queue.remove(job)) and not engine.cancelled():
                    job.link = link
                    link.generating.add(job)
                    engine.set_result(link)
            if job and not lane.rejected_by:
                return  # Any engine would have done, so all are full.

    def _share_during_update(self) -> float:
        """The most requests for one engine. Without this limit the first engine back from an
        update would get every interrupted rollout, and the others would return to nothing."""
        if not self._updating or time.monotonic() > self._shares_kept_until:
            return math.inf
        waiting = self.queue.size(guesses=False) + self.queue.size(guesses=True)
        return (waiting + sum(map(_load, self.ready))) / (len(self.ready) + self._updating)

    def _route(self, job: Job, share: float) -> Link | None:
        limit = min(self._settings.engine_concurrency, share)
        now = time.monotonic()
        free = [x for x in self.ready if _load(x) < limit and x.breaker.admits(_load(x), now)]
        if job.rejected_by and (others := self.untried(job.rejected_by)):
            free = [link for link in free if link in others]
        if len(free) > 1 and job.link in free:
            free.remove(job.link)
        if not free:
            return None
        idlest, home = min(free, key=_load), job.prompt.home
        slack = max(_AFFINITY_SLACK, _load(idlest) * _AFFINITY_SHARE)
        if home and home in free and _load(home) <= _load(idlest) + slack:
            return home
        # The prompt's next rollouts follow this one, so that only one more engine prefills it.
        job.prompt.home = idlest
        return idlest

    async def run(self) -> None:
        """Notices what comes with no event: a request's timeout, or the end of a back-off."""
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                for link in self.links.values():
                    link.expire(self._settings.engine_request_timeout_s)
                self._drop_leaving(time.monotonic())
                self._assign_soon()
        finally:
            self.follow(PoolState(), lapsed=True)

    def _drop_leaving(self, now: float) -> None:
        for link, (_, until) in list(self._leaving.items()):
            if now >= until or not link.open:
                link.abandon("it left the pool")
                del self._leaving[link]

    def follow(self, state: PoolState, lapsed: bool) -> None:
        epochs = {id: link.engine.epoch for id, link in self.links.items()}
        if epochs != {id: engine.epoch for id, engine in state.engines.items()}:
            self.view.announce()
        for id in self.links.keys() - state.engines.keys():
            (removed := self.links.pop(id)).leave()
            self._leaving[removed] = (id, time.monotonic() + LEAVING_S)
        if lapsed:
            self._drop_leaving(math.inf)
        for id, engine in state.engines.items():
            if link := self.links.get(id):
                link.follow(engine, lapsed)
            else:
                self.links[id] = Link(engine, self._connections, self.view, self._assign_soon)
        self.ready = [link for link in self.links.values() if link.engine.state == "ready"]
        self._time_update(len(state.in_state("updating")))
        self._assign_soon()

    def _time_update(self, updating: int) -> None:
        now = time.monotonic()
        if updating and not self._updating:
            self._closed_at = now
        if self.ready and self._closed_at is not None:
            took_s, self._closed_at = now - self._closed_at, None
            self._shares_kept_until = now + max(_SHARES_KEPT_S, took_s * _SHARES_KEPT_SHARE)
        self._updating = updating

    def report(self) -> ReplicaReport:
        links = {id: link for link, (id, _) in self._leaving.items() if link.open} | self.links
        running = {id: (link.engine.epoch, len(link.open)) for id, link in links.items()}
        return ReplicaReport(running, self._settings.engine)


def _load(link: Link) -> int:
    return len(link.generating)
