"""Draws next tokens. A draw depends on its logits and its sample's seed, and on nothing else."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from vigor_engine.sample import Distribution, Draw, Sample

_BLOCK = 256
_CPU_ROWS_AT_ONCE = 8  # So that they stay in the processor's cache.
_USUAL_NUCLEUS = 1024


def draw_tokens(ready: Sequence[tuple[Sample, torch.Tensor]]) -> Iterator[tuple[Sample, Draw]]:
    """A draw's logprob is NaN if its logits are broken."""
    alike = defaultdict(list)
    for sample, logits in ready:
        alike[sample.distribution].append((sample, logits))
    for distribution, pairs in alike.items():
        at_once = _CPU_ROWS_AT_ONCE if pairs[0][1].is_cpu else len(pairs)
        for start in range(0, len(pairs), at_once):
            samples, rows = zip(*pairs[start : start + at_once], strict=True)
            draws = _draw(samples, torch.stack(rows).float(), distribution)
            yield from zip(samples, draws, strict=True)


def _draw(samples: Sequence[Sample], logits: torch.Tensor, how: Distribution) -> list[Draw]:
    if how.temperature:
        probs = _truncate(logits.div_(how.temperature).softmax(-1), how)
        tokens = _race(probs, [sample.random for sample in samples])
    else:
        probs = logits.softmax(-1)
        tokens = logits.argmax(-1)
    chosen = probs.gather(1, tokens[:, None])[:, 0].tolist()
    return [
        Draw(token, math.log(prob) if prob > 0 else math.nan, _likeliest(row, sample.alternatives))
        for sample, token, prob, row in zip(samples, tokens.tolist(), chosen, probs, strict=True)
    ]


def _truncate(probs: torch.Tensor, how: Distribution) -> torch.Tensor:
    """Applies min-p, top-k and top-p in vLLM's order, renormalising after each."""
    if how.min_p:
        probs = _keep_from(probs, probs.amax(-1, keepdim=True) * how.min_p)
    if 0 < how.top_k < probs.shape[1]:
        probs = _keep_from(probs, probs.topk(how.top_k).values[:, -1:])
    if how.top_p < 1:
        # Sorting the whole vocabulary takes longer than the model does, and is seldom needed.
        top = probs.topk(min(_USUAL_NUCLEUS, probs.shape[1])).values
        if (top.cumsum(-1)[:, -1] < how.top_p).any():
            top = probs.sort(descending=True).values
        last = (top.cumsum(-1)[:, :-1] < how.top_p).sum(-1, keepdim=True)
        probs = _keep_from(probs, top.gather(1, last))
    return probs


def _keep_from(probs: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    kept = probs.masked_fill(probs < least, 0)
    # Summed by blocks: torch splits a lone long row among threads, which would round differently.
    return kept / _in_blocks(kept).sum(-1).sum(-1, keepdim=True)


def _in_blocks(probs: torch.Tensor) -> torch.Tensor:
    spare = -probs.shape[1] % _BLOCK
    return (pad(probs, (0, spare)) if spare else probs).view(len(probs), -1, _BLOCK)


def _race(probs: torch.Tensor, randoms: Sequence[np.random.Generator]) -> torch.Tensor:
    """Picks a block of tokens and then a token in it, each by the largest p / Exp(1).

    That is exact, and takes a few hundred random numbers instead of one for each token. Unlike a
    search of the cumulative sum, it is seldom swayed by rounding in the logits.
    """
    blocks = _in_blocks(probs)
    count = blocks.shape[1]
    waits = np.stack([random.standard_exponential(count + _BLOCK) for random in randoms])
    noise = torch.from_numpy(waits).float().clamp_min_(1e-30).to(probs.device)
    block = (blocks.sum(-1) / noise[:, :count]).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=probs.device), block]
    return block * _BLOCK + (within / noise[:, count:]).argmax(-1)


def _likeliest(probs: torch.Tensor, count: int) -> dict[int, float]:
    if not count:
        return {}
    values, tokens = probs.topk(min(count, len(probs)))
    return {t: math.log(p) for t, p in zip(tokens.tolist(), values.tolist(), strict=True) if p > 0}


def score_tokens(logits: torch.Tensor, tokens: Sequence[int]) -> list[tuple[float, int]]:
    """The logprob and the rank of each token after the first, given the logits at every token."""
    logprobs = logits[:-1].float().log_softmax(-1)
    targets = torch.tensor(tokens[1:], dtype=torch.long, device=logits.device)
    chosen = logprobs.gather(1, targets[:, None])
    ranks = (logprobs > chosen).count_nonzero(-1) + 1
    return list(zip(chosen[:, 0].tolist(), ranks.tolist(), strict=True))
