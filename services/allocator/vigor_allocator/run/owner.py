"""Runs a batch for as long as this replica holds its lease."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from vigor_allocator.concurrency import in_background, peer_timeout, race
from vigor_allocator.grading.grader import Grader
from vigor_allocator.grading.verifiers import Verifiers
from vigor_allocator.journal.recovery import recover, ungraded_rollouts
from vigor_allocator.journal.sizing import SizeCheck
from vigor_allocator.journal.store import BatchState, Journal, JournalUnavailable, Lease, LeaseLost
from vigor_allocator.metrics import BatchMetrics
from vigor_allocator.pool.pool import EnginePool
from vigor_allocator.pool.session import PoolSession
from vigor_allocator.run.episodes import Episodes
from vigor_allocator.run.plan_loop import PlanLoop
from vigor_allocator.run.producer import SingleTurn
from vigor_allocator.run.slots import Slots
from vigor_allocator.run.writer import Writer
from vigor_proto import VigorError
from vigor_proto.batches import BatchSettings

_REPORT_EVERY_S = 1.0
_ASK_FOR_ROOM_EVERY_S = 0.25
_SUSPEND_S = _LAST_FLUSH_S = 3.0


@dataclass(frozen=True)
class Services:
    journal: Journal
    pool: EnginePool
    verifiers: Verifiers
    metrics: BatchMetrics
    lookahead: bool


class Owner:
    def __init__(self, lease: Lease, state: BatchState, services: Services) -> None:
        self._lease = lease
        self._header = state.header
        self._settings = BatchSettings.model_validate_json(state.header.settings)
        self._services = services
        self._journal = services.journal
        self._size_check = size_check = SizeCheck(services.journal.capacity.max_bytes)
        self._writer = Writer(services.journal, lease, state.totals, services.metrics, size_check)
        self._lacks_room = False
        self._session: PoolSession | None = None
        self._grader: Grader | None = None
        self._episodes: Episodes | None = None

    async def run(self) -> None:
        """Returns once the batch's completion is journalled. However it ends, its work stops."""
        await race(self._writer.run(), self._work(), self._keep_deadline(), self._await_cancel())
        self._services.metrics.batch_time.observe(time.time() - self._header.accepted_at)

    async def suspend(self) -> None:
        """Before a handover, while `run` goes on: takes back what the engines have so far."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SUSPEND_S):
                if self._session:
                    await self._session.suspend()

    async def save(self) -> None:
        """After an interruption: commits what was generated, so that the next owner has it."""
        with contextlib.suppress(Exception):
            async with peer_timeout(_LAST_FLUSH_S):
                await self._writer.flush()

    async def _work(self) -> None:
        services, settings, writer = self._services, self._settings, self._writer
        journal, lease, accepted_at = self._journal, self._lease, self._header.accepted_at
        prompts = await recover(journal, lease, self._header.prompts)
        has_episodes = any(prompt.task.agent for prompt in prompts)
        if not writer.totals.scored:
            await self._size_check.expect(settings, len(prompts), has_episodes=has_episodes)
        await self._wait_for_room()
        self._session = session = await services.pool.open(
            lease.id, settings, accepted_at, writer.totals.policy_version
        )
        producer = SingleTurn(settings, session, writer)
        await producer.prepare(prompts)
        started = time.monotonic()
        if is_first_owner := writer.totals.started_at is None:
            writer.started()
            services.metrics.batch_wait.observe(time.time() - accepted_at)

        self._grader = grader = Grader(
            settings, prompts, session, services.verifiers, journal, lease, writer.warn
        )
        self._episodes = episodes = Episodes(settings, prompts, journal, lease, writer)
        slots = Slots(prompts, lambda p: episodes if p.task.agent else producer, grader, writer)
        async with in_background(grader.run(), episodes.run()), slots.running():
            async for prompt, index, trajectory in ungraded_rollouts(journal, lease, prompts):
                slots.resume(prompt, index, trajectory)
            loop = PlanLoop(prompts, slots, writer, services.metrics)
            await loop.run(settings, look_ahead=services.lookahead)
        if is_first_owner:
            # An episode's turns may go through any replica, so this session does not see them.
            busy_s = time.monotonic() - started if has_episodes else session.busy_s
            writer.totals.engines_busy_s = busy_s
        writer.completed()
        await asyncio.Future()  # Wait until the writer has committed, which cancels this task.

    async def _wait_for_room(self) -> None:
        """Reserves room in the journal, before the batch pins a version. Otherwise a push would
        wait for older batches to be read."""
        # Room held for a later version could keep out the evaluation that its push waits for.
        await self._services.pool.wait_for_version(self._settings)
        while not await self._journal.reserve(self._lease):
            self._lacks_room = True
            await asyncio.sleep(_ASK_FOR_ROOM_EVERY_S)
        self._lacks_room = False

    async def _await_cancel(self) -> None:
        """Notices a cancellation sooner than the next renewal of the lease would."""
        with self._journal.notifier.listen("owner", self._lease.id) as changed:
            while True:
                changed.clear()
                with contextlib.suppress(JournalUnavailable):
                    state = await self._journal.state(self._lease.id)
                    if state and state.status == "cancelled":
                        raise LeaseLost
                await changed.wait()

    async def _keep_deadline(self) -> None:
        """Reports what holds the batch up, and fails it at its deadline."""
        deadline_s = self._settings.deadline_s
        while (left := self._header.accepted_at + deadline_s - time.time()) > 0:
            await asyncio.sleep(min(left, _REPORT_EVERY_S))
            self._writer.waiting_for(self._why_stalled())
        cause = self._why_stalled() or self._services.pool.last_failure
        raise VigorError(
            f"the deadline of {deadline_s:g} s passed" + (f" ({cause})" if cause else "")
        )

    def _why_stalled(self) -> str | None:
        if self._lacks_room:
            return "older batches fill the journal (--max-journal-mb), and have to be read first"
        if cause := self._services.pool.why_stalled():
            return cause
        if self._session is None:
            version, run = self._settings.min_policy_version, self._settings.run
            whose = f" of the run {run!r}" if run else ""
            return f"the batch waits for engines to serve policy version {version} or later{whose}"
        parts = (self._session.tokenizer, self._grader, self._episodes)
        return next((part.failure for part in parts if part and part.failure), None)
