"""The replica's verifiers: which one gets a call, and what its answer or its silence means."""

import asyncio
import contextlib
import io
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import aiohttp
import msgspec
from pydantic import ValidationError

from vigor_allocator.concurrency import peer_timeout
from vigor_allocator.journal.store import Journal, JournalUnavailable
from vigor_allocator.metrics import BatchMetrics
from vigor_allocator.pool.backoff import backoff_s
from vigor_allocator.settings import Settings
from vigor_proto import Verdict, VigorError
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.limits import CLIENT_KEEP_ALIVE_S
from vigor_proto.verify import VerifyReply

_log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 2.0
_HEALTH_EVERY_S, _HEALTH_TIMEOUT_S = 1.0, 5.0
_UPLOAD_TRIES, _UPLOAD_POLL_S = 8, 0.05
_PAID_CALLS_FACTOR = 8
_FAULT_OF_THE_REQUEST = (400, 413, 422)
_FAULT_OF_THE_SETUP = (401, 403, 404, 405)


class Item(msgspec.Struct, omit_defaults=True):
    """A `VerifyItem` whose task and prompt are JSON already."""

    task: msgspec.Raw
    completions: list[str]
    prompt: msgspec.Raw
    finish_reasons: list[str]
    token_counts: list[int] | None = None
    agent_rewards: list[float | dict[str, float] | None] | None = None


class _ErrorReply(msgspec.Struct):
    detail: str = ""
    missing_test_sets: list[str] | None = None


class VerifierFailed(Exception):
    """Nothing was judged, and another try may work."""

    def __init__(self, url: str, detail: str) -> None:
        super().__init__(f"the verifier {url}: {detail}")
        self.url, self.detail = url, detail


class _AuthOrRouteError(VerifierFailed):
    """The key or the URL is wrong, or a proxy says so while a verifier is being replaced."""


class Refused(VerifierFailed):
    """A verifier would not take this request. A part of it may be at fault."""


@dataclass(eq=False)
class _VerifierState:
    url: str
    calls: dict[asyncio.Timeout, float] = field(default_factory=dict)
    """The calls in flight, oldest first, and when each began."""
    uploading: set[str] = field(default_factory=set)
    used_at: float = 0
    failures: int = 0
    rests_until: float = 0
    is_silent: bool = False
    denies_access: bool = False

    def has_call_before(self, moment: float) -> bool:
        return next(iter(self.calls.values()), moment) < moment


