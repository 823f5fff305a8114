"""The journal of a single replica. It has the Redis journal's rules, and ends with the process."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from vigor_allocator.journal.episodes import (
    AttemptLost,
    EpisodeAttempt,
    EpisodeFull,
    FoundTurn,
    turn_blob,
)
from vigor_allocator.journal.memory_episodes import EpisodeQueue
from vigor_allocator.journal.records import Header, Totals, decode, encode
from vigor_allocator.journal.store import (
    OPEN,
    BatchGone,
    BatchState,
    Capacity,
    Commit,
    Journal,
    Lease,
    LeaseLost,
    Log,
    MissingTestSets,
    NewBatch,
    Renewal,
)
from vigor_proto.batches import BatchStatus

_Item = tuple[str, str]
_SPARE_BYTES = 64 * 2**20


@dataclass
class _StoredBatch:
    new: NewBatch
    blobs: dict[str, bytes]
    size: int
    submitted_size: int
    has_room: bool = False
    totals: bytes = encode(Totals())
    status: BatchStatus = "queued"
    error: str | None = None
    logs: defaultdict[Log, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    fence: int = 0
    leased_until: float = 0
    episodes: EpisodeQueue = field(default_factory=EpisodeQueue)

    def state(self) -> BatchState:
        return BatchState(
            id=self.new.id,
            attempt=self.new.attempt,
            digest=self.new.digest,
            status=self.status,
            error=self.error,
            header=decode(self.new.header, type=Header),
            totals=decode(self.totals, type=Totals),
            groups=len(self.logs["groups"]),
            asks=len(self.logs["asks"]),
        )

    def append(self, log: Log, entries: Sequence[bytes]) -> None:
        self.logs[log].extend(entries)
        self.size += sum(map(len, entries))


class MemoryJournal(Journal):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self._batches: dict[str, _StoredBatch] = {}
        self._open: dict[str, _StoredBatch] = {}
        self._test_sets: dict[str, bytes] = {}
        self._test_set_users: Counter[str] = Counter()
        self._charges: dict[_Item, int] = {}
        self._used = 0
        # Both in order of time: what expires, and the part of it that may go sooner.
        self._expiry: dict[_Item, float] = {}
        self._spare: dict[_Item, None] = {}
        self._served_until: dict[str, float] = {}
        self._grace_until: dict[str, float] = {}

    async def relay_notifications(self) -> None:
        """There is no other replica."""

    async def accept(self, batch: NewBatch) -> BatchState:
        if batch.id in self._batches:
            return self._batches[batch.id].state()
        if missing := [sha for sha in batch.test_sets if sha not in self._test_sets]:
            raise MissingTestSets(missing)
        if len(self._open) >= self.capacity.max_open:
            raise self.capacity.too_many()
        size = sum(map(len, batch.blobs.values()))
        self._use_test_sets(batch.test_sets)
        if not self._has_room_for_input(size):
            self._leave_test_sets(batch.test_sets)
            raise self.capacity.no_room()
        stored = _StoredBatch(batch, batch.blobs, size, submitted_size=size)
        self._batches[batch.id] = self._open[batch.id] = stored
        self._charge_open(stored)
        return stored.state()

    async def reserve(self, lease: Lease) -> bool:
        if (batch := self._held(lease)) is None:
            raise LeaseLost
        if not batch.has_room:
            fits = self._make_room(max(0, batch.new.reserved - batch.size))
            batch.has_room = fits or next(iter(self._batches)) == lease.id
            self._charge_open(batch)
        return batch.has_room

    async def state(self, batch_id: str) -> BatchState | None:
        return batch.state() if (batch := self._batches.get(batch_id)) else None

    async def open_batches(self) -> list[str]:
        return list(self._open)

    async def read(
        self, batch_id: str, attempt: str, log: Log, after: int, limit: int
    ) -> tuple[BatchState, list[bytes]]:
        batch = self._attempt(batch_id, attempt)
        return batch.state(), batch.logs[log][after : after + limit]

    async def blobs(self, batch_id: str, attempt: str, names: Sequence[str]) -> list[bytes | None]:
        return list(map(self._attempt(batch_id, attempt).blobs.get, names))

    async def claim(self, batch_id: str) -> Lease | None:
        batch = self._open.get(batch_id)
        if batch is None or batch.leased_until > time.monotonic():
            return None
        batch.fence += 1
        batch.leased_until = time.monotonic() + self.capacity.lease_s
        return Lease(batch_id, batch.new.attempt, batch.fence, len(batch.logs["events"]))

    async def renew_leases(self, leases: Sequence[Lease]) -> Renewal:
        now, lost = time.monotonic(), []
        for lease in leases:
            if batch := self._held(lease):
                batch.leased_until = now + self.capacity.lease_s
            else:
                lost.append(lease.id)
        while self._expiry and next(iter(self._expiry.values())) <= now:
            self._drop(next(iter(self._expiry)))
        self._make_room(0)
        orphans = [name for name, batch in self._open.items() if batch.leased_until <= now]
        return Renewal(lost, orphans, self._used)

    async def release(self, lease: Lease) -> None:
        if batch := self._held(lease):
            batch.leased_until = 0

    async def commit(self, lease: Lease, commit: Commit) -> int:
        batch = self._batches.get(lease.id)
        if batch is None or (batch.new.attempt, batch.fence) != (lease.attempt, lease.fence):
            raise LeaseLost
        if commit.number <= len(batch.logs["events"]):
            return batch.size
        if batch.status not in OPEN:
            raise LeaseLost
        for name, blob in commit.blobs.items():
            batch.size += len(blob) - len(batch.blobs.get(name, b""))
            batch.blobs[name] = blob
        for offer in commit.offers:
            batch.episodes.offer(offer)
        turns = [blob for name in commit.dropped for blob in batch.episodes.drop(name)]
        for name in (*commit.deleted, *turns):
            batch.size -= len(batch.blobs.pop(name, b""))
        batch.append("events", [commit.events])
        batch.append("groups", commit.groups)
        batch.append("asks", commit.asks)
        batch.totals = commit.totals
        if commit.status in OPEN:
            batch.status = commit.status
            self._charge_open(batch)
        else:
            self._finish(batch, commit.status, None)
        if commit.concerns_readers:
            self.notifier.notify("readers", lease.id)
        if commit.offers:
            self.notifier.notify("agents", "")
        return batch.size

    async def fail(self, lease: Lease, error: str) -> None:
        if batch := self._held(lease):
            self._finish(batch, "failed", error)
            self.notifier.notify("readers", lease.id)

    async def cancel(self, batch_id: str, reason: str | None = None) -> None:
        if batch := self._open.get(batch_id):
            self._finish(batch, "cancelled", reason)
            self.notifier.notify("owner", batch_id)
            self.notifier.notify("readers", batch_id)

    async def answer(self, batch_id: str, attempt: str, answers: bytes) -> None:
        batch = self._attempt(batch_id, attempt)
        if batch.status in OPEN:
            batch.append("answers", [answers])
            self._charge_open(batch)
            self.notifier.notify("owner", batch_id)

    async def mark_delivered(self, batch_id: str, attempt: str) -> None:
        if self._attempt(batch_id, attempt).status not in OPEN:
            self._spare["batch", batch_id] = None
            self._drop_old_spare_batches()

    async def give_up_unread(self) -> None:
        self._spare |= dict.fromkeys(item for item in self._expiry if item[0] == "batch")

    async def put_test_set(self, sha256: str, body: bytes) -> None:
        if sha256 not in self._test_sets and not self._has_room_for_input(len(body)):
            raise self.capacity.no_room()
        self._test_sets[sha256] = body
        self._charge(("tests", sha256), len(body))
        if sha256 not in self._test_set_users:
            self._retire(("tests", sha256), spare=False)

    async def test_set(self, sha256: str) -> bytes | None:
        return self._test_sets.get(sha256)

    async def claim_episodes(
        self, agent: str, held: Sequence[EpisodeAttempt], free: int, lease_s: float
    ) -> tuple[list[EpisodeAttempt], list[int]]:
        now, lost = time.monotonic(), []
        for place, episode in enumerate(held):
            try:
                self._of(episode).episodes.renew(episode.name, episode.attempt, now + lease_s)
            except AttemptLost:
                lost.append(place)
        if not await self.is_served(agent):
            self._grace_until[agent] = now + lease_s
        self._served_until[agent] = now + lease_s / 2
        for batch in self._open.values() if free else ():
            batch.episodes.requeue(agent, now, is_in_grace=now < self._grace_until[agent])
        claims = (
            EpisodeAttempt(batch.new.id, batch.new.attempt, *claim)
            for guesses in (False, True)
            for batch in self._open.values()
            for claim in batch.episodes.claims(agent, guesses=guesses, until=now + lease_s)
        )
        return list(islice(claims, free)), lost

    async def is_served(self, agent: str) -> bool:
        return time.monotonic() < self._served_until.get(agent, 0)

    async def find_turn(self, episode: EpisodeAttempt, turn_id: str) -> FoundTurn:
        stored = (batch := self._of(episode)).episodes.held(episode.name, episode.attempt)
        blob = batch.blobs.get(turn_blob(episode.name, turn_id))
        return FoundTurn(blob, stored.is_guess)

    async def put_turn(
        self, episode: EpisodeAttempt, turn_id: str, blob: bytes, max_bytes: int
    ) -> bytes | None:
        stored = (batch := self._of(episode)).episodes.held(episode.name, episode.attempt)
        if (name := turn_blob(episode.name, turn_id)) in batch.blobs:
            return batch.blobs[name]
        if stored.size + len(blob) > max_bytes:
            raise EpisodeFull
        batch.blobs[name] = blob
        stored.turn_blobs.append(name)
        stored.size += len(blob)
        batch.size += len(blob)
        self._charge_open(batch)
        return None

    async def end_episode(self, episode: EpisodeAttempt, result: bytes, *, may_retry: bool) -> None:
        batch, now = self._of(episode), time.monotonic()
        if batch.episodes.end(episode.name, episode.attempt, now, may_retry=may_retry):
            batch.append("results", [result])
            self._charge_open(batch)
            self.notifier.notify("owner", episode.batch_id)

    def _of(self, episode: EpisodeAttempt) -> _StoredBatch:
        batch = self._open.get(episode.batch_id)
        if batch is None or batch.new.attempt != episode.batch_attempt:
            raise AttemptLost
        return batch

    def _drop_old_spare_batches(self) -> None:
        """They are seldom read twice, and a long run's would fill this process to the limit."""
        *older, _ = (item for item in self._spare if item[0] == "batch")
        size = sum(self._charges[item] for item in older)
        for item in older:
            if size > _SPARE_BYTES:
                size -= self._charges[item]
                self._drop(item)

    def _attempt(self, batch_id: str, attempt: str) -> _StoredBatch:
        batch = self._batches.get(batch_id)
        if batch is None or batch.new.attempt != attempt:
            raise BatchGone(batch_id)
        return batch

    def _held(self, lease: Lease) -> _StoredBatch | None:
        batch = self._open.get(lease.id)
        is_held = batch and (batch.new.attempt, batch.fence) == (lease.attempt, lease.fence)
        return batch if is_held else None

    def _finish(self, batch: _StoredBatch, status: BatchStatus, error: str | None) -> None:
        batch.status, batch.error = status, error
        del self._open[batch.new.id]
        self._charge(("batch", batch.new.id), batch.size)
        self._retire(("batch", batch.new.id), spare=status == "cancelled")
        self._leave_test_sets(batch.new.test_sets)

    def _use_test_sets(self, hashes: Sequence[str]) -> None:
        for sha in hashes:
            self._test_set_users[sha] += 1
            self._keep(("tests", sha))

    def _leave_test_sets(self, hashes: Sequence[str]) -> None:
        for sha in hashes:
            self._test_set_users[sha] -= 1
            if not self._test_set_users[sha]:
                del self._test_set_users[sha]
                self._retire(("tests", sha), spare=True)

    def _charge_open(self, batch: _StoredBatch) -> None:
        reserved = batch.new.reserved if batch.has_room else 0
        self._charge(("batch", batch.new.id), max(batch.size, reserved))

    def _charge(self, item: _Item, size: int) -> None:
        self._used += size - self._charges.get(item, 0)
        self._charges[item] = size

    def _keep(self, item: _Item) -> None:
        self._expiry.pop(item, None)
        self._spare.pop(item, None)

    def _retire(self, item: _Item, *, spare: bool) -> None:
        self._keep(item)
        self._expiry[item] = time.monotonic() + self.capacity.retention_s
        if spare:
            self._spare[item] = None

    def _has_room_for_input(self, size: int) -> bool:
        if self._make_room(size):
            return True
        prompts = sum(batch.submitted_size for batch in self._batches.values())
        return prompts + sum(map(len, self._test_sets.values())) + size <= self.capacity.max_bytes

    def _make_room(self, size: int) -> bool:
        while self._used + size > self.capacity.max_bytes:
            if not self._spare:
                return False
            self._drop(next(iter(self._spare)))
        return True

    def _drop(self, item: _Item) -> None:
        kind, name = item
        (self._batches if kind == "batch" else self._test_sets).pop(name)
        self._used -= self._charges.pop(item)
        self._keep(item)
