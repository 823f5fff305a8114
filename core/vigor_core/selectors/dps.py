"""DPS (github.com/maoyixiu/DPS)."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from vigor_core.arrays import Floats
from vigor_core.priors import Visits
from vigor_core.selectors.selector import MIXED, Pool, Selector, kind_of

_FADED = 1e-13


class Chains(NamedTuple):
    """One Markov chain for each of some prompts."""

    counts: Floats
    """[prompt, to, from]"""
    belief: Floats
    """[prompt, state]"""

    def transitions(self) -> Floats:
        chances: Floats = self.counts / self.counts.sum(axis=1, keepdims=True)
        return chances

    def prediction(self) -> Floats:
        predicted: Floats = np.einsum("ptf,pf->pt", self.transitions(), self.belief)
        return predicted


class Dps(Selector):
    """Models each prompt as a chain over all wrong, mixed and all correct."""

    name: ClassVar[str] = "dps"

    candidates: int = Field(8, ge=1, le=1024)
    """Candidates for each place in the batch."""
    decay: float = Field(0.5, gt=0, le=0.99)
    """What a step leaves of the counts of transitions."""

    def select(self, pool: Pool, count: int) -> list[str]:
        ids = pool.stream.take(self.candidates * count)
        return pool.best(ids, self.chains(pool, ids).prediction()[:, MIXED], count)

    def observe(self, pool: Pool, visits: Visits) -> None:
        chains = self.chains(pool, list(visits))
        belief = np.eye(3)[[kind_of(correct) for correct in visits.values()]]
        arrivals = belief[:, :, None] * chains.transitions() * chains.belief[:, None, :]
        counts = self._faded(chains.counts) + arrivals / arrivals.sum(axis=(1, 2), keepdims=True)
        steps = pool.shared["steps"] = pool.shared.get("steps", 0) + 1
        for prompt_id, *chain in zip(visits, counts.tolist(), belief.tolist(), strict=True):
            pool.records[prompt_id] = [*chain, steps]

    def chains(self, pool: Pool, ids: Sequence[str]) -> Chains:
        """The chains as of now. Idle steps are made up for here, so a step costs its batch only."""
        steps = pool.shared.get("steps", 0)
        unseen = [[[1.0] * 3] * 3, [1 / 3] * 3, steps]
        counts, belief, visited = map(
            np.array, zip(*(pool.records.get(key, unseen) for key in ids), strict=True)
        )
        idle = steps - visited
        for step in range(min(idle.max(), math.ceil(math.log(_FADED, self.decay)))):
            behind = idle > step
            belief[behind] = Chains(counts[behind], belief[behind]).prediction()
            counts[behind] = self._faded(counts[behind])
        return Chains(counts, belief)

    def _faded(self, counts: Floats) -> Floats:
        return self.decay * counts + (1 - self.decay)
