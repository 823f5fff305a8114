"""Deals samples into passes of bounded size, the same number for every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from vigor_trainer.learner.samples import Sample

TokenIds = tuple[int, ...]
Pass = list[Sample]


@dataclass
class _Bin:
    samples: Pass = field(default_factory=list)
    last_prompt: TokenIds | None = None
    sequences: int = 0
    tokens: int = 0

    def tokens_with(self, prompt: TokenIds, sequence: TokenIds) -> int:
        return self.tokens + len(sequence) - (len(prompt) if prompt is self.last_prompt else 0)


def shared_tokens(samples: Sequence[Sample]) -> int:
    """The tokens to compute when each prompt, and each distinct completion, counts once."""
    return sum(_family_tokens(*family) for family in _families(samples).items())


def pack_trees(samples: Sequence[Sample], budget: int, ranks: int) -> list[Pass]:
    """Passes of near-equal size that keep a prompt's rollouts together where they fit.

    Pass i belongs to rank i % ranks. A pass may be empty.
    """
    families = sorted(_families(samples).items(), key=lambda family: -_family_tokens(*family))
    total = sum(_family_tokens(*family) for family in families)
    longest = max((len(sample.token_ids) for sample in samples), default=0)
    rounds = math.ceil(total / (max(budget, longest) * ranks))
    while True:
        bins = [_Bin() for _ in range(rounds * ranks)]
        for prompt, family in families:
            _place_family(prompt, family, bins, min(budget, total / len(bins)))
        if all(bin_.tokens <= budget or bin_.sequences == 1 for bin_ in bins):
            # Ranks wait for each other at every layer, so passes of like size run together.
            return [bin_.samples for bin_ in sorted(bins, key=lambda bin_: -bin_.tokens)]
        rounds += 1 + rounds // 16


def pack_rectangles(samples: Sequence[Sample], budget: int, ranks: int) -> list[Pass]:
    """As `pack_trees`, for a model that takes one padded row for each distinct sequence."""
    copies = _copies(samples)
    fair_share = min(budget, math.ceil(sum(map(len, copies)) / ranks))
    passes: list[Pass] = []
    free_rows = 0
    for sequence in sorted(copies, key=len, reverse=True):
        if not free_rows:
            passes.append([])
            free_rows = max(1, min(budget // len(sequence), math.ceil(fair_share / len(sequence))))
        passes[-1] += copies[sequence]
        free_rows -= 1
    return passes + [[] for _ in range(-len(passes) % ranks)]


def _place_family(
    prompt: TokenIds, family: dict[TokenIds, Pass], bins: list[_Bin], fair_share: float
) -> None:
    home = None
    for sequence in sorted(family, key=len, reverse=True):
        if home is None or home.tokens_with(prompt, sequence) > fair_share:
            home = min(bins, key=lambda bin_: (bin_.tokens_with(prompt, sequence), bin_.tokens))
        home.tokens = home.tokens_with(prompt, sequence)
        home.last_prompt = prompt
        home.sequences += 1
        home.samples += family[sequence]


def _copies(samples: Sequence[Sample]) -> dict[TokenIds, Pass]:
    copies: dict[TokenIds, Pass] = {}
    for sample in samples:
        copies.setdefault(sample.token_ids, []).append(sample)
    return copies


def _families(samples: Sequence[Sample]) -> dict[TokenIds, dict[TokenIds, Pass]]:
    """Samples by prompt, and then by their whole sequence."""
    families: dict[TokenIds, dict[TokenIds, Pass]] = {}
    for sequence, copies in _copies(samples).items():
        families.setdefault(sequence[: copies[0].prompt_length], {})[sequence] = copies
    return families


def _family_tokens(prompt: TokenIds, family: dict[TokenIds, Pass]) -> int:
    return len(prompt) + sum(len(sequence) - len(prompt) for sequence in family)
