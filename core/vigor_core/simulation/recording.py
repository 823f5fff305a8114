"""Recorded rollouts as arrays, from which the rewards and lengths of new ones are drawn.

A rollout's kind is whether it was correct. Time is cut into phases, within which the policy counts
as unchanged. A pool is all the rollouts of one kind in one phase.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vigor_core.arrays import Bools, Floats, Ints

_MAX_PHASES = 12
_MIN_VISITS_IN_A_PHASE = 32
# The share of equal rewards is measured on at most so many observations.
_MAX_MEASURED = 4096


class Observation(NamedTuple):
    """The rollouts of one prompt at one step."""

    prompt_id: str
    step: int
    rewards: Sequence[float]
    lengths: Sequence[int]
    correctness: Sequence[float] = ()
    """Only where the rewards are shaped."""


class Drawn(NamedTuple):
    """New rollouts. Each array has an entry for each."""

    rewards: Floats
    lengths: Floats
    correctness: Floats


class Recording:
    def __init__(self, observations: Sequence[Observation], success_threshold: float) -> None:
        observations = sorted(observations, key=lambda seen: seen.step)
        self.ids = list(dict.fromkeys(seen.prompt_id for seen in observations))
        self.numbers = {prompt_id: number for number, prompt_id in enumerate(self.ids)}
        self.prompt = np.array([self.numbers[seen.prompt_id] for seen in observations])
        self.size = np.array([len(seen.rewards) for seen in observations])

        steps, place = np.unique([seen.step for seen in observations], return_inverse=True)
        self.steps = len(steps)
        by_visits = len(observations) // _MIN_VISITS_IN_A_PHASE
        self.phases = max(1, min(_MAX_PHASES, self.steps, by_visits))
        self.phase = place * self.phases // self.steps

        owner = np.arange(len(observations)).repeat(self.size)
        rewards = np.array([reward for seen in observations for reward in seen.rewards], float)
        lengths = np.array([length for seen in observations for length in seen.lengths], float)
        correctness = np.array(
            [value for seen in observations for value in seen.correctness or seen.rewards], float
        )
        right = correctness >= success_threshold
        self.correct = np.bincount(owner, right, len(observations)).astype(np.int64)
        self.mean_length: Floats = np.bincount(owner, lengths, len(observations)) / self.size

        # Each observation's wrong rollouts and then its right ones, so that either is one span.
        order = np.lexsort((right, owner))
        self._rewards, self._correctness = rewards[order], correctness[order]
        self._start = self.size.cumsum() - self.size
        self._pools = _Pools(self.phase[owner], right[order], self._rewards, lengths[order])
        self._unseen_reward = np.array([min(0.0, success_threshold - 1), success_threshold])
        self._own_share = np.array([self._fit_own_share(kind) for kind in (False, True)])

    def nearest(self, phase: int) -> Ints:
        """For each prompt, its observation that is closest to the phase."""
        order = np.lexsort((np.abs(self.phase - phase), self.prompt))
        return order[np.unique(self.prompt[order], return_index=True)[1]]

    def rollouts(
        self, observed: Ints, right: Bools, phase: int, random: np.random.Generator
    ) -> Drawn:
        """A new rollout for each of these observations' prompts in a phase.

        Each is modelled on one of the prompt's own rollouts, of the same kind if it has any. It
        keeps that rollout's rank in length within its pool, so lengths change as the run learns.
        """
        kind, pools = right.astype(np.int64), self._pools
        start, own = self._span(observed, right)
        start = np.where(own, start, self._start[observed])
        picked = start + random.integers(np.where(own, own, self.size[observed]))
        lengths = pools.lengths[pools.at_rank(phase, kind, pools.rank[picked])]
        pooled = pools.order[pools.at_rank(phase, kind, random.random(len(kind)))]
        is_own = (own > 0) & (random.random(len(kind)) < self._own_share[kind])
        chosen = np.where(is_own, picked, pooled)
        rewards, correctness = (
            np.where(pools.has_kind[kind], values[chosen], self._unseen_reward[kind])
            for values in (self._rewards, self._correctness)
        )
        return Drawn(rewards, lengths, correctness)

    def _span(self, observed: Ints, right: Bools) -> tuple[Ints, Ints]:
        """Where each observation's rollouts of a kind start, and how many they are."""
        wrong = self.size[observed] - self.correct[observed]
        return self._start[observed] + wrong * right, np.where(right, self.correct[observed], wrong)

    def _fit_own_share(self, right: bool) -> float:
        """The share of rewards to draw from the prompt's own rollouts, and not from the pool.

        Shaped rewards seldom tie, but two draws from a prompt's few recorded ones often do, which
        would make its groups flat. With a share s, two draws tie with probability
        pool + s^2 (own - pool). This solves for the s at which that is the recorded rate.
        """
        observed = np.unique(np.linspace(0, len(self.size) - 1, _MAX_MEASURED).astype(np.int64))
        starts, counts = self._span(observed, np.full(len(observed), right))
        groups = [self._rewards[s : s + n] for s, n in zip(starts, counts, strict=True) if n]
        # Only a group's first two are compared, since its size may depend on its rewards.
        if not (first_ties := [group[0] == group[1] for group in groups if len(group) > 1]):
            return 0.0
        own = np.mean([_chance_of_a_tie(group) for group in groups])
        pool = np.mean([_chance_of_a_tie(each) for each in self._pools.rewards_by_phase(right)])
        if own <= pool:
            return 1.0
        return float(np.sqrt(np.clip((np.mean(first_ties) - pool) / (own - pool), 0, 1)))


class _Pools:
    """Every rollout's reward and length, sorted by pool and then by length."""

    def __init__(self, phase: Ints, right: Bools, rewards: Floats, lengths: Floats) -> None:
        pool = 2 * phase + right
        self.order = order = np.lexsort((lengths, pool))
        self.rewards, self.lengths = rewards[order], lengths[order]
        sizes = np.bincount(pool, minlength=2 * (phase.max() + 1))
        starts = sizes.cumsum() - sizes
        self.rank = (order.argsort() - starts[pool] + 0.5) / sizes[pool]
        """From 0 to 1, for each rollout in the order given: its place by length in its pool."""
        self.has_kind = np.bincount(right, minlength=2) > 0
        # An empty pool borrows the nearest in time, of its own kind if there is any.
        wanted, filled = np.arange(len(sizes))[:, None], np.flatnonzero(sizes)
        used = filled[(abs(wanted - filled) + len(sizes) * ((wanted - filled) % 2)).argmin(axis=1)]
        self._starts, self._sizes = starts[used].reshape(-1, 2), sizes[used].reshape(-1, 2)

    def at_rank(self, phase: int, kind: Ints, rank: Floats) -> Ints:
        places: Ints = self._starts[phase, kind] + (rank * self._sizes[phase, kind]).astype(int)
        return places

    def rewards_by_phase(self, right: bool) -> list[Floats]:
        spans = zip(self._starts[:, int(right)], self._sizes[:, int(right)], strict=True)
        return [self.rewards[start : start + size] for start, size in spans]


def _chance_of_a_tie(rewards: Floats) -> float:
    """Between two draws with replacement."""
    return sum(count**2 for count in Counter(rewards.tolist()).values()) / len(rewards) ** 2
