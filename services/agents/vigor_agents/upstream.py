"""Calls to the allocator and the verifier, which outlast the loss of a replica."""

import asyncio
import logging
import random
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec
from pydantic import SecretStr

from vigor_proto.errors import VigorError
from vigor_proto.limits import CLIENT_KEEP_ALIVE_S

_log = logging.getLogger(__name__)
_TEMPORARY = (408, 429, 500, 502, 503, 504)
_LONGEST_PAUSE_S = 3.0
_CONNECT_TIMEOUT_S = 5.0


class Rejected(VigorError):
    """Asking again would not help."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status

    @property
    def is_attempt_lost(self) -> bool:
        """The episode or its batch has ended, or gone on to another attempt."""
        return self.status in (404, 409, 410)


class Upstream:
    """The replicas of one service. One is used until it fails, and then the next."""

    def __init__(self, name: str, urls: Sequence[str], key: SecretStr | None) -> None:
        self.failure: str | None = None
        """Why the latest request failed, until one succeeds."""
        self._name = name
        self._urls = [url.rstrip("/") for url in urls]
        self._current = random.randrange(len(urls)) if urls else 0
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key.get_secret_value()}"

    async def __aenter__(self) -> "Upstream":
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=CLIENT_KEEP_ALIVE_S)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @property
    def is_configured(self) -> bool:
        return bool(self._urls)

    async def post(self, path: str, body: bytes, silence_s: float) -> Any:
        """Tries until it has an answer, or is cancelled. Raises `Rejected`."""
        pause = 0.05
        while (reply := await self.try_post(path, body, silence_s)) is None:
            await asyncio.sleep(pause * random.uniform(1, 2))
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        return reply

    async def try_post(self, path: str, body: bytes, silence_s: float) -> Any:
        """The JSON reply, or None after a temporary failure. Raises `Rejected`."""
        used = self._current
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=silence_s)
        try:
            async with self._session.post(self._urls[used] + path, data=body, timeout=timeout) as r:
                status, content = r.status, await r.read()
            if status < 300:
                reply = {} if status == 204 else msgspec.json.decode(content)
                self.failure = None
                return reply
            cause = f"answered {status}: {_detail(content)}"
            if status not in _TEMPORARY:
                raise Rejected(status, _detail(content))
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            cause = f"did not answer: {str(error) or type(error).__name__}"
        if self.failure is None:
            _log.warning("the %s at %s %s", self._name, self._urls[used], cause)
        self.failure = f"the {self._name} at {self._urls[used]} {cause}"
        if used == self._current:
            self._current = (used + 1) % len(self._urls)
        return None


def _detail(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["detail"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content[:200].decode(errors="replace")
