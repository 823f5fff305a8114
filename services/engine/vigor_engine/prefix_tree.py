"""Which cache slot holds which token. Sequences that begin alike share their slots.

A node is one token, or a whole block of a long prompt. A node that no sequence uses stays until
its slots are needed, so that a later request finds it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]


@dataclass(slots=True, eq=False)
class Node:
    parent: "Node | None"
    tokens: Tokens
    slots: list[int]
    children: dict[Tokens, "Node"] = field(default_factory=dict)
    users: int = 0


@dataclass(slots=True, eq=False)
class Cursor:
    """How far into the tree a sequence has come. It keeps the nodes behind it from eviction."""

    node: Node
    slots: NDArray[np.int32]
    """The slot of each token up to `length`."""
    length: int = 0


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._root = Node(None, (), [])
        self._never_used = 0
        self._freed: list[int] = []
        # A node falls idle no earlier than its children, so the first is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self.room = capacity
        """Slots that no cursor holds."""

    def start(self, most_tokens: int) -> Cursor:
        return Cursor(self._root, np.empty(most_tokens, np.int32))

    def follow(self, cursor: Cursor, tokens: Tokens) -> bool:
        """Moves on to these tokens if they are in the tree."""
        node = cursor.node.children.get(tokens)
        if node is None:
            return False
        if not node.users:
            self._idle.pop(node, None)
            self.room -= len(tokens)
        node.users += 1
        cursor.node = node
        cursor.slots[cursor.length : cursor.length + len(tokens)] = node.slots
        cursor.length += len(tokens)
        return True

    def grow(self, cursor: Cursor, tokens: Tokens) -> None:
        """Adds the tokens and moves on to them. There must be `room`."""
        slots = [self._take_slot() for _ in tokens]
        cursor.node.children[tokens] = Node(cursor.node, tokens, slots)
        self.follow(cursor, tokens)

    def release(self, cursor: Cursor) -> None:
        node = cursor.node
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
                self.room += len(node.tokens)
            node = node.parent

    def _take_slot(self) -> int:
        if self._never_used < self._capacity:
            self._never_used += 1
            return self._never_used - 1
        if not self._freed:
            leaf, _ = self._idle.popitem(last=False)
            assert leaf.parent and not leaf.children
            del leaf.parent.children[leaf.tokens]
            self._freed += leaf.slots
        return self._freed.pop()
