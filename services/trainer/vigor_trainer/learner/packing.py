"""Splits samples into passes of bounded size, the same number for every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from vigor_trainer.learner.samples import TOKEN_BYTES, TrainingSample, decode_tokens, shared_length

Pass = list[TrainingSample]
ByCompletion = dict[bytes, list[TrainingSample]]
"""The samples of one prompt, by their completion."""
# A row over the budget gets a pass anyway. Its short branches may enlarge that pass by this factor,
# since each would otherwise repeat the whole row.
_ROOM_FOR_BRANCHES = 1.25


@dataclass
class _Unit:
    """Samples that stay in one pass: equal rollouts, or an episode's branches."""

    tokens: int
    """After the prompt."""
    samples: Pass


@dataclass
class _Bin:
    samples: Pass = field(default_factory=list)
    last_prompt: bytes | None = None
    units: int = 0
    tokens: int = 0

    def tokens_with(self, prompt: bytes, unit: _Unit) -> int:
        of_prompt = 0 if prompt is self.last_prompt else len(prompt) // TOKEN_BYTES
        return self.tokens + of_prompt + unit.tokens


def shared_tokens(samples: Sequence[TrainingSample]) -> int:
    """The tokens to compute when each prompt, distinct completion and turn counts once."""
    return sum(_prompt_tokens(*item) for item in _units_by_prompt(samples, math.inf).items())


def pack_trees(samples: Sequence[TrainingSample], budget: int, ranks: int) -> list[Pass]:
    """Passes of near-equal size that keep a prompt's rollouts together where they fit.

    Pass i belongs to rank i % ranks. A pass may be empty.
    """
    units_by_prompt = _units_by_prompt(samples, budget)
    prompts = sorted(units_by_prompt.items(), key=lambda item: -_prompt_tokens(*item))
    total = sum(_prompt_tokens(*item) for item in prompts)
    largest = max((_prompt_tokens(p, [u]) for p, units in prompts for u in units), default=0)
    rounds = math.ceil(total / (max(budget, largest) * ranks))
    while True:
        bins = [_Bin() for _ in range(rounds * ranks)]
        for prompt, units in prompts:
            _place_prompt(prompt, units, bins, min(budget, total / len(bins)))
        if all(bin_.tokens <= budget or bin_.units == 1 for bin_ in bins):
            # Ranks wait for each other at every layer, so passes of like size run together.
            return [bin_.samples for bin_ in sorted(bins, key=lambda bin_: -bin_.tokens)]
        rounds += 1 + rounds // 16


def pack_rectangles(samples: Sequence[TrainingSample], budget: int, ranks: int) -> list[Pass]:
    """As `pack_trees`, for a model that takes one padded row for each distinct sequence."""
    rows = [
        copies for completions in _by_prompt(samples).values() for copies in completions.values()
    ]
    fair_share = min(budget, math.ceil(sum(len(copies[0]) for copies in rows) / ranks))
    passes: list[Pass] = []
    free_rows = 0
    for copies in sorted(rows, key=lambda copies: -len(copies[0])):
        if not free_rows:
            passes.append([])
            width = len(copies[0])
            free_rows = max(1, min(budget // width, math.ceil(fair_share / width)))
        passes[-1] += copies
        free_rows -= 1
    return passes + [[] for _ in range(-len(passes) % ranks)]


def _place_prompt(prompt: bytes, units: list[_Unit], bins: list[_Bin], fair_share: float) -> None:
    target = None
    for unit in sorted(units, key=lambda unit: -unit.tokens):
        if target is None or target.tokens_with(prompt, unit) > fair_share:
            target = min(bins, key=lambda bin_: (bin_.tokens_with(prompt, unit), bin_.tokens))
        target.tokens = target.tokens_with(prompt, unit)
        target.last_prompt = prompt
        target.units += 1
        target.samples += unit.samples


def _by_prompt(samples: Sequence[TrainingSample]) -> dict[bytes, ByCompletion]:
    prompts: dict[bytes, ByCompletion] = {}
    for sample in samples:
        prompts.setdefault(sample.prompt, {}).setdefault(sample.completion, []).append(sample)
    return prompts


def _units_by_prompt(samples: Sequence[TrainingSample], budget: float) -> dict[bytes, list[_Unit]]:
    prompts: dict[bytes, list[_Unit]] = {}
    for prompt, completions in _by_prompt(samples).items():
        rollouts: dict[object, list[Pass]] = {}
        for copies in completions.values():
            rollouts.setdefault(copies[0].rollout, []).append(copies)
        prompts[prompt] = [unit for rows in rollouts.values() for unit in _units(rows, budget)]
    return prompts


def _units(rows: list[Pass], budget: float) -> list[_Unit]:
    """Of one rollout's distinct rows. Each adds what it does not share with the one before."""
    longest = max(len(copies[0]) for copies in rows)
    most = budget if longest <= budget else longest * _ROOM_FOR_BRANCHES
    room = most - len(rows[0][0].prompt) // TOKEN_BYTES
    units: list[_Unit] = []
    previous = decode_tokens(b"")
    for copies in sorted(rows, key=lambda copies: copies[0].completion):
        tokens = decode_tokens(copies[0].completion)
        added = len(tokens) - shared_length(previous, tokens)
        if units and units[-1].tokens + added <= room:
            units[-1].tokens += added
            units[-1].samples += copies
        else:
            units.append(_Unit(len(tokens), list(copies)))
        previous = tokens
    return units


def _prompt_tokens(prompt: bytes, units: list[_Unit]) -> int:
    return len(prompt) // TOKEN_BYTES + sum(unit.tokens for unit in units)
