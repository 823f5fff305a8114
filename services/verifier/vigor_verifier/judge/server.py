"""Calls the judge's OpenAI-compatible server: within a limit, and again after a brief failure."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import AsyncIterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from prometheus_client import CollectorRegistry, Counter

from vigor_proto.errors import first_line
from vigor_proto.limits import CLIENT_KEEP_ALIVE_S
from vigor_verifier.judge.messages import Messages
from vigor_verifier.judge.opinion import RESPONSE_FORMAT, UnreadableOpinion
from vigor_verifier.judge.settings import JudgeSettings

# An outage is reported after a few seconds, since the verifier's caller asks again anyway.
_TRIES_IN_AN_OUTAGE, _TRIES_WHEN_LIMITED = 4, 8
_FIRST_PAUSE_S = 0.25
_LONGEST_WAIT_S, _LONGEST_RETRY_AFTER_S = 60, 3600
_CONNECT_TIMEOUT_S = 10
_LARGEST_REPLY = 4 * 2**20
_FAULT_OF_THE_REQUEST = (400, 413, 422)
_FAULT_OF_THE_SETUP = (301, 302, 307, 308, 401, 403, 404, 405)


class JudgeUnavailable(Exception):
    """The server gave no answer, and may give one later."""


class JudgeMisconfigured(Exception):
    """The URL, the model or the key is wrong."""


class JudgeRefused(Exception):
    """The server will not take this request, as when it is longer than the model's context."""


class _TryAgain(Exception):
    def __init__(self, cause: str, tries: int = _TRIES_IN_AN_OUTAGE) -> None:
        super().__init__(cause)
        self.tries = tries


class JudgeServer:
    def __init__(self, settings: JudgeSettings, registry: CollectorRegistry) -> None:
        self._settings = settings
        base, mark, query = str(settings.judge_url).partition("?")
        base = base.rstrip("/").removesuffix("/chat/completions")
        self._url = f"{base}/chat/completions{mark}{query}"
        self._proxy = _proxy_for(self._url)
        self._key = settings.judge_api_key.get_secret_value() if settings.judge_api_key else ""
        self._semaphore = asyncio.Semaphore(settings.judge_concurrency)
        self._optional: dict[str, Any] = {"temperature": 0, "response_format": RESPONSE_FORMAT}
        """Fields that are sent until the server refuses them, as some models do."""
        self._paused_until = 0.0
        """A `Retry-After` holds back every call, since the limit is on all of them."""
        self._has_answered = False
        self._calls = Counter(
            "vigor_verifier_judge_calls", "Calls to the judge.", ["status"], registry=registry
        )

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=CLIENT_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(
                total=self._settings.judge_timeout_s, sock_connect=_CONNECT_TIMEOUT_S
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=headers,
            proxy=self._proxy,
        ) as self._http:
            yield

    async def answer(self, messages: Messages, *, greedy: bool) -> str:
        """The model's text. A call keeps its place while it waits to be made again."""
        async with self._semaphore:
            tries = 0
            while True:
                await self._wait_out_pause()
                try:
                    return await self._try(messages, greedy)
                except _TryAgain as failure:
                    if (tries := tries + 1) >= failure.tries:
                        raise JudgeUnavailable(str(failure)) from None
                await asyncio.sleep(_FIRST_PAUSE_S * 2**tries * random.uniform(0.25, 0.75))

    async def _wait_out_pause(self) -> None:
        give_up_at = time.monotonic() + _LONGEST_WAIT_S
        while (left_s := self._paused_until - time.monotonic()) > 0:
            if self._paused_until > give_up_at:
                raise JudgeUnavailable(f"it asked for no calls in the next {left_s:.0f} s")
            await asyncio.sleep(left_s)

    async def _try(self, messages: Messages, greedy: bool) -> str:
        optional = {k: v for k, v in self._optional.items() if greedy or k != "temperature"}
        options = self._settings.judge_options
        fields = {"model": self._settings.judge_model, **optional, **options, "messages": messages}
        status, headers, body = await self._post({k: v for k, v in fields.items() if v is not None})
        if status == 200:
            return self._text_in(body)
        said = body[:2000].decode(errors="replace")
        said = " ".join((said.replace(self._key, "***") if self._key else said).split())
        cause = f"it answered {status}: {said[:400]}"
        if status in _FAULT_OF_THE_REQUEST:
            blamed = said.replace("json_schema", "response_format")
            if not (refused := [name for name in optional if name in blamed]):
                raise JudgeRefused(cause)
            self._optional = {k: v for k, v in self._optional.items() if k not in refused}
            return await self._try(messages, greedy)
        # Once the server has answered, these come from a proxy while it is being replaced.
        if status in _FAULT_OF_THE_SETUP and not self._has_answered:
            raise JudgeMisconfigured(cause)
        self._paused_until = max(self._paused_until, time.monotonic() + retry_after_s(headers))
        raise _TryAgain(cause, _TRIES_WHEN_LIMITED if status == 429 else _TRIES_IN_AN_OUTAGE)

    async def _post(self, fields: dict[str, Any]) -> tuple[int, Mapping[str, str], bytes]:
        try:
            async with self._http.post(self._url, json=fields, allow_redirects=False) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _LARGEST_REPLY:
                        raise JudgeRefused(f"its answer is over {_LARGEST_REPLY >> 20} MB")
        except (aiohttp.ClientError, OSError) as error:
            self._calls.labels("none").inc()
            is_late = isinstance(error, TimeoutError)
            raise _TryAgain("it did not answer in time" if is_late else first_line(error)) from None
        self._calls.labels(str(response.status)).inc()
        return response.status, response.headers, bytes(body)

    def _text_in(self, body: bytes) -> str:
        try:
            choice = json.loads(body)["choices"][0]
            content = choice["message"].get("content")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            # Some gateways report an outage with the status 200.
            raise _TryAgain(f"its answer is not a chat completion: {body[:200]!r}") from None
        self._has_answered = True
        text = content if isinstance(content, str) else ""
        # A score in unfinished reasoning is only a draft, and no tag may mark it as reasoning.
        if choice.get("finish_reason") == "length" and not text.lstrip().startswith("{"):
            raise UnreadableOpinion("it was cut off; raise max_tokens in the judge's options")
        return text


def _proxy_for(url: str) -> str | None:
    """`HTTPS_PROXY`, for a hosted judge. A plain HTTP server is taken to be nearby."""
    parts = urlsplit(url)
    is_proxied = parts.scheme == "https" and not proxy_bypass(parts.netloc)
    return getproxies().get("https") if is_proxied else None


def retry_after_s(headers: Mapping[str, str]) -> float:
    """`Retry-After` is a number of seconds or a date. 0 if it is missing or neither."""
    value = headers.get("Retry-After", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return 0
    return min(seconds, _LONGEST_RETRY_AFTER_S) if seconds > 0 else 0
