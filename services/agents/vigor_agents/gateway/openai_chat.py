"""OpenAI's `POST /v1/chat/completions`."""

import json
import time
from typing import Any

import msgspec

from vigor_agents.chat.messages import ChatMessage, ChatReply, ChatRequest, ToolCall
from vigor_agents.errors import Refusal
from vigor_agents.gateway.protocol import (
    ContentPart,
    StopString,
    StopStrings,
    TokenLimit,
    event,
    joined_text,
    parsed_arguments,
    refuse_constraint,
)

_ROLES = {"developer": "system", "function": "tool"}


class _CalledFunction(msgspec.Struct):
    name: str
    arguments: Any = ""


class _OpenAiToolCall(msgspec.Struct):
    function: _CalledFunction
    id: str = ""


class _OpenAiMessage(msgspec.Struct):
    role: str
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_OpenAiToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> ChatMessage:
        calls = [
            ToolCall(call.id, call.function.name, parsed_arguments(call.function.arguments))
            for call in self.tool_calls or ()
        ]
        return ChatMessage(
            _ROLES.get(self.role, self.role),
            joined_text(self.content),
            self.reasoning_content or "",
            tuple(calls),
            self.tool_call_id or "",
        )


class ChatCompletion(msgspec.Struct):
    messages: list[_OpenAiMessage]
    model: str = ""
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: StopString | StopStrings | None = None
    n: int | None = None
    response_format: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    # These two are vLLM's and SGLang's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False

    @property
    def is_streamed(self) -> bool:
        return bool(self.stream)

    def request(self) -> ChatRequest:
        if self.n not in (None, 1):
            raise Refusal("n must be 1; send the request again for another sample")
        if (self.response_format or {}).get("type", "text") != "text":
            raise refuse_constraint("response_format")
        # "required" is let through, since frameworks send it by default. The policy must learn it.
        if isinstance(self.tool_choice, dict):
            raise refuse_constraint("a tool_choice that names a tool")
        messages = [message.plain() for message in self.messages]
        prefill = messages.pop().content if self.continue_final_message and messages else ""
        return ChatRequest(
            messages,
            self.tools or [],
            may_call_tools=self.tool_choice != "none",
            prefill=prefill,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            template_options=self.chat_template_kwargs or {},
        )

    def whole(self, reply: ChatReply) -> dict[str, Any]:
        choice = {"index": 0, "message": _message(reply), "finish_reason": _finish_reason(reply)}
        return self._envelope(reply, "chat.completion", [choice]) | {"usage": _usage(reply)}

    def events(self, reply: ChatReply) -> bytes:
        delta = _message(reply)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        kind = "chat.completion.chunk"
        chunks = [
            self._envelope(reply, kind, [{"index": 0, "delta": part, "finish_reason": reason}])
            for part, reason in ((delta, None), ({}, _finish_reason(reply)))
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append(self._envelope(reply, kind, []) | {"usage": _usage(reply)})
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    def _envelope(self, reply: ChatReply, kind: str, choices: list[Any]) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "choices": choices,
        }


def _message(reply: ChatReply) -> dict[str, Any]:
    message = reply.message
    fields: dict[str, Any] = {"role": "assistant", "content": message.content}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["content"] = message.content or None
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in message.tool_calls
        ]
    return fields


def _finish_reason(reply: ChatReply) -> str:
    return "length" if reply.is_cut_off else "tool_calls" if reply.message.tool_calls else "stop"


def _usage(reply: ChatReply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
