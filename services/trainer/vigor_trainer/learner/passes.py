"""Lays out the samples of one forward pass as the flat tensors that the loss takes."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from vigor_trainer.learner.objective import TokenTensors, zvp_advantages
from vigor_trainer.learner.samples import DUMMY_SAMPLE, Logprobs, TrainingSample
from vigor_trainer.learner.scorer import ScoredPass
from vigor_trainer.learner.split_episodes import EpisodeFigures, SplitEpisodes

_NOT_SPLIT = EpisodeFigures(math.nan, math.nan)


def token_tensors(
    samples: Sequence[TrainingSample],
    scored: ScoredPass,
    old_logprobs: Tensor | None,
    reference_logprobs: Tensor | None,
    split: SplitEpisodes,
) -> tuple[TokenTensors, Tensor]:
    """The loss's inputs, and each token's weight. With no `old_logprobs`, every ratio is 1."""
    floats = scored.logprobs.new_tensor
    numbers = np.repeat(range(len(samples)), _lengths(samples))
    row = torch.as_tensor(numbers, device=scored.logprobs.device)
    last_rows = {sample.rollout: number for number, sample in enumerate(samples)}
    rollout = row.new_tensor([last_rows[sample.rollout] for sample in samples])[row]
    figures = [split.get(sample.episode, _NOT_SPLIT) for sample in samples]

    def per_token(values: Iterable[float]) -> Tensor:
        return floats(list(values))[row]

    advantages = per_token(sample.advantage for sample in samples)
    if any(sample.zvp_scale for sample in samples):
        scales = per_token(sample.zvp_scale for sample in samples)
        highest = per_token(each.highest_entropy for each in figures)
        advantages = advantages + zvp_advantages(scored.entropies, rollout, scales, highest)
    tokens = TokenTensors(
        logprobs=scored.logprobs,
        advantages=advantages,
        rollout=rollout,
        old_logprobs=scored.logprobs.detach() if old_logprobs is None else old_logprobs,
        engine_logprobs=floats(np.concatenate([sample.engine_logprobs for sample in samples])),
        reference_logprobs=reference_logprobs,
        has_ratio=per_token(sample.has_ratio for sample in samples).bool(),
        rollout_log_ratios=per_token(each.mean_log_ratio for each in figures),
    )
    return tokens, per_token(sample.weight for sample in samples)


def by_sample(samples: Sequence[TrainingSample], values: Tensor) -> dict[TrainingSample, Logprobs]:
    """Splits a flat tensor into each sample's part, on the host."""
    parts = values.cpu().split(_lengths(samples))
    return {sample: part.numpy() for sample, part in zip(samples, parts, strict=True)}


def stored_logprobs(samples: Sequence[TrainingSample], device: torch.device) -> Tensor:
    """The old logprobs of a pass of replay. An empty pass has the dummy sample's one token."""
    parts = [sample.old_logprobs for sample in samples] or [DUMMY_SAMPLE.engine_logprobs]
    return torch.as_tensor(np.concatenate(parts), device=device)


def _lengths(samples: Sequence[TrainingSample]) -> list[int]:
    return [len(sample.engine_logprobs) for sample in samples]
