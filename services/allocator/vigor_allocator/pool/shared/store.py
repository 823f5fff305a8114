"""Where the shared document and the replicas' leases are kept: in Redis, or in memory."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from redis.asyncio import Redis

from vigor_allocator import redis_client
from vigor_allocator.pool.shared.state import new_token


class StoreUnavailable(Exception):
    """The shared state cannot be read or written for now."""


class StoreSnapshot(NamedTuple):
    revision: str
    """Empty while there is no document."""
    document: bytes
    """Empty if the caller already has this revision."""
    reports: list[bytes]
    """Of the replicas whose leases are live."""
    term: str | None
    """Set if the caller is the leader. It changes whenever the leader does."""
    writes: int
    """Counts the document's revisions. It falls only if Redis has lost some."""


class MemoryStore:
    """`RedisStore`'s methods, for an allocator that runs alone."""

    lease_s = math.inf

    def __init__(self) -> None:
        self._revision, self._writes = "", 0

    async def beat(self, report: bytes, known_revision: str, announce: bool) -> StoreSnapshot:
        # The only replica wrote every revision, so it has the document.
        return StoreSnapshot(self._revision, b"", [report], "only", self._writes)

    async def swap(
        self, expected: str, revision: str, writes: int, document: bytes, term: str | None
    ) -> bool:
        self._revision, self._writes = revision, writes
        return True

    async def listen(self, changed: Callable[[], None]) -> None:
        await asyncio.Future()

    async def leave(self) -> None:
        pass


# Redis holds a script to `maxmemory` only at its first write, and always allows a deletion. These
# scripts store little, and a full Redis is emptied only by batches that can still run and end.
_DESPITE_MAXMEMORY = "redis.call('HDEL', KEYS[1], 'nothing')"

_BEAT = """
local pool, leases, reports = KEYS[1], KEYS[2], KEYS[3]
local me, report, known, announce, lease_ms, new_term = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZADD', leases, now + lease_ms, me)
redis.call('HSET', reports, me, report)
for _, dead in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now)) do
  redis.call('ZREM', leases, dead)
  redis.call('HDEL', reports, dead)
end
local revision, leader, term = unpack(redis.call('HMGET', pool, 'revision', 'leader', 'term'))
if not (leader and redis.call('ZSCORE', leases, leader)) then
  leader, term = me, new_term
  redis.call('HSET', pool, 'leader', leader, 'term', term)
end
if announce == '1' then redis.pcall('PUBLISH', pool, me) end
local document = revision and revision ~= known and redis.call('HGET', pool, 'document')
return {revision or '', document or '', redis.call('HVALS', reports), leader == me and term or '',
  redis.call('HGET', pool, 'writes') or 0}
"""

_SWAP = """
local me, expected, revision, writes, document, term = unpack(ARGV)
if (redis.call('HGET', KEYS[1], 'revision') or '') ~= expected then return 0 end
if term ~= '' and redis.call('HGET', KEYS[1], 'term') ~= term then return 0 end
redis.call('HSET', KEYS[1], 'revision', revision, 'writes', writes, 'document', document)
redis.pcall('PUBLISH', KEYS[1], me)
return 1
"""

_EXTEND = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if tonumber(redis.call('ZSCORE', KEYS[2], ARGV[1]) or 0) <= now then return 0 end
redis.call('ZADD', KEYS[2], now + ARGV[2], ARGV[1])
return 1
"""

_LEAVE = """
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('HDEL', KEYS[3], ARGV[1])
redis.pcall('PUBLISH', KEYS[1], ARGV[1])
"""


class RedisStore:
    """Leases run on Redis's clock, so the replicas' clocks need not agree."""

    def __init__(self, redis: Redis, namespace: str, replica: str, lease_s: float) -> None:
        self.lease_s = lease_s
        self._redis = redis
        self._replica = replica
        self._keys = [f"vigor:{{{namespace}}}:pool{part}" for part in ("", ":leases", ":reports")]
        self._scripts = {
            text: redis.register_script(_DESPITE_MAXMEMORY + text)
            for text in (_BEAT, _SWAP, _EXTEND, _LEAVE)
        }

    async def beat(self, report: bytes, known_revision: str, announce: bool) -> StoreSnapshot:
        """Renews this replica's lease, and makes it the leader if the leader's has run out."""
        revision, document, reports, term, writes = await self._run(
            _BEAT, report, known_revision, int(announce), int(self.lease_s * 1000), new_token()
        )
        return StoreSnapshot(
            revision.decode(), document, reports, term.decode() or None, int(writes)
        )

    async def swap(
        self, expected: str, revision: str, writes: int, document: bytes, term: str | None
    ) -> bool:
        """Stores the document, unless the revision is not `expected` or the `term` has ended."""
        return bool(await self._run(_SWAP, expected, revision, writes, document, term or ""))

    async def extend_lease(self) -> bool:
        """Renews this replica's lease and nothing else, unless it has run out."""
        return bool(await self._run(_EXTEND, int(self.lease_s * 1000)))

    async def listen(self, changed: Callable[[], None]) -> None:
        """Calls `changed` when another replica swaps or announces. Never returns."""

        def on_message(sender: bytes | None) -> None:
            if sender != self._replica.encode():
                changed()

        await redis_client.listen(self._redis, self._keys[0], on_message)

    async def leave(self) -> None:
        await self._run(_LEAVE)

    async def _run(self, script: str, *arguments: str | bytes | int) -> Any:
        with redis_client.translated(StoreUnavailable):
            return await self._scripts[script](self._keys, [self._replica, *arguments])
