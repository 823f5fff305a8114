"""OpenAI's `POST /v1/responses`. Nothing is stored, so each request holds its whole history."""

import json
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from vigor_agents.chat.messages import ChatMessage, ChatReply, ChatRequest, ToolCall
from vigor_agents.errors import Refusal
from vigor_agents.gateway.protocol import (
    ContentPart,
    TokenLimit,
    event,
    joined_text,
    parsed_arguments,
    refuse_constraint,
)

_Event = tuple[str, dict[str, Any]]


class _InputItem(msgspec.Struct):
    type: str = "message"
    role: str = ""
    content: str | list[ContentPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: Any = ""
    output: str | list[ContentPart] | None = None

    @property
    def is_the_models(self) -> bool:
        return self.role == "assistant" or self.type in ("reasoning", "function_call")

    def plain(self) -> ChatMessage:
        """For an item that is not the model's."""
        if self.type == "function_call_output":
            return ChatMessage("tool", joined_text(self.output), tool_call_id=self.call_id)
        if self.type != "message" or not self.role:
            raise Refusal(
                f"an input item of type {self.type!r} is not a message with a role, reasoning, "
                "a function call or its output"
            )
        role = "system" if self.role == "developer" else self.role
        return ChatMessage(role, joined_text(self.content))


class _ResponsesTool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def as_function(self) -> dict[str, Any]:
        if self.type != "function":
            raise Refusal(f"only function tools are served, and one is of type {self.type!r}")
        fields = {"name": self.name, "description": self.description or ""}
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": fields | {"parameters": parameters}}


class _TextOptions(msgspec.Struct):
    format: dict[str, Any] | None = None


class ResponsesRequest(msgspec.Struct):
    input: str | list[_InputItem]
    model: str = ""
    instructions: str | None = None
    tools: list[_ResponsesTool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_output_tokens: TokenLimit | None = None
    text: _TextOptions | None = None
    stream: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These name what OpenAI's servers store.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    @property
    def is_streamed(self) -> bool:
        return bool(self.stream)

    def request(self) -> ChatRequest:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise Refusal(f"{name} is not served; send the whole history as input")
        if self.text and (self.text.format or {}).get("type", "text") != "text":
            raise refuse_constraint("text.format")
        if isinstance(self.tool_choice, dict):
            raise refuse_constraint("a tool_choice that names a tool")
        items = (
            [_InputItem(role="user", content=self.input)]
            if isinstance(self.input, str)
            else self.input
        )
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        for is_the_models, run in groupby(items, lambda item: item.is_the_models):
            in_a_row = list(run)
            messages += _replies(in_a_row) if is_the_models else map(_InputItem.plain, in_a_row)
        return ChatRequest(
            messages,
            [tool.as_function() for tool in self.tools or ()],
            may_call_tools=self.tool_choice != "none",
            max_tokens=self.max_output_tokens,
            template_options=self.chat_template_kwargs or {},
        )

    def whole(self, reply: ChatReply) -> dict[str, Any]:
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            # The Agents SDK raises on `incomplete`, which would spare a long reply its bad reward.
            "status": "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_off else None,
            "output": list(_output(reply)),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": msgspec.to_builtins(self.tools or []),
            "usage": {
                "input_tokens": reply.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.input_tokens + reply.output_tokens,
            },
        }

    def events(self, reply: ChatReply) -> bytes:
        whole = self.whole(reply)
        opening: dict[str, Any] = {**whole, "status": "in_progress", "output": [], "usage": None}
        events: list[_Event] = [("created", {"response": opening})]
        for index, item in enumerate(whole["output"]):
            events += [(kind, {"output_index": index, **data}) for kind, data in _streamed(item)]
        events.append(("completed", {"response": whole}))
        return b"".join(
            event({"type": f"response.{kind}", "sequence_number": n, **data}, f"response.{kind}")
            for n, (kind, data) in enumerate(events)
        )


def _replies(items: list[_InputItem]) -> list[ChatMessage]:
    """One reply is up to three kinds of item in a row: its reasoning, its text, and its calls."""
    replies: list[list[_InputItem]] = []
    for item in items:
        goes_on = replies and (item.type == "function_call" or replies[-1][-1].type == "reasoning")
        if not goes_on:
            replies.append([])
        replies[-1].append(item)
    return [
        ChatMessage(
            "assistant",
            "".join(joined_text(item.content) for item in reply if item.type == "message"),
            "".join(joined_text(item.content) for item in reply if item.type == "reasoning"),
            tuple(
                ToolCall(item.call_id, item.name, parsed_arguments(item.arguments))
                for item in reply
                if item.type == "function_call"
            ),
        )
        for reply in replies
    ]


def _output(reply: ChatReply) -> Iterator[dict[str, Any]]:
    message = reply.message
    if message.reasoning:
        thought = {"type": "reasoning_text", "text": message.reasoning}
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": [thought]}
    if message.content or not message.tool_calls:
        yield {
            "type": "message",
            "id": f"msg_{reply.id}",
            "status": "completed",
            "role": "assistant",
            "content": [{"type": "output_text", "text": message.content, "annotations": []}],
        }
    for call in message.tool_calls:
        yield {
            "type": "function_call",
            "id": f"fc_{call.id}",
            "status": "completed",
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments, ensure_ascii=False),
        }


def _streamed(item: dict[str, Any]) -> Iterator[_Event]:
    """The item starts empty, and one delta fills it in."""
    of_item = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", of_item | {"delta": item["arguments"]}
        yield "function_call_arguments.done", of_item | {"arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        of_part = of_item | {"content_index": 0, "logprobs": []}
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", of_part | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", of_part | {"delta": part["text"]}
        yield f"{part['type']}.done", of_part | {"text": part["text"]}
        yield "content_part.done", of_part | {"part": part}
    yield "output_item.done", {"item": item}
