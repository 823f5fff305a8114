"""Gathers what happens to a batch into commits, and sends them in order.

The batch never waits for the journal. That is safe because a group is committed no earlier than the
rewards behind it, and readers see only what is committed.
"""

import asyncio
import logging
import time
from collections import deque

import msgspec

from vigor_allocator.concurrency import wait_at_most
from vigor_allocator.journal import records
from vigor_allocator.journal.episodes import Offer, agent_key, episode_name
from vigor_allocator.journal.records import Ask, Fault, Generated, Score, StoredGroup, encode
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.journal.sizing import SizeCheck
from vigor_allocator.journal.store import Commit, Journal, JournalUnavailable, Lease
from vigor_allocator.metrics import BatchMetrics
from vigor_core import ClosedGroup
from vigor_proto.rollout import Span, Trajectory

_log = logging.getLogger(__name__)

_INTERVAL_S = 0.05
_RETRY_S = 0.25
_COMMIT_BYTES, _COMMIT_RECORDS = 2**22, 2048


class Writer:
    def __init__(
        self,
        journal: Journal,
        lease: Lease,
        totals: records.Totals,
        metrics: BatchMetrics,
        size_check: SizeCheck,
    ) -> None:
        self._size_check = size_check
        self.totals = totals
        self._journal = journal
        self._lease = lease
        self._metrics = metrics
        self._sealed: deque[Commit] = deque()
        self._changed, self._completed = asyncio.Event(), asyncio.Event()
        self._begin(lease.commits + 1)

    def started(self) -> None:
        self.totals.started_at = time.time()
        self._added()

    def waiting_for(self, cause: str | None) -> None:
        if cause != self.totals.waiting_for and not self._completed.is_set():
            self.totals.waiting_for = cause
            self._added()

    def warn(self, warning: str | None) -> None:
        if warning and warning not in self.totals.warnings:
            self.totals.warnings.append(warning)
            self._added()

    def tokenized(self, prompt: PromptState, token_ids: list[int]) -> None:
        prompt.stored.tokens = records.pack_tokens(token_ids)
        self._commit.blobs[records.prompt_blob(prompt.number)] = blob = encode(prompt.stored)
        prompt.stored_size = len(blob)
        self._added(len(blob))

    def unservable(self, prompt: PromptState, error: str) -> None:
        prompt.error = error
        # A plan that has begun must not change, so after that each slot fails by itself.
        if self.totals.started_at is None and not prompt.results:
            self.graded(prompt, Fault(prompt.number, None, error))

    def interrupted(self, prompt: PromptState, index: int, piece: Span) -> None:
        earlier = prompt.pieces.setdefault(index, [])
        blob = records.encode_span(piece)
        self._commit.blobs[records.piece_blob(prompt.number, index, len(earlier))] = blob
        self._events.pieces.append((prompt.number, index))
        earlier.append(piece)
        self._added(len(blob))

    def offered(self, prompt: PromptState, index: int, *, is_guess: bool) -> None:
        assert prompt.task.agent is not None
        name, agent = episode_name(prompt.number, index), agent_key(prompt.task.agent.name)
        self._commit.offers.append(Offer(name, agent, is_guess))
        self._events.offered.append((prompt.number, index))
        prompt.offered.add(index)
        self._added()

    def generated(
        self, prompt: PromptState, index: int, trajectory: Trajectory, *, asks_caller: bool
    ) -> None:
        blob = records.encode_trajectory(trajectory)
        self._size_check.add_rollout(len(blob))
        prompt.generated[index] = Generated(
            prompt.number, index, trajectory.sampled_length, len(blob)
        )
        self._commit.blobs[records.rollout_blob(prompt.number, index)] = blob
        self._delete_drafts(prompt, index)
        self._events.generated.append(prompt.generated[index])
        self.totals.policy_version = trajectory.newest_policy_version
        if asks_caller:
            self._commit.asks.append(encode(Ask(prompt.number, prompt.stored.id, index, len(blob))))
            self._commit.blobs[records.ask_blob(prompt.stored.id, index)] = records.ASK_OPEN
        self._added(len(blob))

    def graded(self, prompt: PromptState, result: Score | Fault) -> None:
        prompt.results[result.index] = result
        if isinstance(result, Score):
            self._events.scores.append(result)
            self.totals.scored += 1
        else:
            self._events.faults.append(result)
        if prompt.task.type == "external" and result.index is not None:
            mark = records.ask_blob(prompt.stored.id, result.index)
            self._commit.blobs[mark] = records.ASK_SETTLED
        self._added()

    def closed(self, prompt: PromptState, group: ClosedGroup, discarded: int) -> None:
        self._commit.groups.append(entry := encode(_stored_group(prompt, group)))
        unused = [index for index in prompt.generated if index >= len(group.rewards)]
        self._commit.deleted += [records.rollout_blob(prompt.number, index) for index in unused]
        self._delete_drafts(prompt, *prompt.pieces, *prompt.offered)
        self.totals.grouped += group.audit.count(False)
        self.totals.audited += group.audit.count(True)
        self.totals.discarded += discarded
        prompt.closed, prompt.generated, prompt.results = True, {}, {}
        self._added(len(entry))

    def completed(self) -> None:
        self.totals.waiting_for = None
        self._completed.set()
        self._added()

    async def run(self) -> None:
        """Returns once the batch's completion is in the journal. Outlasts an outage."""
        warned = False
        while not self._completed.is_set() or self._records or self._sealed:
            await self._changed.wait()
            try:
                await self.flush()
            except JournalUnavailable as error:
                if not warned:
                    _log.warning(str(error), extra={"batch": self._lease.id})
                warned = True
                await asyncio.sleep(_RETRY_S)
            else:
                warned = False
                await wait_at_most(self._completed, _INTERVAL_S)

    async def flush(self) -> None:
        if not self._sealed:
            self._seal()
        while self._sealed:
            began = time.monotonic()
            # It stays queued until it is answered: sending it twice is harmless.
            size = await self._journal.commit(self._lease, self._sealed[0])
            self._metrics.commit_time.observe(time.monotonic() - began)
            if self._sealed.popleft().status != "completed":
                self._size_check.require_room_for(size)
        if not self._records:
            self._changed.clear()

    def _delete_drafts(self, prompt: PromptState, *indices: int) -> None:
        """What the journal holds of a slot until it has its rollout: its pieces, or its episode."""
        for index in indices:
            if index in prompt.offered:
                prompt.offered.remove(index)
                self._commit.dropped.append(episode_name(prompt.number, index))
            for piece in range(len(prompt.pieces.pop(index, ()))):
                self._commit.deleted.append(records.piece_blob(prompt.number, index, piece))

    def _added(self, size: int = 0) -> None:
        self._bytes += size
        self._records += 1
        if self._bytes >= _COMMIT_BYTES or self._records >= _COMMIT_RECORDS:
            self._seal()
        self._changed.set()

    def _seal(self) -> None:
        if self._records:
            commit = self._commit
            if self.totals.started_at is not None:
                commit.status = "completed" if self._completed.is_set() else "running"
            commit.totals, commit.events = encode(self.totals), encode(self._events)
            self._sealed.append(commit)
            self._begin(commit.number + 1)

    def _begin(self, number: int) -> None:
        self._commit: Commit = Commit(number, totals=b"", status="queued", events=b"")
        self._events = records.Events([], [], [])
        self._bytes = self._records = 0


def _stored_group(prompt: PromptState, group: ClosedGroup) -> StoredGroup:
    members, error = [], None
    places = zip(group.rounds, group.advantages, group.train, group.audit, strict=True)
    for index, place in enumerate(places):
        score = prompt.results[index]
        assert isinstance(score, Score)
        if score.has_stalled:
            score = msgspec.structs.replace(score, reward=group.rewards[index])
        members.append(records.GroupMember(score, prompt.generated[index].size, *place))
    if group.outcome == "error":
        faults = [result for result in prompt.results.values() if isinstance(result, Fault)]
        error = min(faults, key=lambda fault: fault.index or 0).error
    size = prompt.stored_size
    return StoredGroup(prompt.number, group.position, size, group.outcome, error, members)
