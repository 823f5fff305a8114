"""The contract that the memory and the Redis journal both keep.

A batch is a state, named blobs and five append-only logs. One replica at a time holds its lease,
and only that one can commit. Every write can safely be repeated, since its reply may be lost.
"""

import asyncio
import contextlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from vigor_allocator.journal.episodes import EpisodeJournal, Offer
from vigor_allocator.journal.records import Header, Totals
from vigor_proto import VigorError
from vigor_proto.batches import BatchStatus

Log = Literal["events", "groups", "asks", "answers", "results"]
Audience = Literal["owner", "readers", "agents"]
OPEN = ("queued", "running")


class JournalUnavailable(VigorError):
    """The store cannot be used now. The call may or may not have taken effect."""


class JournalFull(VigorError):
    pass


class TooLarge(VigorError):
    pass


class MissingTestSets(VigorError):
    def __init__(self, hashes: list[str]) -> None:
        super().__init__(f"{len(hashes)} test sets are not stored; PUT them to /v1/test-sets")
        self.hashes = hashes


class BatchGone(VigorError):
    def __init__(self, batch_id: str) -> None:
        super().__init__(
            f"this attempt at batch {batch_id!r} has expired, or the journal lost its data; "
            "submit the batch again and read it from the start"
        )


class LeaseLost(Exception):
    """The batch has ended, or belongs to another replica now."""


@dataclass(frozen=True)
class Capacity:
    max_bytes: int
    max_open: int
    retention_s: float
    lease_s: float

    def require_fits(self, size: int) -> None:
        if size > self.max_bytes:
            raise TooLarge(
                f"{size} bytes are more than the whole journal's {self.max_bytes // 2**20} MB; "
                "raise --max-journal-mb, or send fewer prompts"
            )

    def too_many(self) -> JournalFull:
        return JournalFull(f"{self.max_open} batches are open already (--max-open-batches)")

    def no_room(self) -> JournalFull:
        return JournalFull(
            "the prompts and test sets of open and unread batches fill the journal's "
            f"{self.max_bytes // 2**20} MB (--max-journal-mb)"
        )


@dataclass(frozen=True)
class NewBatch:
    id: str
    attempt: str
    digest: str
    header: bytes
    blobs: dict[str, bytes]
    test_sets: list[str]
    reserved: int
    """Bytes of the journal's quota that are reserved for the batch, from its start to its end."""


@dataclass(frozen=True)
class BatchState:
    id: str
    attempt: str
    digest: str
    status: BatchStatus
    error: str | None
    """Why it failed, or while it is open, why its commits are refused."""
    header: Header
    totals: Totals
    groups: int
    asks: int

    @property
    def is_open(self) -> bool:
        return self.status in OPEN


@dataclass(frozen=True)
class Lease:
    id: str
    attempt: str
    fence: int
    """Counts the batch's owners. A write under an earlier fence is refused."""
    commits: int


@dataclass
class Commit:
    """Applied whole or not at all. Blobs are written before others are deleted."""

    number: int
    totals: bytes
    status: Literal["queued", "running", "completed"]
    events: bytes
    groups: list[bytes] = field(default_factory=list)
    asks: list[bytes] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    """Episodes to play. Offered again, one that was a guess becomes needed."""
    dropped: list[str] = field(default_factory=list)
    """Episodes to forget, with their turns."""

    @property
    def concerns_readers(self) -> bool:
        return bool(self.groups or self.asks) or self.status not in OPEN


@dataclass(frozen=True)
class Renewal:
    lost: list[str]
    """The batches whose leases could not be renewed."""
    orphans: list[str]
    """The open batches that nobody owns."""
    used_bytes: int


class Notifier:
    """Wakes this process's tasks when a batch may have changed. They then read the journal."""

    def __init__(self) -> None:
        self._waiting: defaultdict[tuple[str, str], set[asyncio.Event]] = defaultdict(set)

    @contextlib.contextmanager
    def listen(self, audience: Audience, batch_id: str) -> Iterator[asyncio.Event]:
        topic, changed = (audience, batch_id), asyncio.Event()
        self._waiting[topic].add(changed)
        try:
            yield changed
        finally:
            self._waiting[topic].discard(changed)
            if not self._waiting[topic]:
                del self._waiting[topic]

    def notify(self, audience: str, batch_id: str) -> None:
        for changed in self._waiting.get((audience, batch_id), ()):
            changed.set()

    def notify_all(self) -> None:
        for topic in self._waiting:
            self.notify(*topic)


class Journal(EpisodeJournal):
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.notifier = Notifier()

    async def is_open(self, batch_id: str) -> bool:
        return batch_id in await self.open_batches()

    async def cancel_all(self, reason: str) -> None:
        for batch_id in await self.open_batches():
            await self.cancel(batch_id, reason)
        await self.give_up_unread()

    @abstractmethod
    async def relay_notifications(self) -> None:
        """Passes other replicas' notifications to `notifier`, until cancelled."""

    @abstractmethod
    async def accept(self, batch: NewBatch) -> BatchState:
        """Stores a batch, or leaves alone the one that has its id. Returns whichever stands.

        Other batches' rollouts never keep it out, since their reader may be the one who submits.
        """

    @abstractmethod
    async def reserve(self, lease: Lease) -> bool:
        """Reserves room for the batch's rollouts. False if it must wait for older batches."""

    @abstractmethod
    async def state(self, batch_id: str) -> BatchState | None: ...

    @abstractmethod
    async def open_batches(self) -> list[str]: ...

    @abstractmethod
    async def read(
        self, batch_id: str, attempt: str, log: Log, after: int, limit: int
    ) -> tuple[BatchState, list[bytes]]:
        """The entries that follow the first `after`, and the state at that same moment."""

    @abstractmethod
    async def blobs(
        self, batch_id: str, attempt: str, names: Sequence[str]
    ) -> list[bytes | None]: ...

    @abstractmethod
    async def claim(self, batch_id: str) -> Lease | None:
        """Takes an open batch whose lease has lapsed or was never taken."""

    @abstractmethod
    async def renew_leases(self, leases: Sequence[Lease]) -> Renewal:
        """Renews leases, finds orphans, and drops what has expired."""

    @abstractmethod
    async def release(self, lease: Lease) -> None: ...

    @abstractmethod
    async def commit(self, lease: Lease, commit: Commit) -> int:
        """Returns the bytes that the batch now holds."""

    @abstractmethod
    async def fail(self, lease: Lease, error: str) -> None: ...

    @abstractmethod
    async def cancel(self, batch_id: str, reason: str | None = None) -> None:
        """Ends a batch if it is open. Needs no lease."""

    @abstractmethod
    async def answer(self, batch_id: str, attempt: str, answers: bytes) -> None:
        """Appends to the `answers` log of an open batch. Needs no lease."""

    @abstractmethod
    async def mark_delivered(self, batch_id: str, attempt: str) -> None:
        """A reader has had the whole batch, so it may be deleted early to make room."""

    @abstractmethod
    async def give_up_unread(self) -> None:
        """Counts every ended batch as read, when its reader will not come back."""

    @abstractmethod
    async def put_test_set(self, sha256: str, body: bytes) -> None:
        """The set is kept until a batch has used it, or until it expires."""

    @abstractmethod
    async def test_set(self, sha256: str) -> bytes | None: ...
