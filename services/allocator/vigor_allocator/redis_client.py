"""The connection to Redis, which the journal and the pool's shared state both use."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from vigor_allocator.concurrency import peer_timeout, stop
from vigor_allocator.redis_sentinel import Address, Sentinels, parse_sentinel_url
from vigor_proto import VigorError

_log = logging.getLogger(__name__)
TIMEOUT_S = 10
_RESUBSCRIBE_S = 0.5
_PING_SUBSCRIPTION_S = 5
_ASK_SENTINELS_S = 0.5


def connect(url: str) -> "RedisClient":
    """Connects at the first command. With Sentinel, use it as a context manager."""
    try:
        if not (through := parse_sentinel_url(url)):
            return _client(url)
        sentinels = Sentinels(through.name, [_client(each) for each in through.sentinel_urls])
        return _client(through.primary_url, sentinels)
    except ValueError as error:
        raise VigorError(f"--redis: {error}") from None


def _client(url: str, sentinels: Sentinels | None = None) -> "RedisClient":
    # RESP2 needs no HELLO, which some proxies refuse. redis-py's own timeouts would count this
    # process's lag, so `RedisClient` has others.
    options: dict[str, Any] = {"protocol": 2, "max_connections": 64, **parse_url(url)}
    options |= {"timeout": None, "socket_timeout": None, "socket_connect_timeout": None}
    return RedisClient(_RedisConnections(**options), sentinels)


@contextlib.contextmanager
def translated(outage: type[Exception]) -> Iterator[None]:
    """Raises any failure to reach Redis as `outage`."""
    try:
        yield
    except (RedisError, OSError) as error:
        raise outage(f"Redis is unavailable: {str(error) or repr(error)}") from error


async def listen(redis: Redis, channel: str, on_message: Callable[[bytes | None], None]) -> None:
    """Passes on the channel's messages until cancelled, subscribing again after an outage.
    Each new subscription passes None, since messages may have been missed before it."""
    while True:
        with contextlib.suppress(RedisError, OSError):
            async with redis.pubsub() as subscription:
                async with peer_timeout(TIMEOUT_S):
                    await subscription.subscribe(channel)
                while True:
                    async with peer_timeout(_PING_SUBSCRIPTION_S + TIMEOUT_S):
                        if not (
                            message := await subscription.get_message(timeout=_PING_SUBSCRIPTION_S)
                        ):
                            # A machine that is lost closes no connection.
                            await subscription.ping()
                            message = await subscription.get_message(timeout=None)
                    if message and message["type"] != "pong":
                        on_message(message["data"] if message["type"] == "message" else None)
        await asyncio.sleep(_RESUBSCRIBE_S)


class RedisClient(Redis):
    """Follows the primary through a failover, whether its name moves or Sentinel says so."""

    def __init__(self, connections: "_RedisConnections", sentinels: Sentinels | None) -> None:
        super().__init__(connection_pool=connections)
        self.auto_close_connection_pool = True
        self._connections = connections
        self._sentinels = sentinels
        self._on_exit = contextlib.AsyncExitStack()
        if sentinels:
            connections.why_no_address = "no Sentinel has been asked yet"

    async def __aenter__(self) -> Self:
        if self._sentinels:
            self._on_exit.push_async_callback(self._sentinels.aclose)
            await self._follow(self._sentinels)
            following = asyncio.create_task(self._keep_following(self._sentinels))
            self._on_exit.push_async_callback(stop, [following])
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._on_exit.aclose()
        await self.aclose()

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        """One retry covers a connection that is left from before a restart or a failover."""
        execute: Callable[..., Awaitable[Any]] = super().execute_command
        try:
            async with peer_timeout(TIMEOUT_S):
                try:
                    return await execute(*args, **options)
                except RedisError as error:
                    if _is_from_a_replica(error):
                        await self._connections.drop_all()
                    elif not isinstance(error, exceptions.ConnectionError):
                        raise
                return await execute(*args, **options)
        except TimeoutError:
            # Each of the other connections to a lost machine would cost a timeout too.
            await self._connections.drop_all()
            raise exceptions.TimeoutError(f"it did not answer in {TIMEOUT_S} s") from None

    async def _keep_following(self, sentinels: Sentinels) -> None:
        # Not only after an error: the old primary takes writes until Sentinel has demoted it.
        while True:
            await asyncio.sleep(_ASK_SENTINELS_S)
            await self._follow(sentinels)

    async def _follow(self, sentinels: Sentinels) -> None:
        try:
            address = await sentinels.primary()
        except RedisError as error:
            # A primary that is known stays in use while the Sentinels are down.
            if self._connections.why_no_address:
                self._connections.why_no_address = str(error)
        else:
            await self._connections.point_at(address)


def _is_from_a_replica(error: RedisError) -> bool:
    # Redis 6 wraps the errors of a script's commands in one of its own.
    return isinstance(error, exceptions.ReadOnlyError) or "-READONLY" in str(error)


class _RedisConnections(BlockingConnectionPool):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.why_no_address: str | None = None
        self._address: Address | None = None
        self._made: list[Any] = []

    def make_connection(self) -> Any:
        self._made.append(super().make_connection())  # type: ignore[no-untyped-call]
        return self._made[-1]

    async def drop_all(self) -> None:
        for connection in list(self._made):
            with contextlib.suppress(RedisError, OSError):
                await connection.disconnect(nowait=True)

    async def point_at(self, address: Address) -> None:
        if address != self._address:
            _log.info("Sentinel names the primary %s:%d", *address)
            self._address, self.why_no_address = address, None
            self.connection_kwargs.update(address._asdict())
            for connection in self._made:
                connection.host, connection.port = address
            await self.drop_all()

    async def ensure_connection(self, connection: Any) -> None:
        """redis-py checks an idle connection with `asyncio.wait_for`, which on Python 3.11 drops
        a cancellation that arrives as the call ends. The task's owner would wait for ever."""
        if self.why_no_address:
            raise exceptions.ConnectionError(self.why_no_address)
        task = asyncio.current_task()
        assert task
        requests = task.cancelling()
        try:
            await super().ensure_connection(connection)
        finally:
            if task.cancelling() > requests:
                raise asyncio.CancelledError
