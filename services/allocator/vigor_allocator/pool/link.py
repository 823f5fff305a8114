"""This replica's requests on one engine.

An engine that restarts goes back to its launch weights without a word. So a reply counts only once
the engine's label (see `engines/loaded.py`) has shown that the expected weights wrote it.

A request can be cut short in two ways. To *interrupt* it is to have the engine abort it, and
answer with the tokens so far. To *abandon* it is to close its connection, which loses them.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from vigor_allocator.concurrency import wait_at_most
from vigor_allocator.pool.backoff import Breaker
from vigor_allocator.pool.engines.api import EngineApi, new_request_id
from vigor_allocator.pool.engines.detect import api_for
from vigor_allocator.pool.engines.faults import EngineFault
from vigor_allocator.pool.engines.http import Connections
from vigor_allocator.pool.engines.sampling import GenerationRequest, Piece
from vigor_allocator.pool.shared.state import EngineRecord
from vigor_allocator.pool.shared.view import PoolView

_log = logging.getLogger(__name__)
# A reply waits for others to share its label check, for a small part of the time that it took.
_CHECK_WAIT_SHARE = 0.02
_SHORTEST_CHECK_WAIT_S, _LONGEST_CHECK_WAIT_S = 0.01, 0.25
_LABEL_TRIES = 3
_FIRST_ABORT_PAUSE_S, _LONGEST_ABORT_PAUSE_S = 0.05, 0.5
LEAVING_S = 5.0
"""How long an engine that is removed has to hand back its interrupted requests."""

_LabelCheck = asyncio.Task[EngineFault | None]


class Link:
    engine: EngineRecord
    api: EngineApi

    def __init__(
        self,
        engine: EngineRecord,
        connections: Connections,
        view: PoolView,
        on_release: Callable[[], None],
    ) -> None:
        self.breaker = Breaker()
        self.generating: set[Hashable] = set()
        """The jobs that hold one of the engine's places."""
        self.open: dict[asyncio.Timeout, float] = {}
        """The requests that are generating or await a label check, and when each began."""
        self._abandoned: dict[asyncio.Timeout, EngineFault] = {}
        self._interruptible: dict[Hashable, str] = {}
        """The request id of each generating job that may be interrupted."""
        self._kept_on_leaving: set[asyncio.Timeout] = set()
        self._to_abort: set[str] = set()
        self._aborting: asyncio.Task[None] | None = None
        self._endpoint = connections.to(engine.url)
        self._view = view
        self._on_release = on_release
        self._all_replied = asyncio.Event()
        self._checking = asyncio.Lock()
        self._checks: set[_LabelCheck] = set()
        self._check_before: _LabelCheck | None = None
        self._check_after: _LabelCheck | None = None
        self._take(engine)

    async def generate(
        self, job: Hashable, request: GenerationRequest, seed: int, *, is_interruptible: bool
    ) -> Piece:
        """One try, for a job in `generating`, which it releases. Raises `EngineFault`."""
        # An open request would have shown a restart. Without one, check before sending any.
        if not self.open or self._check_before is None:
            self._check_before = self._start_check(self._wrong_label(tries=1))
        check, deadline = self._check_before, asyncio.timeout(None)
        self.open[deadline] = began = time.monotonic()
        request_id = new_request_id()
        if is_interruptible:
            self._interruptible[job] = request_id
            self._kept_on_leaving.add(deadline)
        try:
            async with deadline:
                await _passed(check)
                piece = await self.api.generate(request, seed, self._weights, request_id)
                if piece.ending == "abort" and request_id not in self._to_abort:
                    raise EngineFault("aborted", "the generation ended with 'abort'")
                self.release(job)
                if not (self.api.replies_name_label and self._view.is_fresh):
                    await self._confirm_reply(took_s=time.monotonic() - began)
            if not (fault := self._abandoned.get(deadline)):
                return piece
        except TimeoutError:
            fault = self._abandoned[deadline]
        except EngineFault as error:
            fault = error
        finally:
            self.release(job)
            del self.open[deadline]
            self._abandoned.pop(deadline, None)
            self._kept_on_leaving.discard(deadline)
            if not self.open and self.engine.state != "ready":
                self._view.announce()  # An update may be waiting for the engine to drain.
        if fault.may_be_restart and self._check_before and self._check_before.done():
            self._check_before = None
        raise fault

    def release(self, job: Hashable) -> None:
        if job in self.generating:
            self.generating.remove(job)
            self._to_abort.discard(self._interruptible.pop(job, ""))
            if not self.generating:
                self._all_replied.set()
            self._on_release()

    def follow(self, engine: EngineRecord, lapsed: bool) -> None:
        if engine.epoch == self.engine.epoch:
            return
        # An update waits for running requests, but only for those of replicas known to be alive.
        if lapsed or engine.state != "updating":
            self.abandon(engine.reason or f"it became {engine.state}")
        else:
            self.interrupt(self._interruptible)
        self._take(engine)

    def leave(self) -> None:
        """The engine was removed. The caller is to `abandon` what is open after `LEAVING_S`."""
        self.engine = replace(self.engine, state="out")
        self.interrupt(self._interruptible)
        for deadline in self.open.keys() - self._kept_on_leaving:
            self._abandon(deadline, EngineFault("unreachable", "it left the pool"))

    def interrupt(self, jobs: Iterable[Hashable]) -> None:
        """Passes over the jobs that are not generating here, or may not be interrupted."""
        self._to_abort.update(filter(None, map(self._interruptible.get, jobs)))
        if self._to_abort and self._aborting is None:
            self._aborting = asyncio.create_task(self._abort_until_answered())

    async def _abort_until_answered(self) -> None:
        """An abort can overtake its request. On an engine that takes none, requests run on."""
        pause_s, has_warned = _FIRST_ABORT_PAUSE_S, False
        while self._to_abort:
            try:
                await self.api.abort(list(self._to_abort))
            except EngineFault as fault:
                if not has_warned:
                    extra = {"engine": self.engine.url}
                    _log.warning("cannot interrupt rollouts: %s", fault, extra=extra)
                has_warned = True
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_ABORT_PAUSE_S)
        self._aborting = None

    def abandon(self, reason: str) -> None:
        """Fails every open request, so that it is tried again."""
        for deadline in self.open:
            self._abandon(deadline, EngineFault("unreachable", reason))
        for task in filter(None, [*self._checks, self._aborting]):
            task.cancel()
        self._aborting = None
        self._check_before = self._check_after = None

    def expire(self, timeout_s: float) -> None:
        """Called now and then, which is cheaper than a timer for each request."""
        cutoff = time.monotonic() - timeout_s
        for deadline in takewhile(lambda each: self.open[each] < cutoff, self.open):
            self._abandon(deadline, EngineFault("timeout", f"no reply in {timeout_s:g} s"))

    def _abandon(self, deadline: asyncio.Timeout, fault: EngineFault) -> None:
        if self._abandoned.setdefault(deadline, fault) is fault:
            deadline.reschedule(0)

    def _take(self, engine: EngineRecord) -> None:
        self.engine = engine
        if engine.state == "ready":
            assert engine.info is not None and engine.weights is not None
            self.api = api_for(self._endpoint, engine.info)
            self._weights = engine.weights
            self.breaker = Breaker()

    async def _confirm_reply(self, took_s: float) -> None:
        """Waits for a label check that begins after the reply came. Many replies share one."""
        if self._check_after is None:
            self._check_after = self._start_check(self._check_soon(took_s * _CHECK_WAIT_SHARE))
        await _passed(self._check_after)

    async def _check_soon(self, wait_s: float) -> EngineFault | None:
        async with self._checking:
            if self.generating:
                self._all_replied.clear()
                wait_s = min(max(wait_s, _SHORTEST_CHECK_WAIT_S), _LONGEST_CHECK_WAIT_S)
                await wait_at_most(self._all_replied, wait_s)
            self._check_after = None  # Replies from now on need a later check.
            fault = await self._wrong_label(_LABEL_TRIES)
            # While out of touch, this replica may have missed a restart and the reload after it.
            await self._view.until(lambda: self._view.is_fresh)
            return fault

    async def _wrong_label(self, tries: int) -> EngineFault | None:
        try:
            label = await self.api.label()
        except EngineFault as fault:
            if tries > 1:
                return await self._wrong_label(tries - 1)
            return EngineFault("unreachable", str(fault))  # No status here blames the prompts.
        if label == self._weights.label:
            return None
        return EngineFault("stale", f"it holds weights {label!r}, not {self._weights.label!r}")

    def _start_check(self, check: Coroutine[Any, Any, EngineFault | None]) -> _LabelCheck:
        self._checks.add(task := asyncio.create_task(check))
        task.add_done_callback(self._checks.discard)
        return task


async def _passed(check: _LabelCheck) -> None:
    # Shielded, since other requests wait for the same check. Each raises its own copy of a fault.
    if fault := check.result() if check.done() else await asyncio.shield(check):
        raise EngineFault(fault.cause, str(fault))
