"""Divides the places of a batch among sources of prompts, by their weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vigor_proto.errors import VigorError

# Multiples of this, modulo 1, cover the interval evenly however few of them are taken.
_GOLDEN = (math.sqrt(5) - 1) / 2


class WeightedSource(NamedTuple):
    name: str
    ids: Sequence[str]
    weight: float


def shares_of(sources: Sequence[WeightedSource]) -> list[float]:
    total = math.fsum(source.weight for source in sources)
    return [source.weight / total for source in sources]


def fewest_prompts(sources: Sequence[WeightedSource], groups: int) -> list[int]:
    """What each source must hold to fill its share of a batch, in which no prompt comes twice."""
    fewest = [max(1, math.ceil(round(share * groups, 9))) for share in shares_of(sources)]
    for source, needed in zip(sources, fewest, strict=True):
        if len(source.ids) < needed:
            raise VigorError(
                f"by its weight, the source {source.name!r} gives {needed} of a batch's {groups} "
                f"prompts, but it has only {len(source.ids)}; lower its weight or batch.prompts"
            )
    return fewest


def sources_by_place(
    shares: Sequence[float], sizes: Sequence[int], count: int, step: int
) -> list[int]:
    """The source of each of `count` places. No source gets more places than its size.

    A source gets its share rounded up or down, and the rounding evens out over steps. The sources
    are interleaved, since a strategy that tries prompts in waves may use only the first places.
    """
    if len(shares) == 1:
        return [0] * count
    points = (np.arange(count) + (0.5 + step * _GOLDEN) % 1) / count
    owners = np.searchsorted(np.cumsum(shares)[:-1], points, side="right")
    spread = (step * math.sqrt(2) + np.arange(count) * _GOLDEN) % 1
    places, room = [], list(sizes)
    for source in owners[spread.argsort().argsort()].tolist():
        if room[source]:
            room[source] -= 1
            places.append(source)
    while len(places) < count:
        source = max((s for s, left in enumerate(room) if left), key=shares.__getitem__)
        room[source] -= 1
        places.append(source)
    return places
