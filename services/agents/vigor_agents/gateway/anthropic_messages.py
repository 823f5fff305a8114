"""Anthropic's `POST /v1/messages`."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from vigor_agents.chat.messages import ChatMessage, ChatReply, ChatRequest, ToolCall
from vigor_agents.errors import Refusal
from vigor_agents.gateway.protocol import (
    ContentPart,
    StopStrings,
    TokenLimit,
    event,
    joined_text,
    refuse_constraint,
)


class _ContentBlock(ContentPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: str | list[ContentPart] | None = None


class _AnthropicMessage(msgspec.Struct):
    role: str
    content: str | list[_ContentBlock]

    def plain(self) -> Iterator[ChatMessage]:
        """Each result of a tool is a message of its own to a chat template."""
        if isinstance(self.content, str):
            yield ChatMessage(self.role, self.content)
            return
        calls, thoughts, texts, has_results = [], [], [], False
        for block in self.content:
            if block.type == "tool_result":
                has_results = True
                yield ChatMessage(
                    "tool", joined_text(block.content), tool_call_id=block.tool_use_id
                )
            elif block.type == "tool_use":
                calls.append(ToolCall(block.id, block.name, block.input or {}))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            else:
                texts.append(block)
        if texts or not has_results:
            yield ChatMessage(self.role, joined_text(texts), "".join(thoughts), tuple(calls))


class _AnthropicTool(msgspec.Struct):
    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None

    def as_function(self) -> dict[str, Any]:
        if self.input_schema is None:
            raise Refusal(f"the tool {self.name!r} is one of Anthropic's own; give an input_schema")
        fields = {"name": self.name, "description": self.description}
        return {"type": "function", "function": fields | {"parameters": self.input_schema}}


class MessagesRequest(msgspec.Struct):
    messages: list[_AnthropicMessage]
    model: str = ""
    system: str | list[ContentPart] | None = None
    tools: list[_AnthropicTool] | None = None
    tool_choice: dict[str, Any] | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings | None = None
    output_config: dict[str, Any] | None = None
    stream: bool | None = None

    @property
    def is_streamed(self) -> bool:
        return bool(self.stream)

    def request(self) -> ChatRequest:
        choice = (self.tool_choice or {}).get("type")
        if choice == "tool":
            raise refuse_constraint("a tool_choice that names a tool")
        if (self.output_config or {}).get("format"):
            raise refuse_constraint("output_config.format")
        messages = [ChatMessage("system", joined_text(self.system))] if self.system else []
        messages += [plain for message in self.messages for plain in message.plain()]
        prefill = messages.pop().content if messages and messages[-1].role == "assistant" else ""
        return ChatRequest(
            messages,
            [tool.as_function() for tool in self.tools or ()],
            may_call_tools=choice != "none",
            prefill=prefill,
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
        )

    def whole(self, reply: ChatReply) -> dict[str, Any]:
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(_blocks(reply.message)),
            "stop_reason": _stop_reason(reply),
            "stop_sequence": reply.stop,
            "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
        }

    def events(self, reply: ChatReply) -> bytes:
        whole = self.whole(reply)
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        opening = {**whole, **dict.fromkeys(ending), "content": []}
        events: list[dict[str, Any]] = [{"type": "message_start", "message": opening}]
        for index, block in enumerate(whole["content"]):
            empty, delta = _streamed(block)
            events += [
                {"type": "content_block_start", "index": index, "content_block": block | empty},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        events.append({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        events.append({"type": "message_stop"})
        return b"".join(event(each, each["type"]) for each in events)


def _blocks(message: ChatMessage) -> Iterator[dict[str, Any]]:
    if message.reasoning:
        yield {"type": "thinking", "thinking": message.reasoning, "signature": ""}
    if message.content or not message.tool_calls:
        yield {"type": "text", "text": message.content}
    for call in message.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _streamed(block: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a block starts without, and the one delta that fills it in."""
    if (kind := block["type"]) == "tool_use":
        return {"input": {}}, {
            "type": "input_json_delta",
            "partial_json": json.dumps(block["input"]),
        }
    return {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}


def _stop_reason(reply: ChatReply) -> str:
    if reply.is_cut_off:
        return "max_tokens"
    return "tool_use" if reply.message.tool_calls else "stop_sequence" if reply.stop else "end_turn"
