"""What the gateway needs of a chat protocol, and the parts that the protocols share."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Protocol, TypeVar

import msgspec

from vigor_agents.chat.messages import ChatReply, ChatRequest
from vigor_agents.errors import Refusal
from vigor_proto.limits import MAX_STOP_STRINGS

T = TypeVar("T")

StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
StopStrings = Annotated[list[StopString], msgspec.Meta(max_length=MAX_STOP_STRINGS)]
TokenLimit = Annotated[int, msgspec.Meta(ge=1)]


class Exchange(Protocol):
    """One request, and the ways to answer it. Sampling settings are the batch's, never its own."""

    @property
    def is_streamed(self) -> bool: ...

    def request(self) -> ChatRequest:
        """Raises `Refusal`."""

    def whole(self, reply: ChatReply) -> dict[str, Any]: ...

    def events(self, reply: ChatReply) -> bytes:
        """A stream that carries the whole reply, which exists only once it is journalled."""


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    decode = msgspec.json.Decoder(kind).decode

    def checked(body: bytes) -> T:
        try:
            with contextlib.suppress(msgspec.DecodeError):
                return decode(body)
            # Text that was cut inside a character holds half a surrogate pair. It becomes "?".
            return decode(json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace"))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise Refusal(f"the request is malformed: {error}") from None

    return checked


def error_body(error: Exception) -> dict[str, Any]:
    """In a form that both OpenAI's and Anthropic's clients read."""
    refusal = error if isinstance(error, Refusal) else Refusal(str(error))
    kind = "authentication_error" if refusal.status == 401 else "invalid_request_error"
    return {"type": "error", "error": {"type": kind, "code": refusal.code, "message": str(refusal)}}


def event(data: Any, name: str | None = None) -> bytes:
    heading = f"event: {name}\n".encode() if name else b""
    return heading + b"data: " + msgspec.json.encode(data) + b"\n\n"


class ContentPart(msgspec.Struct):
    type: str
    text: str = ""


def joined_text(content: str | Sequence[ContentPart] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "reasoning_text"):
            raise Refusal(f"only text can be trained on, and a message holds {part.type!r}")
    return "\n".join(part.text for part in content)


def parsed_arguments(arguments: Any) -> Any:
    try:
        return msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        return arguments


def refuse_constraint(name: str) -> Refusal:
    return Refusal(
        f"{name} would constrain sampling, and such tokens cannot be trained on; "
        "ask for the format in the prompt"
    )
