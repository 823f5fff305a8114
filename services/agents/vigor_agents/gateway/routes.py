"""The gateway's routes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vigor_agents.errors import Refusal
from vigor_agents.gateway.anthropic_messages import MessagesRequest
from vigor_agents.gateway.openai_chat import ChatCompletion
from vigor_agents.gateway.openai_responses import ResponsesRequest
from vigor_agents.gateway.protocol import Exchange, decoder, error_body, event
from vigor_agents.gateway.python_tool import PythonRequest, run_python
from vigor_agents.play import Play
from vigor_agents.upstream import Upstream
from vigor_service.patience import PatientResponse, keep_alive_for
from vigor_service.problems import ProblemError

MODEL_NAME = "policy"

_read_python = decoder(PythonRequest)

Handler = Callable[[Play, Request], Awaitable[Response]]


def add_routes(app: FastAPI, plays: Mapping[str, Play], verifiers: Upstream) -> None:
    def route(method: str, handle: Handler, *paths: str) -> None:
        async def endpoint(request: Request) -> Response:
            if (play := plays.get(_key(request.headers))) is None:
                return _refused(Refusal("no running episode has this key", "episode_over", 401))
            try:
                return await handle(play, request)
            except Refusal as refusal:
                play.last_refusal = str(refusal)
                return _refused(refusal)
            except (ProblemError, ClientDisconnect):
                raise
            except Exception as error:
                return _refused(play.crash(error))

        for path in paths:
            app.add_route(path, endpoint, [method], include_in_schema=False)

    async def python(play: Play, request: Request) -> Response:
        code = _read_python(await request.body()).code
        return PatientResponse(run_python(play, verifiers, code), late_error=_late_error)

    app.add_middleware(_NoteOverflows, plays=plays)
    app.add_exception_handler(Refusal, lambda _, refusal: _refused(refusal))
    route("POST", _chat(decoder(ChatCompletion)), "/v1/chat/completions")
    route("POST", _chat(decoder(ResponsesRequest)), "/v1/responses")
    # Anthropic's client adds `/v1` itself, also to a base URL that ends in it.
    route("POST", _chat(decoder(MessagesRequest)), "/v1/messages", "/v1/v1/messages")
    route("POST", python, "/v1/python")
    route("GET", _models, "/v1/models")
    route("POST", _other_protocol, "/v1/completions")


class _NoteOverflows:
    """A body over the limit reaches no route, yet must count as its episode's `max_tokens`."""

    def __init__(self, app: ASGIApp, plays: Mapping[str, Play]) -> None:
        self._app, self._plays = app, plays

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def note_and_send(message: Message) -> None:
            if message.get("status") == 413 and (
                play := self._plays.get(_key(Headers(scope=scope)))
            ):
                play.overflow()
            await send(message)

        await self._app(scope, receive, note_and_send)


def _key(headers: Headers) -> str:
    return headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]


def _chat(read: Callable[[bytes], Exchange]) -> Handler:
    async def handle(play: Play, http: Request) -> Response:
        exchange = read(await http.body())
        request = exchange.request()
        if not request.messages:
            raise Refusal("the request has no messages")
        call = play.call(
            request,
            is_retry=http.headers.get("x-stainless-retry-count", "0") != "0",
            idempotency_key=http.headers.get("idempotency-key"),
        )

        async def answer() -> bytes:
            reply = await play.reply(call, request)
            if exchange.is_streamed:
                return exchange.events(reply)
            return msgspec.json.encode(exchange.whole(reply))

        keep_alive_s = keep_alive_for(http.headers)
        if exchange.is_streamed:
            return PatientResponse(answer(), "text/event-stream", _late_error_event, keep_alive_s)
        return PatientResponse(answer(), late_error=_late_error, keep_alive_s=keep_alive_s)

    return handle


async def _models(_: Play, __: Request) -> Response:
    model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "vigor"}
    return _json({"object": "list", "data": [model]})


async def _other_protocol(_: Play, request: Request) -> Response:
    message = f"{request.url.path} is not served; have the agent use /v1/chat/completions"
    raise Refusal(message, status=404)


def _refused(refusal: Exception) -> Response:
    return _json(error_body(refusal), getattr(refusal, "status", 400))


def _late_error(refusal: Exception) -> bytes:
    return msgspec.json.encode(error_body(refusal))


def _late_error_event(refusal: Exception) -> bytes:
    return event(error_body(refusal), "error")


def _json(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
