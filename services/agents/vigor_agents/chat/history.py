"""Finds the earlier turn that a request continues, so that no history is tokenized twice."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from vigor_agents.chat.messages import ChatMessage, ChatReply, ChatRequest


@dataclass(frozen=True, slots=True)
class PastTurn:
    reply: ChatReply
    last_token: int | None
    reasoning_in_context: tuple[str, ...] = ()
    """Of this turn, and of those that it continues."""


@dataclass(slots=True)
class _Node:
    children: dict[tuple[str, ...], "_Node"] = field(default_factory=dict)
    turn: PastTurn | None = None


class History:
    """A tree of an episode's conversations, with a node for each message."""

    def __init__(self) -> None:
        self._root = _Node()

    def parent_of(self, request: ChatRequest) -> tuple[PastTurn | None, Sequence[ChatMessage]]:
        """The latest reply up to which the request is unedited, and the messages after it."""
        place, parent = max(self._replies(request), default=(-1, None))
        return parent, request.messages[place + 1 :]

    def with_reasoning(self, request: ChatRequest) -> list[ChatMessage]:
        """The request's messages, with the reasoning that the client left out of its replies."""
        messages = list(request.messages)
        for place, turn in self._replies(request):
            reasoning = turn.reply.message.reasoning
            messages[place] = msgspec.structs.replace(messages[place], reasoning=reasoning)
        return messages

    def _replies(self, request: ChatRequest) -> Iterator[tuple[int, PastTurn]]:
        node = self._root.children.get(_preamble(request))
        for place, message in enumerate(request.messages):
            if node is None or (node := node.children.get(message.identity())) is None:
                return
            if node.turn:
                if message.reasoning.strip() not in ("", node.turn.reply.message.reasoning):
                    return
                yield place, node.turn

    def add(self, request: ChatRequest, turn: PastTurn) -> None:
        node = _child(self._root, _preamble(request))
        for message in request.messages:
            node = _child(node, message.identity())
        # Some frameworks put the stop string back before they send the reply again.
        message = turn.reply.message
        for ending in {"", turn.reply.stop or ""}:
            content = request.prefill + message.content + ending
            _child(node, msgspec.structs.replace(message, content=content).identity()).turn = turn


def _preamble(request: ChatRequest) -> tuple[str]:
    """Templates write these before the messages, so a change in them starts a new branch."""
    return (json.dumps([request.tools, request.template_options]),)


def _child(node: _Node, identity: tuple[str, ...]) -> _Node:
    if (child := node.children.get(identity)) is None:
        child = node.children[identity] = _Node()
    return child
