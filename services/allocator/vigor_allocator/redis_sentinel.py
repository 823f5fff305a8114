"""Finds Redis's primary by asking Sentinel.

redis-py's own Sentinel client asks only when it reconnects, and believes the first answer. After a
failover it would go on writing to the old primary, and those writes are lost.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from redis.asyncio import Redis
from redis.exceptions import RedisError

from vigor_allocator.concurrency import peer_timeout

_FORM = "redis+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...]/NAME[/DB]"
_DEFAULT_PORT = 26379
_TIMEOUT_S = 2


class Address(NamedTuple):
    host: str
    port: int


class SentinelUrl(NamedTuple):
    name: str
    sentinel_urls: list[str]
    primary_url: str
    """With everything but the address, which the Sentinels give."""


def parse_sentinel_url(url: str) -> SentinelUrl | None:
    """None if it is another kind of URL. Errors do not quote it, since it may hold passwords."""
    scheme, is_sentinel, rest = url.partition("+sentinel://")
    if not is_sentinel:
        return None
    # By hand, since `urlsplit` refuses a list of IPv6 addresses.
    rest, _, query = rest.partition("?")
    authority, _, path = rest.partition("/")
    login, _, hosts = authority.rpartition("@")
    name, _, database = path.partition("/")
    if not (name and all(hosts.split(",")) and (database or "0").isdecimal()):
        raise ValueError(f"a Sentinel URL has the form {_FORM}")
    options = dict(parse_qsl(query))
    own_login = ":".join(
        quote(options.pop(f"sentinel_{part}", ""), safe="") for part in ("username", "password")
    )
    query = urlencode(options)
    return SentinelUrl(
        unquote(name),
        [f"{scheme}://{own_login}@{_with_port(host)}?{query}" for host in hosts.split(",")],
        f"{scheme}://{login}@/{database or 0}?{query}",
    )


def _with_port(host: str) -> str:
    return host if ":" in host.rpartition("]")[2] else f"{host}:{_DEFAULT_PORT}"


class Sentinels:
    def __init__(self, name: str, clients: Sequence[Redis]) -> None:
        self._name = name
        self._clients = clients
        self._epoch = 0

    async def primary(self) -> Address:
        """By the newest configuration: a Sentinel that was cut off still names the old one."""
        answers = await asyncio.gather(*map(self._ask, self._clients))
        faults = [answer for answer in answers if isinstance(answer, str)]
        known = [answer for answer in answers if not isinstance(answer, str)]
        # If all answer with a lower epoch than before, they have been set up anew.
        if not known or (faults and max(known)[0] < self._epoch):
            raise RedisError(f"no Sentinel names the primary {self._name!r}: {faults[0]}")
        self._epoch, address = max(known)
        return address

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()

    async def _ask(self, client: Redis) -> tuple[int, Address] | str:
        """The configuration's epoch and its primary, or why there is no answer."""
        try:
            async with peer_timeout(_TIMEOUT_S):
                state = await client.execute_command("SENTINEL MASTER", self._name)
                # Unlike the state, this names the new primary as soon as it has been promoted.
                found = await client.execute_command("SENTINEL GET-MASTER-ADDR-BY-NAME", self._name)
        except (RedisError, OSError) as error:
            return str(error) or f"no answer in {_TIMEOUT_S} s"
        host, port = found
        return int(state["config-epoch"]), Address(host.decode(), int(port))
