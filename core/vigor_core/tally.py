"""What a strategy sees of a batch between two rounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vigor_core.arrays import FLAT_WITHIN, Bools, Floats, Ints, bounded, ranking


@dataclass(frozen=True)
class Tally:
    """The prompts that are still open. Each array has an entry for each, in request order."""

    round: int
    """Rounds finished so far."""
    prompts: int
    """Prompts in the request, closed ones included."""
    spent: int
    """Rollouts so far, closed groups included. Those of failed prompts are not counted."""
    kept: int
    """Groups closed as kept so far."""
    success_threshold: float
    size: Ints
    """Rollouts so far."""
    tie_key: Ints
    """Ties go to the smaller."""
    prior_mean: Floats
    """0 without a prior."""
    prior_rollouts: Floats
    """0 without a prior."""
    rewards: Floats
    """Every reward, prompt after prompt: `size` says where each ends. Of a reward in parts, this
    is the part `correct`, so that shaping cannot mislead a strategy."""

    def __len__(self) -> int:
        return len(self.size)

    @cached_property
    def correct(self) -> Ints:
        successes = (self.rewards >= self.success_threshold).astype(np.float64)
        return self._each(np.add, successes).astype(np.int64)

    @cached_property
    def mean(self) -> Floats:
        return self._each(np.add, bounded(self.rewards)) / np.maximum(self.size, 1)

    @cached_property
    def variance(self) -> Floats:
        """The population variance. Exactly 0 where all rewards are equal."""
        rewards = bounded(self.rewards)
        # Measured from each group's least reward, sums of 0/1 rewards are exact.
        above = rewards - self._each(np.minimum, rewards).repeat(self.size)
        total, squares = self._each(np.add, above), self._each(np.add, above * above)
        scaled = np.maximum(self.size * squares - total**2, 0)
        variance: Floats = scaled / np.maximum(self.size, 1) ** 2
        return variance

    @cached_property
    def mixed(self) -> Bools:
        rewards = bounded(self.rewards)
        return self._each(np.maximum, rewards) - self._each(np.minimum, rewards) > FLAT_WITHIN

    def ranked(self, scores: Floats | None = None, among: Bools | None = None) -> Ints:
        """Positions by falling score, then by tie key. Without scores, by tie key alone."""
        chosen = np.arange(len(self)) if among is None else np.flatnonzero(among)
        if scores is None:
            return chosen[np.argsort(self.tie_key[chosen])]
        return chosen[ranking(scores[chosen], self.tie_key[chosen])]

    def where(self, positions: Ints) -> Bools:
        """A mask that is true at `positions`."""
        mask = np.zeros(len(self), np.bool_)
        mask[positions] = True
        return mask

    def give(self, positions: Ints, rollouts: Ints | int) -> Ints:
        """A count for each prompt: `rollouts` at `positions`, and 0 elsewhere."""
        counts = np.zeros(len(self), np.int64)
        counts[positions] = rollouts
        return counts

    def _each(self, operation: np.ufunc, values: Floats) -> Floats:
        """Reduce each prompt's values. A prompt without any gets 0."""
        results = np.zeros(len(self))
        if len(values):
            started = self.size > 0
            results[started] = operation.reduceat(values, (self.size.cumsum() - self.size)[started])
        return results
