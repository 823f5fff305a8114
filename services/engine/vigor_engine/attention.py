"""Attention for the tokens of many sequences, packed in one row, over a shared cache.

transformers calls `attend` in place of its own attention. The shapes that a token is computed in
follow from its own position, never from its neighbours, so neither does its rounding.

Shapes: B spans, Q tokens in each, L keys, H key heads, G query heads for each, D head size.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "vigor_packed"
_MOST_KEYS_AT_ONCE = 2**17

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class Span(NamedTuple):
    """`size` new tokens from `row` of the pass. `slots` is their sequence, up to their last."""

    row: int
    size: int
    slots: NDArray[np.int32]


class KeyValueCache:
    """Each layer's keys and values by slot. On a CPU, a slot takes memory once it is written."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: list[list[torch.Tensor]] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for layer in self._layers for tensor in layer)

    def store(self, layer: int, slots: torch.Tensor, *new: torch.Tensor) -> list[torch.Tensor]:
        if layer == len(self._layers):
            self._layers.append([t.new_empty(self._capacity, *t.shape[1:]) for t in new])
        pairs = zip(self._layers[layer], new, strict=True)
        return [held.index_copy_(0, slots, tensor) for held, tensor in pairs]


class Pass:
    """One forward pass: where its tokens are stored, and which slots each attends to."""

    def __init__(self, spans: Sequence[Span], cache: KeyValueCache, device: torch.device) -> None:
        self._spans = spans
        self._cache = cache
        self._device = device
        written = np.concatenate([span.slots[-span.size :] for span in spans])
        self._written = torch.from_numpy(written).to(device, torch.long)
        self._layer = 0
        self.buckets: dict[int | None, list[_Bucket]] = {}
        """For each sliding window that a layer has asked for."""

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """Each tensor is [tokens, heads, D]."""
        keys, values = self._cache.store(self._layer, self._written, key, value)
        self._layer += 1
        if window not in self.buckets:
            self.buckets[window] = _bucket(self._spans, window, self._device)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for bucket in self.buckets[window]:
            part = bucket.attend(query.index_select(0, bucket.rows), keys, values, scale)
            output.index_copy_(0, bucket.rows, part)
        return output


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_pass: Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    extras = [attention_mask, *map(options.get, ("softcap", "s_aux", "position_bias"))]
    if any(extra is not None for extra in extras):
        raise NotImplementedError("its attention has a bias, a cap or sinks")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed_pass.attend(query, key, value, scale, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, attend)


class _Bucket:
    """Spans of one size, whose keys are padded to one length."""

    def __init__(
        self, spans: Sequence[Span], length: int, window: int | None, device: torch.device
    ) -> None:
        slots = np.empty((len(spans), length), np.int32)
        for padded, span in zip(slots, spans, strict=True):
            padded[: len(span.slots)] = span.slots
            # Padding points at a written slot: an empty one may hold NaN, which no mask hides.
            padded[len(span.slots) :] = span.slots[0]
        offsets = torch.arange(spans[0].size)
        rows = torch.tensor([span.row for span in spans])[:, None] + offsets
        own = torch.tensor([len(span.slots) - span.size for span in spans])[:, None] + offsets
        distance = own.to(device)[:, :, None] - torch.arange(length, device=device)
        self.rows = rows.view(-1).to(device)
        self._slots = torch.from_numpy(slots).to(device)  # [B, L]
        self._visible = (distance >= 0) & (distance < (window or length))  # [B, Q, L]
        self._patterns: dict[tuple[int, int], torch.Tensor] = {}

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if query.is_cpu and query.dtype == torch.float32 and self._visible.shape[1] == 1:
            return self._attend_in_place(query, keys, values, scale)
        return self._attend_to_copies(query, keys, values, scale)

    def _attend_to_copies(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        (b, q, length), h = self._visible.shape, keys.shape[1]
        g = query.shape[1] // h
        keys, values = (
            held.index_select(0, self._slots.view(-1)).view(b, length, h, -1).transpose(1, 2)
            for held in (keys, values)
        )
        # Query heads that share a key head go in as more rows, so that no key is repeated.
        rows = query.view(b, q, h, g, -1).transpose(1, 2).reshape(b, h, q * g, -1)
        mask = self._visible.repeat_interleave(g, dim=1)[:, None]
        output = scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
        return output.view(b, h, q, g, -1).transpose(1, 2).reshape(b * q, h * g, -1)

    def _attend_in_place(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Sparse products read the cache where it lies. Copying it out takes four times as long."""
        pattern = self._pattern(query.shape[1], keys)
        scores = torch.sparse.sampled_addmm(
            pattern, query.flatten(0, 1), keys.flatten(0, 1).T, alpha=scale
        )
        weights = scores.values().view(-1, self._slots.shape[1]).softmax(-1)
        output = embedding_bag(
            pattern.col_indices(),
            values.flatten(0, 1),
            pattern.crow_indices(),
            mode="sum",
            per_sample_weights=weights.view(-1),
            include_last_offset=True,
        )
        return output.view(*query.shape[:2], -1)

    @cached_property
    def _bias(self) -> torch.Tensor:
        return torch.where(self._visible, 0.0, -torch.inf)

    def _pattern(self, query_heads: int, keys: torch.Tensor) -> torch.Tensor:
        """A sparse [B * H * G, slots * H] matrix: 0 at each key to attend to, -inf at padding."""
        capacity, h, _ = keys.shape
        if (query_heads, h) not in self._patterns:
            b, length = self._slots.shape
            key_head = torch.arange(query_heads, dtype=torch.int32) // (query_heads // h)
            self._patterns[query_heads, h] = torch.sparse_csr_tensor(
                torch.arange(b * query_heads + 1, dtype=torch.int32) * length,
                (self._slots[:, None] * h + key_head[:, None]).view(-1),
                self._bias.expand(b, query_heads, length).flatten(),
                (b * query_heads, capacity * h),
                check_invariants=False,
            )
        return self._patterns[query_heads, h]


def _bucket(spans: Sequence[Span], window: int | None, device: torch.device) -> list[_Bucket]:
    alike = defaultdict(list)
    for span in spans:
        seen = span._replace(slots=span.slots[-(window + span.size - 1) :]) if window else span
        alike[span.size, _padded(len(seen.slots), device)].append(seen)
    buckets = []
    for (_, length), members in alike.items():
        most = max(1, _MOST_KEYS_AT_ONCE // length)
        for start in range(0, len(members), most):
            buckets.append(_Bucket(members[start : start + most], length, window, device))
    return buckets


def _padded(length: int, device: torch.device) -> int:
    """A CPU pays for padding, and a GPU for each bucket."""
    power = 1 << (length - 1).bit_length()
    step = max(32, power // 8) if device.type == "cpu" else max(128, power)
    return -(-length // step) * step
