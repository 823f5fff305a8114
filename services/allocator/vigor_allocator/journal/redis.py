"""The journal that replicas share. Its rules are in `journal.lua`, where each call is atomic."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import msgspec
from redis.asyncio import Redis

from vigor_allocator.journal.episodes import (
    RETRY_PAUSES_S,
    AttemptLost,
    EpisodeAttempt,
    EpisodeFull,
    FoundTurn,
    turn_blob,
)
from vigor_allocator.journal.records import FORMAT, Header, Totals, decode, encode
from vigor_allocator.journal.store import (
    BatchGone,
    BatchState,
    Capacity,
    Commit,
    Journal,
    JournalFull,
    JournalUnavailable,
    Lease,
    LeaseLost,
    Log,
    MissingTestSets,
    NewBatch,
    Renewal,
)
from vigor_allocator.redis_client import listen, translated

_log = logging.getLogger(__name__)
_AT_MAXMEMORY = "Redis is at its maxmemory; raise that, or read or cancel other batches"


def _flat(blobs: dict[str, bytes]) -> list[bytes | str]:
    return [part for name, blob in blobs.items() for part in (name.encode(), blob)]


def _state(batch_id: str, fields: list[Any]) -> BatchState | None:
    version, attempt, digest, status, error, header, totals, groups, asks = fields
    if version is None:
        return None
    if int(version) > FORMAT:
        raise JournalUnavailable(
            f"batch {batch_id!r} is in journal format {int(version)}, and this allocator reads "
            f"formats up to {FORMAT}; upgrade vigor-rl"
        )
    return BatchState(
        id=batch_id,
        attempt=attempt.decode(),
        digest=digest.decode(),
        status=status.decode(),
        error=error.decode() if error else None,
        header=decode(header, type=Header),
        totals=decode(totals, type=Totals),
        groups=int(groups),
        asks=int(asks),
    )


class RedisJournal(Journal):
    def __init__(self, capacity: Capacity, redis: Redis, namespace: str, replica: str) -> None:
        super().__init__(capacity)
        self._redis = redis
        self._prefix = f"vigor:{{{namespace}}}:journal:"
        self._replica = replica
        sources = [(files(__package__) / f"{n}.lua").read_text() for n in ("journal", "episodes")]
        self._script = redis.register_script("\n".join([*sources, "return op[ARGV[1]]()"]))
        self._options = {
            "format": FORMAT,
            "replica": replica,
            "max_bytes": capacity.max_bytes,
            "max_open": capacity.max_open,
            "retention_ms": round(capacity.retention_s * 1000),
            "lease_ms": round(capacity.lease_s * 1000),
        }

    def limit_to(self, most_bytes: int) -> None:
        """Lowers the journal's limit to what Redis has room for."""
        if most_bytes < self.capacity.max_bytes:
            _log.warning("Redis's maxmemory lowers --max-journal-mb to %d", most_bytes // 2**20)
            self.capacity = replace(self.capacity, max_bytes=most_bytes)
            self._options["max_bytes"] = most_bytes

    async def relay_notifications(self) -> None:
        await listen(self._redis, self._prefix + "news", self._relay)

    def _relay(self, message: bytes | None) -> None:
        if message is None:
            self.notifier.notify_all()
            return
        replica, audience, batch_id = message.decode().rsplit(" ", 2)
        if replica != self._replica:
            self.notifier.notify(audience, batch_id)

    async def accept(self, batch: NewBatch) -> BatchState:
        verdict, detail = await self._call(
            "accept",
            [batch.header, encode(Totals()), *_flat(batch.blobs)],
            id=batch.id,
            attempt=batch.attempt,
            digest=batch.digest,
            test_sets=batch.test_sets,
            reserved=batch.reserved,
        )
        match verdict:
            case b"missing":
                raise MissingTestSets([sha.decode() for sha in detail])
            case b"too_many":
                raise self.capacity.too_many()
            case b"no_room":
                raise self.capacity.no_room()
            case b"maxmemory":
                raise JournalFull(_AT_MAXMEMORY)
        state = _state(batch.id, detail)
        assert state is not None
        return state

    async def reserve(self, lease: Lease) -> bool:
        reply = await self._call("reserve", id=lease.id, attempt=lease.attempt, fence=lease.fence)
        if reply is None:
            raise LeaseLost
        return bool(reply)

    async def state(self, batch_id: str) -> BatchState | None:
        return _state(batch_id, await self._call("state", id=batch_id))

    async def open_batches(self) -> list[str]:
        return [name.decode() for name in await self._call("open_batches")]

    async def read(
        self, batch_id: str, attempt: str, log: Log, after: int, limit: int
    ) -> tuple[BatchState, list[bytes]]:
        fields, entries = await self._call("read", id=batch_id, log=log, after=after, limit=limit)
        state = _state(batch_id, fields)
        if state is None or state.attempt != attempt:
            raise BatchGone(batch_id)
        return state, entries

    async def blobs(self, batch_id: str, attempt: str, names: Sequence[str]) -> list[bytes | None]:
        with translated(JournalUnavailable):
            values: Any = await self._redis.hmget(
                f"{self._prefix}batch:{batch_id}", ["attempt", *names]
            )
        if values[0] != attempt.encode():
            raise BatchGone(batch_id)
        return list(values[1:])

    async def claim(self, batch_id: str) -> Lease | None:
        claimed = await self._call("claim", id=batch_id)
        return Lease(batch_id, claimed[0].decode(), *claimed[1:]) if claimed else None

    async def renew_leases(self, leases: Sequence[Lease]) -> Renewal:
        held = [(lease.id, lease.attempt, lease.fence) for lease in leases]
        lost, orphans, used = await self._call("renew_leases", leases=held)
        return Renewal([name.decode() for name in lost], [name.decode() for name in orphans], used)

    async def release(self, lease: Lease) -> None:
        await self._call("release", id=lease.id, attempt=lease.attempt, fence=lease.fence)

    async def commit(self, lease: Lease, commit: Commit) -> int:
        blobs = _flat(commit.blobs)
        size = await self._call(
            "commit",
            [commit.totals, commit.events, *commit.groups, *commit.asks, *blobs, *commit.deleted],
            id=lease.id,
            attempt=lease.attempt,
            fence=lease.fence,
            number=commit.number,
            status=commit.status,
            notify=commit.concerns_readers,
            groups=len(commit.groups),
            asks=len(commit.asks),
            blobs=len(commit.blobs),
            offers=commit.offers,
            dropped=commit.dropped,
            maxmemory_error=_AT_MAXMEMORY,
        )
        if size is None:
            raise LeaseLost
        if size == b"maxmemory":
            raise JournalUnavailable(_AT_MAXMEMORY)
        if commit.concerns_readers:
            self.notifier.notify("readers", lease.id)
        if commit.offers:
            self.notifier.notify("agents", "")
        return int(size)

    async def fail(self, lease: Lease, error: str) -> None:
        await self._call("fail", id=lease.id, attempt=lease.attempt, fence=lease.fence, error=error)
        self.notifier.notify("readers", lease.id)

    async def cancel(self, batch_id: str, reason: str | None = None) -> None:
        await self._call("cancel", id=batch_id, error=reason or "")
        self.notifier.notify("owner", batch_id)
        self.notifier.notify("readers", batch_id)

    async def answer(self, batch_id: str, attempt: str, answers: bytes) -> None:
        if not await self._call("answer", [answers], id=batch_id, attempt=attempt):
            raise BatchGone(batch_id)
        self.notifier.notify("owner", batch_id)

    async def mark_delivered(self, batch_id: str, attempt: str) -> None:
        if not await self._call("mark_delivered", id=batch_id, attempt=attempt):
            raise BatchGone(batch_id)

    async def give_up_unread(self) -> None:
        await self._call("give_up_unread")

    async def put_test_set(self, sha256: str, body: bytes) -> None:
        stored = await self._call("put_test_set", [body], sha256=sha256)
        if stored == b"maxmemory":
            raise JournalFull(_AT_MAXMEMORY)
        if not stored:
            raise self.capacity.no_room()

    async def test_set(self, sha256: str) -> bytes | None:
        with translated(JournalUnavailable):
            body: Any = await self._redis.get(f"{self._prefix}tests:{sha256}")
        return None if body is None else bytes(body)

    async def claim_episodes(
        self, agent: str, held: Sequence[EpisodeAttempt], free: int, lease_s: float
    ) -> tuple[list[EpisodeAttempt], list[int]]:
        lease_ms = round(lease_s * 1000)
        claimed, lost = await self._call(
            "claim_episodes", agent=agent, held=held, free=free, episode_lease_ms=lease_ms
        )
        return [
            EpisodeAttempt(a.decode(), b.decode(), c.decode(), n) for a, b, c, n in claimed
        ], lost

    async def is_served(self, agent: str) -> bool:
        with translated(JournalUnavailable):
            return bool(await self._redis.exists(f"{self._prefix}agent:{agent}"))

    async def find_turn(self, episode: EpisodeAttempt, turn_id: str) -> FoundTurn:
        name = turn_blob(episode.name, turn_id)
        blob, is_guess = await self._as_holder(episode, "find_turn", blob=name)
        return FoundTurn(blob or None, bool(is_guess))

    async def put_turn(
        self, episode: EpisodeAttempt, turn_id: str, blob: bytes, max_bytes: int
    ) -> bytes | None:
        name = turn_blob(episode.name, turn_id)
        first = await self._as_holder(episode, "put_turn", blob, blob=name, max_bytes=max_bytes)
        if first == b"full":
            raise EpisodeFull
        if first == b"maxmemory":
            raise JournalUnavailable(_AT_MAXMEMORY)
        return bytes(first[0]) if first else None

    async def end_episode(self, episode: EpisodeAttempt, result: bytes, *, may_retry: bool) -> None:
        pauses = [round(seconds * 1000) for seconds in RETRY_PAUSES_S if may_retry]
        await self._as_holder(episode, "end_episode", result, pauses_ms=pauses)
        self.notifier.notify("owner", episode.batch_id)

    async def _as_holder(
        self, episode: EpisodeAttempt, operation: str, *values: bytes, **options: Any
    ) -> Any:
        reply = await self._call(operation, values, id=episode.batch_id, episode=episode, **options)
        if reply is None:
            raise AttemptLost
        return reply

    async def _call(
        self, operation: str, values: Sequence[bytes | str] = (), **options: Any
    ) -> Any:
        arguments = [operation, msgspec.json.encode(self._options | options), *values]
        with translated(JournalUnavailable):
            return await self._script(keys=[self._prefix], args=arguments)
