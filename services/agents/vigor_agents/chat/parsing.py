"""Splits a sampled reply into reasoning, text and tool calls, with transformers' parser."""

import hashlib
import json
import re
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from vigor_agents.chat import reply_formats
from vigor_agents.chat.history import PastTurn
from vigor_agents.chat.messages import ChatMessage, ChatReply, ChatRequest, ToolCall
from vigor_agents.chat.rendering import TurnRenderer
from vigor_agents.errors import Refusal
from vigor_service.guards import nests_too_deep

_PROBE_CALL = ToolCall("a1b2c3d4e", "zq7_lookup", {"city": "Oslo", "days": 3})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_CALL.name,
        "description": "Looks up the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "How far ahead."},
            },
            "required": ["city", "days"],
        },
    },
}


class ReplyParser:
    """Uses the response template that reads back a tool call that the chat template wrote."""

    def __init__(self, renderer: TurnRenderer, own_template: dict[str, Any] | None) -> None:
        self._renderer = renderer
        self._template = load_response_template(own_template or reply_formats.WITHOUT_TOOLS)
        self._own_template = self._template if own_template else None
        self._tool_template = self._template
        self.why_no_tools = self._choose(
            [own_template] if own_template else reply_formats.WITH_TOOLS
        )
        """Why the model cannot be given tools, or None if it can."""

    def parse(self, text: str, opening: str, request: ChatRequest, turn_id: str) -> ChatMessage:
        """`text` may end in a stop token, and `opening` is the end of the prompt before it.

        A reply whose tool calls cannot be read is all text, so that the agent can say so.
        """
        tools = request.tools if request.may_call_tools else []
        template = self._tool_template if tools else self._template
        bare = self._without_stop_token(text)
        try:
            # A model's own template may close its fields with the stop token.
            given = text if template is self._own_template else bare
            fields = parse_response(given, template, prefix=opening, tools=tools)
            calls = tuple(_call(c, turn_id, n) for n, c in enumerate(fields.get("tool_calls", ())))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return ChatMessage("assistant", bare)
        if calls and not tools:
            return ChatMessage("assistant", bare)
        content = self._without_stop_token(fields.get("content") or "")
        reasoning = fields.get("reasoning_content") or fields.get("thinking") or ""
        return ChatMessage("assistant", content, reasoning.strip(), calls)

    def _without_stop_token(self, text: str) -> str:
        for spelling in self._renderer.stop_tokens.values():
            if text.endswith(spelling):
                return text.removesuffix(spelling)
        return text

    def _choose(self, candidates: list[dict[str, Any]]) -> str | None:
        question = ChatMessage("user", "Will it rain?")
        request = ChatRequest([question], [_PROBE_TOOL])
        answer = ChatMessage("assistant", "", tool_calls=(_PROBE_CALL,))
        result = ChatMessage("tool", "zq7 result", tool_call_id=_PROBE_CALL.id)
        parent = PastTurn(ChatReply("", answer, False, None, 0, 0), None)
        try:
            asked = self._renderer.text([question], request.tools, {})
            called = self._renderer.text([question, answer, result], request.tools, {})
            if _PROBE_CALL.name not in asked or "Oslo" not in called:
                return "its chat template drops tools or tool calls"
            appended = self._renderer.continuation(request, parent, [result])
        except Refusal as refusal:
            return str(refusal)
        if result.content not in self._renderer.decode(appended):
            return "its chat template drops the results of tools"
        shared = commonprefix([asked, called])  # noqa: RUF071 (texts, not paths)
        opening = re.sub(r"<[^<>\s]*\Z", "", shared)  # `<think>` and `<tool_call>` start alike.
        written = self._up_to_stop_token(called[len(opening) :])
        for candidate in candidates:
            self._tool_template = self._own_template or load_response_template(candidate)
            read = self.parse(written, opening, request, "")
            if read.identity()[2:] == answer.identity()[2:]:
                return None
        return "it writes tool calls in an unknown format; describe it with --response-template"

    def _up_to_stop_token(self, text: str) -> str:
        spellings = self._renderer.stop_tokens.values()
        return text[: min((text.find(s) + len(s) for s in spellings if s in text), default=None)]


def _call(parsed: dict[str, Any], turn_id: str, number: int) -> ToolCall:
    name, arguments = parsed["function"]["name"], parsed["function"].get("arguments") or {}
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("not a tool call")
    # Python reads NaN and half a surrogate pair, which no reply can carry. This raises on them.
    written = json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    if nests_too_deep(written):
        raise ValueError("too deep for a template to write")
    # The same in a replay, since templates may write it. Mistral's demands nine characters.
    call_id = hashlib.sha256(f"{turn_id}/{number}".encode()).hexdigest()[:9]
    return ToolCall(call_id, name, arguments)
