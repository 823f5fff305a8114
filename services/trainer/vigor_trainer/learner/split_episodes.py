"""Figures of a whole episode, for the losses that need them when its rows are in several passes.

GSPO's ratio is a mean over the rollout, and RL-ZVP compares each token with the rollout's highest
entropy. A pass sees only its own rows, so these are first measured without a gradient.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vigor_trainer.config.learning import LossConfig
from vigor_trainer.learner.packing import Pass
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.learner.samples import DUMMY_SAMPLE, TrainingSample
from vigor_trainer.learner.scorer import Scorer


class EpisodeFigures(NamedTuple):
    mean_log_ratio: float
    highest_entropy: float


SplitEpisodes = dict[object, EpisodeFigures]
"""By `TrainingSample.episode`."""


@torch.no_grad()
def measure_split_episodes(
    policy: Scorer,
    ranks: Ranks,
    loss: LossConfig,
    passes: Sequence[Pass],
    old_logprobs: Sequence[Tensor] | None,
) -> SplitEpisodes:
    """`passes` are those of all ranks. `old_logprobs`, if given, are for this rank's."""
    uses_ratio = loss.name == "gspo" and old_logprobs is not None

    def episodes_in(samples: Pass) -> list[object]:
        needing = (s for s in samples if s.episode and (uses_ratio or s.zvp_scale < 0))
        return list(dict.fromkeys(sample.episode for sample in needing))

    # The ranks hold copies of the samples, so between them an episode is known by its number.
    counts = Counter(episode for samples in passes for episode in episodes_in(samples))
    numbers = {e: number for number, e in enumerate(e for e in counts if counts[e] > 1)}
    if not numbers:
        return {}
    found = []
    for place, start in enumerate(range(0, len(passes), ranks.size)):
        together = passes[start : start + ranks.size]
        # FSDP needs every rank in a pass, so all of them decide alike.
        if any(sample.episode in numbers for samples in together for sample in samples):
            old = old_logprobs[place] if old_logprobs else None
            rows = _measure_rows(policy, together[ranks.rank], old, numbers)
            found += [(numbers[row.episode], *figures) for row, figures in rows.items()]
    tokens, log_ratios, entropies = np.zeros((3, len(numbers)))
    for number, count, log_ratio, entropy in (row for rank in ranks.gather(found) for row in rank):
        tokens[number] += count
        log_ratios[number] += log_ratio
        entropies[number] = max(entropies[number], entropy)
    return {e: EpisodeFigures(log_ratios[n] / tokens[n], entropies[n]) for e, n in numbers.items()}


def _measure_rows(
    policy: Scorer, samples: Pass, old_logprobs: Tensor | None, split: dict[object, int]
) -> dict[TrainingSample, tuple[int, float, float]]:
    """For each row of a split episode: its tokens, summed log ratios and highest entropy."""
    rows = [sample for sample in samples if sample.episode in split]
    scored = policy(iter(rows or [DUMMY_SAMPLE]), with_entropy=any(row.zvp_scale for row in rows))
    if not rows:
        return {}
    olds = {} if old_logprobs is None else _by_row(samples, old_logprobs)
    logprobs, entropies = _by_row(rows, scored.logprobs), _by_row(rows, scored.entropies)
    return {
        row: (
            len(new),
            float((new - olds[row]).sum()) if olds and row.has_ratio else 0.0,
            float(entropies[row].max()),
        )
        for row, new in logprobs.items()
    }


def _by_row(rows: Pass, values: Tensor) -> dict[TrainingSample, Tensor]:
    return dict(zip(rows, values.split([len(row.engine_logprobs) for row in rows]), strict=True))
