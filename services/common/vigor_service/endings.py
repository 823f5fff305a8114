"""Makes sure that a caller gets its answer when a request ends early."""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vigor_service.problems import problem_response

_LONGEST_DISCARD_S = 30


class AnswerAtShutdown:
    """uvicorn cancels the requests that outlast its grace, and would answer them with a bare 500,
    which tells a caller not to try again."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = scope["type"] != "http"

        async def send_and_note(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            if has_answered:
                raise
            detail = "this server is shutting down; send the request again"
            await problem_response(503, detail, {"Connection": "close"})(scope, receive, send)


class DiscardRefusedBody:
    """Sends a refusal at once, but reads the rest of the request before the connection may close.
    Closing it earlier resets it, and a caller that is still sending never sees the refusal."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more, is_refusal = True, False

        async def receive_and_note() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def send_then_discard(message: Message) -> None:
            nonlocal is_refusal
            is_refusal = is_refusal or message.get("status", 0) >= 400
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if not (is_last and is_refusal and has_more):
                return await send(message)
            await send({**message, "more_body": True})
            with contextlib.suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(_LONGEST_DISCARD_S):
                    while has_more:
                        await receive_and_note()
            return await send({"type": "http.response.body"})

        await self._app(scope, receive_and_note, send_then_discard)
