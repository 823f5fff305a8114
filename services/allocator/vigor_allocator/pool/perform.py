"""Proposes an operation for an HTTP caller, and waits for its outcome.

An operation can take hours, and a caller that waited in one request could not tell a slow one from
a frozen replica. So with `Prefer: wait=SECONDS` the answer is 202 after that time, and the caller
repeats its request. `Idempotency-Key` makes the repeats one operation, on any replica.
"""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Header, Request, Response
from fastapi.responses import JSONResponse
from msgspec.structs import replace
from pydantic import BaseModel

from vigor_allocator.pool import requests
from vigor_allocator.pool.shared.state import Operation, OperationOutcome, PoolState
from vigor_allocator.pool.shared.store import StoreUnavailable
from vigor_allocator.pool.shared.view import PoolView
from vigor_service.callers import while_connected
from vigor_service.problems import ProblemError

T = TypeVar("T")
_WAIT = re.compile(r"\bwait\s*=\s*(\d{1,9})\b", re.IGNORECASE)
_PHASES = {
    "waiting": "pinned batches have to end first",
    "draining": "running rollouts have to end first",
    "loading": "the engines are working on it",
}


class StillPending(BaseModel):
    """The time given in `Prefer` has passed. Send the same request again."""

    waiting_for: str


@dataclass
class OperationRequest:
    request: Request
    prefer: Annotated[str, Header(description="`wait=SECONDS`: answer 202 after that long.")] = ""
    idempotency_key: Annotated[
        str, Header(description="The same in each repeat, so that the work is done once.")
    ] = ""


async def update_or_503(view: PoolView, change: Callable[[PoolState], T]) -> T:
    try:
        return await view.update(change)
    except StoreUnavailable as error:
        raise ProblemError(503, str(error), retry_after_s=1) from None


async def perform(view: PoolView, wanted: Operation, asked: OperationRequest) -> Response | None:
    """Returns None once the operation has succeeded, or the 202 if it is still pending."""
    body, wait = await asked.request.body(), _WAIT.search(asked.prefer)
    if asked.idempotency_key:
        name = f"{asked.idempotency_key} {wanted.kind} ".encode() + body
        wanted = replace(wanted, id=hashlib.sha256(name).hexdigest()[:16])
    # A replica that was frozen must not act on the requests that its callers have given up.
    work = _outcome(view, wanted, float(wait[1]) if wait else None)
    if (outcome := await while_connected(asked.request, work)) is None:
        return JSONResponse(StillPending(waiting_for=_why_pending(view)).model_dump(), 202)
    if outcome.status != 200:
        retry_after_s = 1 if outcome.status == 503 else None
        raise ProblemError(outcome.status, outcome.detail, retry_after_s=retry_after_s)
    return None


async def _outcome(
    view: PoolView, wanted: Operation, wait_s: float | None
) -> OperationOutcome | None:
    def propose(state: PoolState) -> str | None:
        # A 503 asks the caller to try again, so it is not the key's final outcome.
        if (earlier := state.outcomes.get(wanted.id)) and earlier.status == 503:
            del state.outcomes[wanted.id]
        return requests.propose(state, wanted)

    id = await update_or_503(view, propose)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            while not id:
                await view.until(lambda: view.state.operation is None)
                id = await update_or_503(view, propose)
            await view.until(lambda: not view.state.operation or view.state.operation.id != id)
            lost = OperationOutcome(503, "the update was lost; send it again")
            return view.state.outcomes.get(id, lost)
    return None


def _why_pending(view: PoolView) -> str:
    state = view.state
    phase = state.operation.phase if state.operation else "loading"
    causes = (_PHASES[phase], view.fault or state.why_unready())
    return "; ".join(filter(None, causes))
