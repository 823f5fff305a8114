"""Sequences as one row of tokens in which every shared beginning appears once.

The row is their prefix tree in depth-first order, and a token attends to its ancestors. That
covers a group's prompt, a system prompt, and rollouts that are identical or begin alike.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vigor_trainer.learner.samples import Indices, decode_tokens, shared_length


class Branch(NamedTuple):
    """The tokens that one sequence adds to the row."""

    size: int
    path: Indices
    """The places in the row of the whole sequence: the branch's ancestors, then itself."""


class PrefixTree:
    def __init__(self, sequences: Iterable[bytes]) -> None:
        self.places: dict[bytes, Indices] = {}
        """Where in the row each sequence's tokens are."""
        self.branches: list[Branch] = []
        self.size = 0
        row = []
        previous, path = decode_tokens(b""), np.empty(0, np.int64)
        # Once sorted, a sequence shares the most with the one before it.
        for sequence in sorted(set(sequences)):
            tokens = decode_tokens(sequence)
            shared = shared_length(previous, tokens)
            size = len(tokens) - shared
            path = np.concatenate([path[:shared], np.arange(self.size, self.size + size)])
            row.append(tokens[shared:])
            self.places[sequence] = path
            self.branches.append(Branch(size, path))
            previous, self.size = tokens, self.size + size
        self.token_ids = np.concatenate(row, dtype=np.int64)
        self.depths = np.empty(self.size, np.int64)
        self.ends = np.empty(self.size, np.int64)
        """Token i is token j, or its ancestor, exactly if i <= j < ends[i]."""
        for _, path in self.branches:
            self.depths[path] = np.arange(len(path))
            self.ends[path] = path[-1] + 1
