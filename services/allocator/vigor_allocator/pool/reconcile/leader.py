"""The reconciler's loop: tend the engines until an operation may start, drain them, and load."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from vigor_allocator.concurrency import stop
from vigor_allocator.pool.engines.http import Connections
from vigor_allocator.pool.metrics import Metrics
from vigor_allocator.pool.reconcile.control import Lead
from vigor_allocator.pool.reconcile.discovery import discover
from vigor_allocator.pool.reconcile.health import Health
from vigor_allocator.pool.reconcile.operations import Loading
from vigor_allocator.pool.requests import unpin
from vigor_allocator.pool.shared.state import Operation, Outcome, State
from vigor_allocator.pool.shared.view import View
from vigor_allocator.pool.types import OpenBatches

_log = logging.getLogger(__name__)
_SWEEP_EVERY_S = 1.0


@contextlib.asynccontextmanager
async def alongside(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs loops for the length of a block. An error in one ends the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            try:
                yield
            finally:
                await stop(tasks)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


class Reconciler:
    def __init__(
        self, view: View, connections: Connections, batches: OpenBatches, metrics: Metrics
    ) -> None:
        self._view = view
        self._connections = connections
        self._batches = batches
        self._metrics = metrics

    async def run(self) -> None:
        view = self._view
        while True:
            await view.until(lambda: view.term)
            try:
                await self._serve_term(view.term or "")
            except Exception:
                # The journal may be unreachable. The next pass starts from the shared state.
                _log.exception("reconciling failed, and starts again")
                await asyncio.sleep(1)

    async def _serve_term(self, term: str) -> None:
        lead = Lead(self._view, term, self._connections)
        async with alongside(self._reconcile(lead), discover(lead)):
            await self._view.until(lambda: self._view.term != term)

    async def _reconcile(self, lead: Lead) -> None:
        health = Health(lead)
        while True:
            async with alongside(health.run()):
                operation = await self._next_operation(lead)
                with self._metrics.update_seconds.labels("draining").time():
                    await self._view.until(lambda: self._is_drained(lead.state))
            is_resumed = operation.phase == "loading"
            await lead.update(_start_loading)
            with self._metrics.update_seconds.labels("loading").time():
                outcome = await self._load(lead, operation, is_resumed)
            if operation.kind == "update":
                self._metrics.updates.labels("ok" if outcome.status == 200 else "failed").inc()
            _log.info(
                "%s: %s",
                operation.kind,
                outcome.detail or "done",
                extra={"version": lead.state.policy.version},
            )

    async def _load(self, lead: Lead, operation: Operation, is_resumed: bool) -> Outcome:
        try:
            return await Loading(lead, operation, is_resumed).run()
        except Exception as error:
            # Its caller is waiting. Health checks bring back whichever engines can serve.
            failure = Outcome(500, f"internal error ({type(error).__name__}); see the log")
            await lead.update(lambda state: _give_up(state, failure))
            raise

    def _is_drained(self, state: State) -> bool:
        return self._view.is_drained(state.members.keys() - state.in_state("ready").keys())

    async def _next_operation(self, lead: Lead) -> Operation:
        """Waits for the pinned batches, and closes the engines to new requests."""
        await self._view.until(lambda: lead.state.operation)
        began = time.monotonic()
        while not (operation := await lead.update(_start_draining)):
            if (waiting := lead.state.operation) and waiting.cancels_batches:
                await self._cancel_batches(lead, waiting)
            else:
                await self._sweep_pins(lead)
                await self._view.until(lambda: _may_drain(lead.state), _SWEEP_EVERY_S)
        self._metrics.update_seconds.labels("waiting").observe(time.monotonic() - began)
        return operation

    async def _cancel_batches(self, lead: Lead, operation: Operation) -> None:
        assert operation.weights is not None
        await self._batches.cancel_all(f"the new run {operation.weights.run!r} began")

        def change(state: State) -> None:
            if state.operation and state.operation.id == operation.id:
                state.operation.cancels_batches, state.pins = False, []

        await lead.update(change)

    async def _sweep_pins(self, lead: Lead) -> None:
        """An owner may have died between ending its batch and dropping the pin."""
        if ended := [id for id in lead.state.pins if not await self._batches.is_open(id)]:
            await lead.update(lambda state: unpin(state, *ended))


def _may_drain(state: State) -> bool:
    operation = state.operation
    if operation is None or operation.cancels_batches:
        return False
    is_waiting = operation.phase == "waiting" and operation.kind in ("update", "sleep")
    return not (is_waiting and state.pins) or state.is_stranded()


def _start_draining(state: State) -> Operation | None:
    operation = state.operation
    if operation is None or not _may_drain(state):
        return None
    if operation.phase == "waiting":
        operation.phase = "draining"
    if operation.kind in ("update", "sleep"):
        for member in state.in_state("ready", "asleep").values():
            member.move("updating")
    return operation


def _start_loading(state: State) -> None:
    if state.operation:
        state.operation.phase = "loading"


def _give_up(state: State, failure: Outcome) -> None:
    for member in state.in_state("updating").values():
        member.move("out", failure.detail)
    state.finish(failure)
