"""HTTP connections to engines. Every failure is raised as an `EngineFault`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from vigor_allocator.concurrency import peer_timeout
from vigor_allocator.pool.engines.faults import EngineFault, http_fault
from vigor_allocator.pool.settings import PoolSettings
from vigor_proto.limits import CLIENT_KEEP_ALIVE_S

T = TypeVar("T")
_CONNECT_TIMEOUT_S = 30
_PING_EVERY_S = 2
_MAX_REPLY_BYTES = 256 * 2**20
_MESSAGE_KEYS = ("error", "message", "detail", "error_message")


def decode(reply: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(reply, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EngineFault("malformed", f"malformed reply: {error}") from None


def _error_message(reply: bytes) -> str:
    text = reply[:65_536].decode(errors="replace")
    try:
        found = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text.strip()
    while isinstance(found, dict):
        found = next(filter(None, map(found.get, _MESSAGE_KEYS)), None)
    return found if isinstance(found, str) else text


async def if_served(call: Awaitable[T]) -> T | None:
    """None if the server, or a proxy before it, lacks the route."""
    try:
        return await call
    except EngineFault as fault:
        if fault.status in (404, 405, 501):
            return None
        raise


class Connections:
    """The connection pools that all engines share."""

    kept: aiohttp.ClientSession
    fresh: aiohttp.ClientSession
    """For calls that must not be repeated, and so must not meet a socket that is closing."""

    def __init__(self, settings: PoolSettings) -> None:
        self.settings = settings
        self._endpoints: WeakValueDictionary[str, Endpoint] = WeakValueDictionary()

    def to(self, url: str) -> "Endpoint":
        """An engine has one `Endpoint`, which remembers whether it asked for a key."""
        return self._endpoints.setdefault(url, Endpoint(url, self))

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with (
            _session(keepalive_timeout=CLIENT_KEEP_ALIVE_S) as self.kept,
            _session(force_close=True) as self.fresh,
        ):
            yield


def _session(**connector: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # The pool bounds requests for each engine; aiohttp's own limit would cap all at 100.
        connector=aiohttp.TCPConnector(limit=0, **connector),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "User-Agent"),
    )


class Endpoint:
    """One engine's address."""

    def __init__(self, url: str, connections: Connections) -> None:
        self.url = url
        self._connections = connections
        self._settings = settings = connections.settings
        self._headers = {"Content-Type": "application/json"}
        # The built-in engine shares the allocator's key. Others only get it if they ask for one.
        self._headers_with_key = None
        if key := settings.engine_api_key or settings.api_key:
            self._headers_with_key = self._headers | {
                "Authorization": f"Bearer {key.get_secret_value()}"
            }
            if settings.engine_api_key:
                self._headers = self._headers_with_key

    async def generate(self, path: str, body: Any) -> bytes:
        """Has no timeout of its own. Cancelling it closes the socket."""
        return await self._send(self._connections.kept, path, msgspec.json.encode(body))

    async def ask(self, path: str, body: Any = None) -> bytes:
        """A quick call that changes nothing: a GET, unless it has a body."""
        data = None if body is None else msgspec.json.encode(body)
        timeout = self._settings.engine_health_timeout_s
        return await self._timed(self._connections.kept, path, data, timeout)

    async def command(self, path: str, body: Any = None) -> bytes:
        """A call that may take minutes. It is given up early if the server stops answering."""
        data = b"" if body is None else msgspec.json.encode(body)
        timeout = self._settings.engine_load_timeout_s
        call = asyncio.create_task(self._timed(self._connections.fresh, path, data, timeout))
        try:
            while not (await asyncio.wait([call], timeout=_PING_EVERY_S))[0]:
                await self.ping()
            return call.result()
        finally:
            if not call.cancel():
                call.exception()  # Or asyncio would log it as never retrieved.

    async def ping(self, timeout_s: float | None = None) -> None:
        """Reaches only the web server, which answers while its workers are busy loading."""
        timeout_s = timeout_s or self._settings.engine_health_timeout_s
        await self._timed(self._connections.kept, "/v1/models", None, timeout_s)

    async def _timed(
        self, session: aiohttp.ClientSession, path: str, data: bytes | None, timeout: float
    ) -> bytes:
        try:
            async with peer_timeout(timeout):
                return await self._send(session, path, data)
        except TimeoutError:
            raise EngineFault("timeout", f"{path} did not answer in {timeout:g} s") from None

    async def _send(self, session: aiohttp.ClientSession, path: str, data: bytes | None) -> bytes:
        method, headers = "GET" if data is None else "POST", self._headers
        try:
            async with session.request(
                method, self.url + path, data=data, headers=headers, allow_redirects=False
            ) as response:
                if (response.content_length or 0) > _MAX_REPLY_BYTES:
                    raise EngineFault("malformed", f"{path} answered with over 256 MB")
                reply = await response.read()
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise EngineFault("unreachable", f"no answer: {str(error) or repr(error)}") from None
        if response.status == 200:
            return reply
        if response.status == 401 and self._headers_with_key not in (None, headers):
            self._headers = self._headers_with_key or headers
            return await self._send(session, path, data)
        raise http_fault(path, response.status, _error_message(reply)[:500])
