"""Ties work to the connection that asked for it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import Request

from vigor_service.problems import ProblemError

T = TypeVar("T")


class CallerLeft(ProblemError):
    def __init__(self) -> None:
        super().__init__(408, "the caller closed the connection")


async def while_connected(request: Request, coroutine: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the caller leaves. The request's body must have been read."""
    work = asyncio.create_task(coroutine)
    # After the body, the only message still to come is the disconnect.
    left = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise CallerLeft
        return work.result()
    finally:
        work.cancel()
        left.cancel()
