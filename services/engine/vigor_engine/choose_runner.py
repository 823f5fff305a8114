"""Packs a model's sequences if that gives the model's own logits, and runs it plainly if not."""

import logging
from typing import Any

import torch
from transformers import PreTrainedModel

from vigor_engine.attention import IMPLEMENTATION
from vigor_engine.packed_runner import PackedRunner
from vigor_engine.plain_runner import PlainRunner
from vigor_engine.runner import Runner
from vigor_engine.sample import Distribution, Draw, Sample, Stops
from vigor_proto import VigorError

_log = logging.getLogger(__name__)
_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
_CONTEXT_IF_UNSTATED = 8192


def choose_runner(model: PreTrainedModel, context: int | None, cache_mb: int | None) -> Runner:
    config = model.config.get_text_config()
    length = _context_length(config, context)
    own_attention = model.config._attn_implementation
    try:
        bytes_per_token = _try_packing(model, length)
    except Exception as reason:  # Model code can fail in any way on inputs that it did not expect.
        _log.warning("this model runs one sequence at a time", extra={"reason": repr(reason)})
        model.set_attn_implementation(own_attention)
        return PlainRunner(model, length)
    capacity = _cache_bytes(model.device, cache_mb) // bytes_per_token
    if capacity < (context or 2):
        raise VigorError(
            f"the cache holds {capacity} tokens, too few for a context of {length}; "
            "raise --cache-mb or lower --context-length"
        )
    return PackedRunner(model, min(length, capacity), capacity)


def _context_length(config: Any, asked: int | None) -> int:
    stated: int | None = getattr(config, "max_position_embeddings", None)
    if asked and stated and asked > stated:
        raise VigorError(f"--context-length {asked} is more than the model's {stated}")
    return asked or _rope_switch(config) or stated or _CONTEXT_IF_UNSTATED


def _rope_switch(config: Any) -> int | None:
    """LongRoPE turns every token in a pass differently once any is past this position."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"]) if is_long else None


def _cache_bytes(device: torch.device, megabytes: int | None) -> int:
    if megabytes is None and device.type == "cuda":
        return int(0.4 * torch.cuda.mem_get_info(device)[0])
    return (megabytes or 2048) * 2**20


def _try_packing(model: PreTrainedModel, context_length: int) -> int:
    """Returns the cache's bytes for each token, or raises the reason why packing is wrong."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if not model.is_backend_compatible() or layers - _PACKABLE_LAYERS:
        raise NotImplementedError("not all of its layers use transformers' attention interface")
    if context_length > (_rope_switch(config) or context_length):
        raise NotImplementedError("its context is long enough for LongRoPE to switch")
    runner = _compare_with_plain(model)
    # A short trial cannot show a window that only the model's own mask would apply.
    window = getattr(config, "sliding_window", None)
    slides = window and window < context_length and (not layers or "sliding_attention" in layers)
    if slides and not any(runner.windows):
        raise NotImplementedError("its layers do not state their sliding window")
    return runner.cache.bytes_per_token


def _compare_with_plain(model: PreTrainedModel) -> PackedRunner:
    """Two prompts that share a start, then a token more: as one batch, and by the model alone."""
    tokens = [10, 11, 12, 13, 14, 15]
    expected = PlainRunner(model, len(tokens)).logits(tokens)[-2:].float()
    model.set_attn_implementation(IMPLEMENTATION)
    runner = PackedRunner(model, context_length=64, capacity=64)
    prompts = ([10, 11, 20, 21], tokens[:-1])
    other, sample = (Sample(prompt, Stops(2), Distribution(), 0) for prompt in prompts)
    first = dict(runner.step([other, sample]))[sample]
    runner.release(other)
    sample.append(Draw(tokens[-1], 0.0, {}))
    second = dict(runner.step([sample]))[sample]
    error = (torch.stack([first, second]) - expected).abs().mean() / expected.std()
    if not error < (1e-4 if model.dtype == torch.float32 else 0.1):
        raise NotImplementedError("packing changes its logits")
    return runner
