"""Finds the earlier turn that a request continues, so that no history is tokenized twice."""

import json
from collections.abc import Sequence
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


@dataclass(frozen=True, slots=True)
class _Walk:
    """Where a request's messages lead in the tree."""

    preamble: tuple[str]
    messages: Sequence[ChatMessage]
    end: _Node
    replies: tuple[tuple[int, PastTurn], ...] = ()
    """The earlier turns among the messages, by place, up to the first edit."""
    is_edited: bool = False


class History:
    """A tree of an episode's conversations, with a node for each message."""

    def __init__(self) -> None:
        self._root = _Node()
        self._latest: _Walk | None = None
        """Most requests extend the latest one, and only their new messages need be walked."""

    def parent_of(self, request: ChatRequest) -> tuple[PastTurn | None, Sequence[ChatMessage]]:
        """The latest reply up to which the request is unedited, and the messages after it."""
        replies = self._walk(request, adds_nodes=False).replies
        place, parent = replies[-1] if replies else (-1, None)
        return parent, request.messages[place + 1 :]

    def with_reasoning(self, request: ChatRequest) -> list[ChatMessage]:
        """The request's messages, with the reasoning that the client left out of its replies."""
        messages = list(request.messages)
        for place, turn in self._walk(request, adds_nodes=False).replies:
            reasoning = turn.reply.message.reasoning
            messages[place] = msgspec.structs.replace(messages[place], reasoning=reasoning)
        return messages

    def add(self, request: ChatRequest, turn: PastTurn) -> None:
        self._latest = walk = self._walk(request, adds_nodes=True)
        # Some frameworks put the stop string back before they send the reply again.
        message = turn.reply.message
        for ending in {"", turn.reply.stop or ""}:
            sent_back = msgspec.structs.replace(
                message, content=request.prefill + message.content + ending
            )
            _child(walk.end, sent_back.identity(), adds_node=True).turn = turn

    def _walk(self, request: ChatRequest, *, adds_nodes: bool) -> _Walk:
        preamble, messages, start = _preamble(request), request.messages, self._latest
        if not (
            start
            and start.preamble == preamble
            and start.messages == messages[: len(start.messages)]
        ):
            start = _Walk(preamble, [], _child(self._root, preamble, adds_node=adds_nodes))
        node, is_edited, replies = start.end, start.is_edited, []
        for place in range(len(start.messages), len(messages)):
            node = _child(node, messages[place].identity(), adds_node=adds_nodes)
            if node.turn and not is_edited:
                reasoning = messages[place].reasoning.strip()
                is_edited = reasoning not in ("", node.turn.reply.message.reasoning)
                if not is_edited:
                    replies.append((place, node.turn))
        return _Walk(preamble, messages, node, (*start.replies, *replies), is_edited)


def _preamble(request: ChatRequest) -> tuple[str]:
    """Templates write these before the messages, so a change in them starts a new branch."""
    return (json.dumps([request.tools, request.template_options]),)


def _child(node: _Node, identity: tuple[str, ...], *, adds_node: bool) -> _Node:
    """An unknown message leads to an empty node, which joins the tree only if `adds_node`."""
    if (child := node.children.get(identity)) is None:
        child = _Node()
        if adds_node:
            node.children[identity] = child
    return child
