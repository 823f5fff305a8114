"""Checks that a Redis can hold the journal. It reads INFO, since managed services forbid CONFIG."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError, ResponseError

from vigor_allocator.concurrency import in_background, peer_timeout
from vigor_allocator.redis_client import TIMEOUT_S
from vigor_proto import VigorError

ACL_RULES = "~vigor:* &vigor:* +@read +@write +@scripting +@pubsub +@connection +time +info"
_log = logging.getLogger(__name__)
_RETRY_S = 1.0
_JOURNAL_SHARE = 2 / 3  # The rest is for Redis's own overhead.
_NO_CLUSTER = (
    "Redis Cluster is not supported; use a Redis with cluster mode off, alone or behind Sentinel"
)
# What the real scripts need beyond plain commands: a channel, and a key that was not declared.
_PROBE = """
redis.call('TIME')
redis.call('DEL', KEYS[1] .. 'probe')
redis.call('PUBLISH', KEYS[1] .. 'probe', '')
"""


@dataclass
class RedisFindings:
    warnings: list[str] = field(default_factory=list)
    most_bytes: int | None = None
    """The largest journal that its `maxmemory` has room for."""


def findings_from(facts: Mapping[str, Any]) -> RedisFindings:
    """`facts` are the fields of INFO and CONFIG that could be read. Raises if it cannot serve."""
    if facts.get("cluster_enabled"):
        raise _refusal(_NO_CLUSTER)
    # Valkey calls the field `server_mode`.
    if "sentinel" in (facts.get("redis_mode"), facts.get("server_mode")):
        raise _refusal("this is a Sentinel; write redis+sentinel://HOST:PORT/NAME")
    if (version := str(facts.get("redis_version", ""))).partition(".")[0] in ("2", "3", "4"):
        raise _refusal(f"Redis {version} has no streams; use Redis 6 or later")
    findings = RedisFindings()
    maxmemory, policy = facts.get("maxmemory"), facts.get("maxmemory_policy", "")
    if maxmemory:
        findings.most_bytes = int(maxmemory * _JOURNAL_SHARE)
        if policy.startswith("allkeys"):
            raise _refusal(
                f"maxmemory-policy is {policy}, which would evict running batches and the "
                "policy; set it to noeviction"
            )
        if policy.startswith("volatile"):
            findings.warnings.append(
                f"maxmemory-policy is {policy}, so a finished batch may be evicted before it is "
                "read, and then has to run again; set it to noeviction"
            )
    if "redis_version" not in facts:
        findings.warnings.append("INFO is refused, so its settings cannot be checked")
    elif facts.get("aof_enabled") == 0:
        findings.warnings.append("appendonly is off, so a restart of Redis loses the open batches")
    elif (fsync := facts.get("appendfsync")) not in (None, "always"):
        findings.warnings.append(f"appendfsync is {fsync}, so a crash can lose the last writes")
    return findings


@contextlib.asynccontextmanager
async def checked(
    redis: Redis, namespace: str, limit_journal: Callable[[int], None]
) -> AsyncIterator[None]:
    """Checks Redis before the block, or else during it, as soon as it answers."""

    async def check() -> bool:
        try:
            findings = await _inspect(redis, f"vigor:{{{namespace}}}:")
        except AuthenticationError as error:
            raise _refusal(f"Redis refuses the user or the password: {error}") from None
        except (RedisError, OSError):
            return False
        for warning in findings.warnings:
            _log.warning("Redis: %s", warning)
        if findings.most_bytes:
            limit_journal(findings.most_bytes)
        return True

    async def check_later() -> None:
        while not await check():
            await asyncio.sleep(_RETRY_S)

    async with in_background(*[] if await check() else [check_later()]):
        yield


async def _inspect(redis: Redis, prefix: str) -> RedisFindings:
    facts: dict[str, Any] = {}
    with contextlib.suppress(ResponseError):
        facts |= await redis.info()
    with contextlib.suppress(ResponseError):
        facts["appendfsync"] = (await redis.config_get("appendfsync")).get("appendfsync")
    findings = findings_from(facts)
    try:
        await redis.register_script(_PROBE)([prefix])
        async with peer_timeout(TIMEOUT_S), redis.pubsub() as subscription:
            await subscription.subscribe(prefix + "probe")
            await subscription.get_message(timeout=None)
    except ResponseError as error:
        if refusal := _lasting_cause(error):
            raise _refusal(refusal) from None
        raise
    return findings


def _lasting_cause(error: ResponseError) -> str | None:
    """None for an error that passes, such as a replica's during a failover."""
    text = f"{type(error).__name__} {error}".lower()
    if "cluster" in text or "moved" in text:
        return _NO_CLUSTER
    if isinstance(error, NoPermissionError) or "acl" in text or "the user executing" in text:
        return f"its user lacks a right ({error}); grant {ACL_RULES}"
    if "unknown command" in text or "undeclared key" in text:
        return f"it must run Lua scripts that name their own keys, and pub/sub: {error}"
    return None


def _refusal(cause: str) -> VigorError:
    return VigorError(f"--redis: {cause}")
