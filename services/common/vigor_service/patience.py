"""A response that may take minutes, and that no caller's read times out on."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from vigor_proto.errors import VigorError
from vigor_proto.limits import READ_TIMEOUT_HEADER
from vigor_service.problems import ProblemError

# Well inside the shortest default timeout of common clients, which is httpx's 5 s.
_KEEP_ALIVE_S = 2.0
# Well inside the idle timeouts of common proxies, which start at 30 s.
_RAREST_KEEP_ALIVE_S = 15.0


def keep_alive_for(headers: Mapping[str, str]) -> float:
    """Each newline wakes the caller, so one that states a long timeout gets fewer."""
    try:
        timeout_s = float(headers.get(READ_TIMEOUT_HEADER, 0))
    except ValueError:
        return _KEEP_ALIVE_S
    return min(_RAREST_KEEP_ALIVE_S, max(_KEEP_ALIVE_S, timeout_s / 10))


class PatientResponse(Response):
    """Writes newlines, which JSON and event streams both allow, until its body has been made.

    The work is cancelled if the caller leaves. An error before the first newline gets its usual
    status. After it the status is 200, so the body is what `late_error` makes of the error.
    """

    def __init__(
        self,
        making: Coroutine[Any, Any, bytes],
        media_type: str = "application/json",
        late_error: Callable[[Exception], bytes] = lambda _: b"",
        keep_alive_s: float = _KEEP_ALIVE_S,
    ) -> None:
        self.background = None
        self._making = making
        self._headers_sent = [(b"content-type", media_type.encode())]
        self._late_error = late_error
        self._keep_alive_s = keep_alive_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # After the request's body, the only message still to come is the disconnect.
        body, left = asyncio.create_task(self._making), asyncio.ensure_future(receive())
        has_started = False

        async def write(content: bytes, *, is_last: bool) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self._headers_sent}
                )
            await send({"type": "http.response.body", "body": content, "more_body": not is_last})

        try:
            while not body.done():
                # To a whole second, so that the newlines of all responses share a wake-up.
                wait_s = self._keep_alive_s + -asyncio.get_running_loop().time() % 1
                await asyncio.wait(
                    [body, left], timeout=wait_s, return_when=asyncio.FIRST_COMPLETED
                )
                if left.done():
                    return
                if not body.done():
                    await write(b"\n", is_last=False)
            await write(body.result(), is_last=True)
        except (VigorError, ProblemError) as error:
            if not has_started:
                raise
            await write(self._late_error(error), is_last=True)
        finally:
            body.cancel()
            left.cancel()
