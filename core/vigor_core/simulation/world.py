"""From a recording to worlds: complete guesses at every prompt's pass rate over time.

A few rollouts say little about one prompt, but many prompts together say how pass rates are
spread. Each world draws that spread, then each prompt's place in it, from their posterior. So the
differences between worlds show what the recording leaves open.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vigor_core.arrays import Bools, Floats, Ints

PASS_RATES = np.sin(np.linspace(0, np.pi / 2, 25)) ** 2
"""The rates that a prompt can have: closer together near 0 and 1, where small steps matter."""

_PRIOR_PROMPTS = 2.0
_LATENESS_SIGMA = 0.4
_MOST_PHASES = 12
_LEAST_VISITS_IN_A_PHASE = 32
_FIRST_SWEEPS, _SWEEPS = 100, 25


class Observation(NamedTuple):
    """The rollouts of one prompt at one step."""

    prompt_id: str
    step: int
    rewards: Sequence[float]
    lengths: Sequence[int]


class Recording:
    """Observations as arrays, in phases of time within which the policy counts as unchanged."""

    def __init__(self, observations: Sequence[Observation], success_threshold: float) -> None:
        observations = sorted(observations, key=lambda seen: seen.step)
        self.ids = list(dict.fromkeys(seen.prompt_id for seen in observations))
        self.numbers = {prompt_id: number for number, prompt_id in enumerate(self.ids)}
        self.size = np.array([len(seen.rewards) for seen in observations])
        owner = np.arange(len(observations)).repeat(self.size)
        rewards = np.array([reward for seen in observations for reward in seen.rewards], float)
        lengths = np.array([length for seen in observations for length in seen.lengths], float)
        right = rewards >= success_threshold
        self.correct = np.bincount(owner, right, len(observations)).astype(np.int64)

        # Each observation's wrong rollouts and then its right ones, so that either is one span.
        order = np.lexsort((right, owner))
        self._rewards, self._lengths = rewards[order], lengths[order]
        self._start = self.size.cumsum() - self.size
        self._of_kind = [np.flatnonzero(~right[order]), np.flatnonzero(right[order])]
        self._unseen_reward = [min(0.0, success_threshold - 1), success_threshold]

        steps, place = np.unique([seen.step for seen in observations], return_inverse=True)
        self.steps = len(steps)
        by_visits = len(observations) // _LEAST_VISITS_IN_A_PHASE
        self.phases = max(1, min(_MOST_PHASES, self.steps, by_visits))
        self.phase = place * self.phases // self.steps
        self.prompt = np.array([self.numbers[seen.prompt_id] for seen in observations])

    def nearest(self, phase: int) -> Ints:
        """For each prompt, its observation that is closest to the phase."""
        order = np.lexsort((np.abs(self.phase - phase), self.prompt))
        return order[np.unique(self.prompt[order], return_index=True)[1]]

    def rollouts(
        self, observed: Ints, right: Bools, random: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Rewards and lengths of recorded rollouts of each kind: the prompt's own if it has any."""
        wrong_count = self.size[observed] - self.correct[observed]
        own = np.where(right, self.correct[observed], wrong_count)
        within = (random.random(len(own)) * np.where(own, own, self.size[observed])).astype(int)
        picked = self._start[observed] + np.where(right & (own > 0), wrong_count, 0) + within
        rewards, lengths = self._rewards[picked], self._lengths[picked]
        for kind, others in enumerate(self._of_kind):
            lacking = np.flatnonzero((own == 0) & (right == kind))
            if len(others):
                rewards[lacking] = self._rewards[random.choice(others, len(lacking))]
            else:
                rewards[lacking] = self._unseen_reward[kind]
        return rewards, lengths


@dataclass(frozen=True)
class World:
    recording: Recording
    observed: Ints
    """[phase, prompt]: the observation that the prompt's rollouts resemble."""
    pass_rate: Floats
    """[phase, prompt]"""
    lateness: float = 1.0
    """Another run learns sooner or later than the recorded one: this power bends its time."""

    def rollouts(
        self, prompts: Ints, progress: float, random: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """A reward and a length for each entry of `prompts`, at a share of the way through."""
        phase = int(progress**self.lateness * self.recording.phases)
        right = random.random(len(prompts)) < self.pass_rate[phase, prompts]
        return self.recording.rollouts(self.observed[phase, prompts], right, random)


def worlds(recording: Recording, random: np.random.Generator) -> Iterator[World]:
    """Endless draws of a Gibbs sampler with a Dirichlet prior on each phase's spread."""
    triples = np.stack([recording.phase, recording.size, recording.correct])
    (phase, size, correct), kind, alike = np.unique(
        triples, axis=1, return_inverse=True, return_counts=True
    )
    # The likelihood is binomial even where the group's size depended on its rewards.
    rates = PASS_RATES.clip(1e-12, 1 - 1e-12)
    fit = correct[:, None] * np.log(rates) + (size - correct)[:, None] * np.log1p(-rates)
    likelihood = np.exp(fit - fit.max(axis=1, keepdims=True))
    observed = np.stack([recording.nearest(number) for number in range(recording.phases)])
    spread = np.ones((recording.phases, len(rates)))
    sweeps = _FIRST_SWEEPS
    while True:
        for _ in range(sweeps):
            counts = np.full(spread.shape, _PRIOR_PROMPTS / len(rates))
            np.add.at(counts, phase, random.multinomial(alike, _shares(likelihood * spread[phase])))
            spread = _shares(random.gamma(counts) + 1e-100)
        posterior = _shares(likelihood * spread[phase])[kind.ravel()]
        pass_rate = _pass_rates(recording, observed, spread, posterior, random)
        yield World(recording, observed, pass_rate, random.lognormal(0, _LATENESS_SIGMA))
        sweeps = _SWEEPS


def _pass_rates(
    recording: Recording,
    observed: Ints,
    spread: Floats,
    posterior: Floats,
    random: np.random.Generator,
) -> Floats:
    """A prompt keeps its rank in difficulty in the phases in which it was not seen."""
    level = (posterior.cumsum(axis=1)[:, :-1] < random.random((len(posterior), 1))).sum(axis=1)
    below = spread.cumsum(axis=1)
    at = recording.phase, level
    rank = below[at] - spread[at] * random.random(len(level))
    levels = [
        np.searchsorted(edges[:-1], rank[seen]) for edges, seen in zip(below, observed, strict=True)
    ]
    rates: Floats = PASS_RATES[np.stack(levels)]
    return rates


def _shares(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(axis=1, keepdims=True)
    return shares
