"""Requests that outlast a restart: retried with back-off, on the next replica."""

import copy
import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import httpx
from pydantic import BaseModel, ValidationError

from vigor_client._io import BlockingIo, Io
from vigor_client._retries import RetryBudget, RetrySettings
from vigor_client.errors import AllocatorError
from vigor_proto.errors import Problem
from vigor_proto.limits import CLIENT_KEEP_ALIVE_S, MAX_DEADLINE_S

_CONNECT_TIMEOUT_S = 5.0
_PARSED_BYTES_PER_S = 2**20
_MOST_DOUBLINGS = 4
_SHORTEST_SILENCE_S = 3  # An idle stream gets a ping every 2 s.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

Body = BaseModel | bytes | None


class Connection:
    def __init__(
        self,
        make_io: Callable[..., Io],
        url: str | Sequence[str],
        api_key: str | None,
        settings: RetrySettings,
    ) -> None:
        self._urls = [_base_url(each) for each in ([url] if isinstance(url, str) else url)]
        if not self._urls:
            raise AllocatorError("give at least one allocator URL")
        if not settings.silence_s >= _SHORTEST_SILENCE_S:
            raise AllocatorError(f"silence_s must be at least {_SHORTEST_SILENCE_S}")
        self._settings = settings
        self._headers = {"content-type": "application/json"}
        if key := api_key or os.environ.get("VIGOR_API_KEY"):
            self._headers["authorization"] = f"Bearer {key}"
        self._url = self._urls[0]
        self.io = self._open_io(make_io)

    def _open_io(self, make_io: Callable[..., Io]) -> Io:
        return make_io(
            limits=httpx.Limits(max_connections=1024, keepalive_expiry=CLIENT_KEEP_ALIVE_S),
            # A cluster's HTTP_PROXY cannot reach this machine's own ports.
            trust_env=any(httpx.URL(each).host not in _LOOPBACK for each in self._urls),
        )

    def for_thread(self) -> Self:
        """A blocking twin that tries each call once, for a thread that repeats its calls anyway."""
        twin = copy.copy(self)
        twin._settings = RetrySettings(0, _CONNECT_TIMEOUT_S, on_wait=lambda _: None)
        twin.io = self._open_io(BlockingIo)
        return twin

    def retry_budget(self, subject: str) -> RetryBudget:
        """`subject` completes "waited 30 s for"."""
        return RetryBudget(self.io, self._settings, subject)

    async def call(self, method: str, path: str, body: Body = None, takes_s: float = 0) -> Any:
        """The JSON reply. Every route is idempotent, so a lost reply is asked for again.

        `takes_s` is how long a healthy allocator may wait before it answers.
        """
        settings = replace(self._settings, silence_s=self._settings.silence_s + takes_s)
        retries = RetryBudget(self.io, settings, f"{method} {path}")
        return (await self._exchange(method, path, _encoded(body), retries))[1]

    async def call_briefly(self, method: str, path: str) -> None:
        """For cleaning up, which must not hold up a program that is stopping."""
        settings = replace(self._settings, patience_s=1, silence_s=5, on_wait=lambda _: None)
        await self._exchange(method, path, b"", RetryBudget(self.io, settings, path))

    async def call_until_done(self, method: str, path: str, body: Body, subject: str) -> Any:
        """For work that may take hours. The allocator answers 202 every few seconds meanwhile,
        so that a frozen replica is noticed, and the key makes the repeats one operation."""
        wait_s = int(self._settings.silence_s / 3)
        headers = {"prefer": f"wait={wait_s}", "idempotency-key": uuid.uuid4().hex}
        content, retries = _encoded(body), self.retry_budget(subject)
        while True:
            status, reply = await self._exchange(method, path, content, retries, headers)
            if status != 202:
                return reply
            # An update may wait for a pinned batch, but no batch lasts longer than this.
            if retries.waited_s > MAX_DEADLINE_S:
                raise AllocatorError(f"waited a week for {subject}: {reply['waiting_for']}")
            retries.note_pending(reply["waiting_for"])

    async def open(
        self,
        method: str,
        path: str,
        content: bytes,
        retries: RetryBudget,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[str, httpx.Response]:
        """The replica that answered, and its successful response, whose body is still unread."""
        while True:
            url = self._url
            request = httpx.Request(
                method,
                url + path,
                content=content,
                headers={**self._headers, **(headers or {})},
                extensions={"timeout": self._timeout(content, retries).as_dict()},
            )
            try:
                response = await self.io.open(request)
                if response.is_success:
                    return url, response
                problem, is_temporary = _problem(response, await self._read(response))
            except httpx.TransportError as error:
                await self.retry_after(error, retries, url)
                continue
            refusal = AllocatorError(
                f"the allocator at {url} answered {problem.status}: {problem.detail}", problem
            )
            if not is_temporary:
                raise refusal
            self._move_on_from(url)
            asked = response.headers.get("retry-after", "")
            await retries.wait_or_raise(refusal, int(asked) if asked.isdecimal() else 0)

    async def retry_after(self, error: Exception, retries: RetryBudget, url: str) -> None:
        self._move_on_from(url)
        cause = str(error) or type(error).__name__
        if isinstance(error, httpx.TimeoutException):
            retries.timeouts += 1
            cause = "it does not answer"
        await retries.wait_or_raise(AllocatorError(f"cannot reach the allocator at {url}: {cause}"))

    async def _exchange(
        self,
        method: str,
        path: str,
        content: bytes,
        retries: RetryBudget,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[int, Any]:
        while True:
            url, response = await self.open(method, path, content, retries, headers)
            try:
                return response.status_code, json.loads(await self._read(response) or "null")
            except httpx.TransportError as error:
                await self.retry_after(error, retries, url)
            except ValueError:
                raise AllocatorError(f"{url} is not an allocator: no JSON at {path}") from None

    def _timeout(self, content: bytes, retries: RetryBudget) -> httpx.Timeout:
        """Doubled each time that every replica has been silent, since they may only be busy."""
        doublings = min(retries.timeouts // len(self._urls), _MOST_DOUBLINGS)
        seconds = (retries.settings.silence_s + len(content) / _PARSED_BYTES_PER_S) * 2**doublings
        return httpx.Timeout(seconds, connect=_CONNECT_TIMEOUT_S)

    def _move_on_from(self, url: str) -> None:
        """Uses the next replica from now on, unless another thread has moved on already."""
        if url == self._url:
            self._url = self._urls[(self._urls.index(url) + 1) % len(self._urls)]

    async def _read(self, response: httpx.Response) -> bytes:
        try:
            return b"".join([chunk async for chunk in self.io.chunks(response)])
        finally:
            await self.io.release(response)


def _encoded(body: Body) -> bytes:
    return body.model_dump_json().encode() if isinstance(body, BaseModel) else body or b""


def _base_url(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise AllocatorError(f"{url!r} is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise AllocatorError(f"{url!r} is not a URL such as http://127.0.0.1:8700")
    return url.rstrip("/")


def _problem(response: httpx.Response, body: bytes) -> tuple[Problem, bool]:
    """The refusal, and whether asking again may help."""
    status = response.status_code
    try:
        return Problem.model_validate_json(body), status in (429, 503)
    except ValidationError:
        # The page of a proxy or of the web server, and not the allocator's own verdict.
        detail = body[:200].decode(errors="replace")
        problem = Problem(title=response.reason_phrase, status=status, detail=detail)
        return problem, status in (429, 500, 502, 503, 504)
