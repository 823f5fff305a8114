"""Turns messages into tokens with the model's chat template: afresh, or after an earlier reply."""

import json
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from vigor_agents.chat.control_tokens import ControlTokens
from vigor_agents.chat.history import PastTurn
from vigor_agents.chat.messages import ChatMessage, ChatRequest, ToolCall
from vigor_agents.errors import Refusal

# Stands for an earlier reply. What the template writes after it is what must be appended.
_MARK = "Zq7mark7"
_QUESTION = ChatMessage("user", "Ready?")
_MOST_CHARACTERS_A_TOKEN = 64
_PIECE_CHARACTERS, _TOKENS_ADDED_BY_A_CUT = 2**16, 16


class TurnRenderer:
    def __init__(self, tokenizer: Any, eos_ids: Iterable[int], options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._control = ControlTokens(tokenizer)
        self.stop_tokens = {token: self.decode([token]) for token in eos_ids}
        """Each token that ends a reply, with its spelling."""
        last_reply = [_QUESTION, ChatMessage("assistant", _MARK)]
        self._closing = self.text(last_reply, [], {}, opens_reply=False).partition(_MARK)[2]
        self.stop_tokens |= self._end_of_turn()

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False))

    def encode(self, text: str) -> list[int]:
        return self._control.encode(text)

    def is_surely_longer(self, text: str, tokens: int) -> bool:
        """Stops early, since tokenizing megabytes would hold up every other episode."""
        if not tokens < len(text) <= _MOST_CHARACTERS_A_TOKEN * tokens:
            return len(text) > tokens
        pieces = (
            text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS)
        )
        counts = (len(self.encode(piece)) - _TOKENS_ADDED_BY_A_CUT for piece in pieces)
        return any(count > tokens for count in accumulate(counts))

    def root(self, request: ChatRequest) -> list[int]:
        """All of the request's tokens."""
        text = self.text(request.messages, request.tools, request.template_options)
        return self.encode(text + self._control.as_text(request.prefill, keep_markup=True))

    def continuation(
        self, request: ChatRequest, parent: PastTurn, added: Sequence[ChatMessage]
    ) -> list[int]:
        """The tokens between the parent's sampled ones and the next reply.

        Only the new messages are rendered, after a stand-in for the parent. So the cost does not
        grow with the history, and a template that rewrites earlier replies cannot change them.
        """
        calls = parent.reply.message.tool_calls if added and added[0].role == "tool" else ()
        stand_in = ChatMessage(
            "assistant",
            "" if calls else _MARK,
            tool_calls=tuple(ToolCall(call.id, call.name, {"x": _MARK}) for call in calls),
        )
        # Tools were described already. Only a model with a separate template for them needs them.
        tools = request.tools if isinstance(self._tokenizer.chat_template, dict) else []
        text = self.text([_QUESTION, stand_in, *added], tools, request.template_options)
        parts = text.split(_MARK, len(calls) or 1)
        if len(parts) <= (len(calls) or 1):
            raise Refusal("the chat template leaves out earlier replies or their tool calls")
        tail = parts[-1] + self._control.as_text(request.prefill, keep_markup=True)
        start, stop = self._first_stop(tail)
        if calls and stop is None:
            raise Refusal("the chat template writes no stop token after a tool call")
        is_sampled = stop is not None and stop == parent.last_token
        if not calls and not (is_sampled and self._closing.startswith(tail[:start])):
            return self.encode(tail)
        # Encoded with the stop token, or SentencePiece would put a space before the rest.
        return self.encode(tail[start:])[is_sampled:]

    def text(
        self,
        messages: Sequence[ChatMessage],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        *,
        opens_reply: bool = True,
    ) -> str:
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        given = {
            **self._options,
            **self._control.as_text(options),
            "tools": self._control.as_text(tools) or None,
            "add_generation_prompt": opens_reply,
            "tokenize": False,
        }
        try:
            chat = [self._for_template(message, names) for message in messages]
            return str(self._tokenizer.apply_chat_template(chat, **given))
        except (TemplateError, TypeError, ValueError) as error:
            raise Refusal(f"the chat template refuses these messages: {error}") from None

    def _for_template(self, message: ChatMessage, names: dict[str, str]) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        if message.role == "tool":
            fields["tool_call_id"] = message.tool_call_id
            fields["name"] = names.get(message.tool_call_id, "")
        is_the_agents_own = message.role in ("system", "assistant")
        return dict(self._control.as_text(fields, keep_markup=is_the_agents_own))

    def _first_stop(self, text: str) -> tuple[int, int | None]:
        found = [(text.find(spelling), token) for token, spelling in self.stop_tokens.items()]
        return min((each for each in found if each[0] >= 0), default=(0, None))

    def _end_of_turn(self) -> dict[int, str]:
        """The token with which the template ends a last reply. Base models' EOS ids lack it."""
        last = self.encode("".join(self._closing.split()[:1]))[-1:]
        added = self._tokenizer.added_tokens_decoder
        return {token: self.decode([token]) for token in last if token in added}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.arguments
    if not isinstance(arguments, dict | str):
        arguments = json.dumps(arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