class Verifiers:
    def __init__(self, settings: Settings, journal: Journal, metrics: BatchMetrics) -> None:
        self._verifiers = [_VerifierState(url) for url in settings.verifier]
        self._timeout_s = settings.verifier_timeout_s
        self._journal = journal
        self._metrics = metrics
        self._headers = {"Content-Type": "application/json"}
        if settings.api_key:
            self._headers["Authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        calls = settings.verifier_concurrency * max(1, len(self._verifiers))
        self.semaphore = asyncio.Semaphore(calls)
        """Held by the caller for the length of each call."""
        self.paid_semaphore = asyncio.Semaphore(calls * _PAID_CALLS_FACTOR)
        """In its place for a call that waits for the judge or an async function, not for a CPU."""
        self.urls = frozenset(settings.verifier)

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=CLIENT_KEEP_ALIVE_S),
            # aiohttp's timeouts would count this process's lag. `watch` ends a call that hangs.
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers,
        ) as self._http:
            yield

    async def verify(self, items: Sequence[Item], avoid: str | None) -> tuple[str, list[Verdict]]:
        """One try, on the least busy verifier: its URL, and a verdict for each completion."""
        if not self._verifiers:
            raise VigorError("this allocator has no verifier; start it with --verifier URL")
        verifier = await self._choose(avoid)
        try:
            verdicts = await self._timed_call(verifier, items)
        except Refused:
            raise
        except VerifierFailed as error:
            self._back_off(verifier, error.detail)
            verifier.denies_access = isinstance(error, _AuthOrRouteError)
            if all(each.denies_access for each in self._verifiers):
                raise VigorError(str(error)) from None
            raise
        verifier.failures, verifier.denies_access = 0, False
        return verifier.url, verdicts

    async def watch(self) -> None:
        """A slow verdict is normal, so only a failed health check gives up on a call early."""
        while True:
            await asyncio.sleep(_HEALTH_EVERY_S)
            slow = time.monotonic() - _HEALTH_EVERY_S
            suspects = [x for x in self._verifiers if x.is_silent or x.has_call_before(slow)]
            await asyncio.gather(*map(self._check_health, suspects))

    async def _check_health(self, verifier: _VerifierState) -> None:
        # Only silence counts: one that is shutting down refuses connections, but ends its calls.
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with peer_timeout(_HEALTH_TIMEOUT_S) as check:
                await self._send("GET", f"{verifier.url}/healthz", None)
        verifier.is_silent = check.expired()
        for call in verifier.calls if verifier.is_silent else ():
            if not call.expired():
                call.reschedule(0)

    async def _choose(self, avoid: str | None) -> _VerifierState:
        while True:
            now = time.monotonic()
            answering = [e for e in self._verifiers if not e.is_silent] or self._verifiers
            if rested := [e for e in answering if e.rests_until <= now]:
                verifier = min(rested, key=lambda e: (e.url == avoid, len(e.calls), e.used_at))
                verifier.used_at = now
                return verifier
            await asyncio.sleep(min(e.rests_until for e in answering) - now)

    def _back_off(self, verifier: _VerifierState, cause: str) -> None:
        self._metrics.verifier_failures.inc()
        # Calls that fail together are one failure.
        if verifier.rests_until <= (now := time.monotonic()):
            verifier.failures += 1
            verifier.rests_until = now + backoff_s(verifier.failures + 1, _LONGEST_BACKOFF_S)
            _log.warning("a verifier failed", extra={"verifier": verifier.url, "cause": cause})

    async def _timed_call(self, verifier: _VerifierState, items: Sequence[Item]) -> list[Verdict]:
        try:
            async with peer_timeout(self._timeout_s) as call:
                verifier.calls[call] = began = time.monotonic()
                try:
                    reply = await self._call(verifier, msgspec.json.encode({"items": items}))
                finally:
                    del verifier.calls[call]
            results = VerifyReply.model_validate_json(reply).results
        except TimeoutError:
            raise VerifierFailed(verifier.url, "it did not answer in time") from None
        except ValidationError as error:
            faults = describe_faults(field_faults(error.errors(include_input=False)))
            raise VerifierFailed(verifier.url, f"its reply is malformed: {faults}") from None
        except (aiohttp.ClientError, OSError, ValueError, JournalUnavailable) as error:
            raise VerifierFailed(verifier.url, str(error) or type(error).__name__) from None
        if [len(row) for row in results] != [len(item.completions) for item in items]:
            raise VerifierFailed(verifier.url, "it did not give one result for each completion")
        self._metrics.verify_time.observe(time.monotonic() - began)
        return [verdict for row in results for verdict in row]

    async def _call(self, verifier: _VerifierState, body: bytes) -> bytes:
        url = f"{verifier.url}/v1/verify"
        # Behind a load balancer, the upload and the next try may reach different verifiers.
        for _ in range(_UPLOAD_TRIES):
            status, reply = await self._send("POST", url, body)
            if status != 409 or not (missing := _error_reply(reply).missing_test_sets):
                break
            for sha256 in missing:
                await self._upload(verifier, sha256)
        _require_success(verifier.url, status, reply)
        return reply

    async def _upload(self, verifier: _VerifierState, sha256: str) -> None:
        if sha256 in verifier.uploading:
            while sha256 in verifier.uploading:
                await asyncio.sleep(_UPLOAD_POLL_S)
            return
        verifier.uploading.add(sha256)
        try:
            if (body := await self._journal.test_set(sha256)) is None:
                detail = f"it needs the test set {sha256}, which the journal lacks"
                raise VerifierFailed(verifier.url, detail)
            url = f"{verifier.url}/v1/test-sets/{sha256}"
            _require_success(verifier.url, *await self._send("PUT", url, io.BytesIO(body)))
        finally:
            verifier.uploading.remove(sha256)

    async def _send(
        self, method: str, url: str, body: bytes | io.BytesIO | None
    ) -> tuple[int, bytes]:
        async with self._http.request(method, url, data=body, allow_redirects=False) as response:
            return response.status, await response.read()


def _error_reply(reply: bytes) -> _ErrorReply:
    try:
        return msgspec.json.decode(reply, type=_ErrorReply)
    except ValueError:
        return _ErrorReply(reply.decode(errors="replace"))


def _require_success(url: str, status: int, reply: bytes) -> None:
    if status // 100 == 2:
        return
    answer = f"answered {status}: {_error_reply(reply).detail[:500]}"
    if status in _FAULT_OF_THE_REQUEST:
        raise Refused(url, answer)
    kind = _AuthOrRouteError if status in _FAULT_OF_THE_SETUP else VerifierFailed
    raise kind(url, f"it {answer}")
