"""Sequences as one row of tokens in which every shared beginning appears once.

The row is their prefix tree in depth-first order, and a token attends to its ancestors. That
covers a group's prompt, a system prompt, and rollouts that are identical or begin alike.
Attention runs block by block, so its cost follows each rollout's length and not the row's.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

ATTENTION = "vigor_prefix_tree"
# Short branches share a block up to this size: one masked call is cheaper than many small ones.
_BLOCK_TOKENS = {"cuda": 512, "cpu": 64}
# Each block copies its ancestors' keys. Past this many copies for a token of the row, as with a
# long prompt and short rollouts, they are made again in the backward pass instead of being kept.
_MOST_KEY_COPIES = 4

Indices = NDArray[np.int64]


@dataclass
class _Block:
    """A run of the row, and the tokens that it may attend to: its ancestors, then itself."""

    size: int
    keys: Tensor
    is_chain: bool
    """It has no fork, so each token attends to all the keys before it."""
    deepest: int
    masks: dict[int | None, Tensor] = field(default_factory=dict)


class PrefixTree:
    def __init__(self, sequences: Iterable[tuple[int, ...]], device: torch.device) -> None:
        self.places: dict[tuple[int, ...], Indices] = {}
        """Where in the row each sequence's tokens are."""
        branches = list(self._grow(sorted(set(sequences))))
        self.size = sum(map(len, branches))
        depths = np.empty(self.size, np.int64)
        ends = np.empty(self.size, np.int64)
        for places in self.places.values():
            depths[places] = np.arange(len(places))
            ends[places] = places[-1] + 1
        # Token i is token j's ancestor exactly if i <= j < ends[i].
        self._ends = torch.as_tensor(ends, device=device)
        self._depths = torch.as_tensor(depths, device=device)
        spans = _spans(branches, _BLOCK_TOKENS[device.type])
        self._blocks = [_block(*span, depths, ends, device) for span in spans]
        self._keys = torch.cat([block.keys for block in self._blocks])
        self.inputs = {
            "input_ids": torch.as_tensor(np.concatenate(branches), device=device)[None],
            "position_ids": self._depths[None],
            "prefix_tree": self,
        }

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
        if len(self._keys) <= _MOST_KEY_COPIES * self.size:
            return self._attend_blocks(query, key, value, scale, window)
        output: Tensor = checkpoint(
            self._attend_blocks, query, key, value, scale, window, use_reentrant=False
        )
        return output

    def _attend_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        # The heads that share a key become the batch, so that keys are expanded and not copied.
        queries = query[0].to(value.dtype).unflatten(0, (key.shape[1], -1)).transpose(0, 1)
        # One gather and one split: a slice for each block would cost a whole row in the backward.
        keys, values = (
            states.to(value.dtype)
            .index_select(2, self._keys)
            .split([len(block.keys) for block in self._blocks], dim=2)
            for states in (key, value)
        )
        parts = queries.split([block.size for block in self._blocks], dim=2)
        outputs = [
            self._attend_block(block, q, k, v, scale, window).permute(2, 1, 0, 3)
            for block, q, k, v in zip(self._blocks, parts, keys, values, strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2)[None]

    def _grow(self, sequences: list[tuple[int, ...]]) -> Iterator[Indices]:
        """Yields each sequence's new tokens. Sorted, it shares the most with the one before."""
        previous = places = np.empty(0, np.int64)
        size = 0
        for sequence in sequences:
            tokens = np.array(sequence, np.int64)
            differs = np.flatnonzero(tokens[: len(previous)] != previous[: len(tokens)])
            shared = int(differs[0]) if len(differs) else len(previous)
            branch = tokens[shared:]
            places = np.concatenate([places[:shared], np.arange(size, size + len(branch))])
            self.places[sequence] = places
            previous, size = tokens, size + len(branch)
            yield branch

    def _attend_block(
        self,
        block: _Block,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        k, v = k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1)
        if window is not None and block.deepest < window:
            window = None
        ancestors = len(block.keys) - block.size
        if block.is_chain and window is None and ancestors <= block.size:
            # Blank queries in the ancestors' places make it plainly causal: no mask to store,
            # and flash attention applies.
            padded = F.pad(q, (0, 0, ancestors, 0))
            output = F.scaled_dot_product_attention(padded, k, v, is_causal=True, scale=scale)
            return output[:, :, ancestors:]
        if window not in block.masks:
            block.masks[window] = self._mask(block, window, q.dtype)
        return F.scaled_dot_product_attention(q, k, v, block.masks[window], scale=scale)

    def _mask(self, block: _Block, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, so that all layers keep this one tensor for their backward pass."""
        keys, queries = block.keys, block.keys[-block.size :, None]
        visible = (keys <= queries) & (queries < self._ends[keys])
        if window is not None:
            visible &= self._depths[keys] > self._depths[queries] - window
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _spans(branches: list[Indices], most: int) -> Iterator[tuple[int, int]]:
    start = stop = 0
    for branch in branches:
        if stop > start and stop + len(branch) - start > most:
            yield start, stop
            start = stop
        stop += len(branch)
    yield start, stop


def _block(start: int, stop: int, depths: Indices, ends: Indices, device: torch.device) -> _Block:
    keys = np.concatenate([np.flatnonzero(ends[:start] > start), np.arange(start, stop)])
    return _Block(
        size=stop - start,
        keys=torch.as_tensor(keys, device=device),
        is_chain=bool((ends[keys] >= stop).all()),
        deepest=int(depths[start:stop].max()),
    )


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    prefix_tree: PrefixTree,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return prefix_tree.attend(query, key, value, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _attention)
