"""A request to the model, in a form that is the same for every protocol."""

import json
from typing import Any

import msgspec


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: Any
    """Parsed, or a string where it is not JSON."""


class ChatMessage(msgspec.Struct, frozen=True):
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""

    def identity(self) -> tuple[str, ...]:
        """What must be equal for two messages to count as one.

        Clients send a reply back with other spacing, key order and ids, and without its reasoning.
        """
        if self.role != "assistant":
            return self.role, self.content
        calls = (json.dumps([c.name, c.arguments], sort_keys=True) for c in self.tool_calls)
        return self.role, self.content.strip(), *calls


class ChatRequest(msgspec.Struct, frozen=True):
    messages: list[ChatMessage]
    tools: list[dict[str, Any]]
    """In OpenAI's form, which chat templates expect."""
    may_call_tools: bool = True
    prefill: str = ""
    """The start of the reply, which the model continues."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_options: dict[str, Any] = {}


class ChatReply(msgspec.Struct, frozen=True):
    id: str
    message: ChatMessage
    is_cut_off: bool
    stop: str | None
    """The stop string that ended it. Its tokens hold that string, and its message does not."""
    input_tokens: int
    output_tokens: int
