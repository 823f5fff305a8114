"""From a recording to worlds: complete guesses at every prompt's pass rate over time.

A few rollouts say little about one prompt, but many prompts together say how pass rates are
spread. Each world draws that spread, then each prompt's place in it, from their posterior. So the
differences between worlds show what the recording leaves open.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from vigor_core.arrays import Floats, Ints
from vigor_core.simulation.recording import Drawn, Recording

PASS_RATES = np.sin(np.linspace(0, np.pi / 2, 25)) ** 2
"""The rates that a prompt can have: closer together near 0 and 1, where small steps matter."""

_PRIOR_PROMPTS = 2.0
_LATENESS_SIGMA = 0.6
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_FIRST_SWEEPS, _SWEEPS = 100, 25


@dataclass(frozen=True)
class World:
    recording: Recording
    observed: Ints
    """[phase, prompt]: the observation that the prompt's rollouts resemble."""
    pass_rate: Floats
    """[phase, prompt]"""
    lateness: float = 1.0
    """Another run learns sooner or later than the recorded one: this power bends its time."""
    length_scale: float = 1.0
    """The recording's mean length is an estimate, and another run has other prompts too."""

    def rollouts(self, prompts: Ints, progress: float, random: np.random.Generator) -> Drawn:
        """A new rollout for each entry of `prompts`, at a share of the way through."""
        phase = int(progress**self.lateness * self.recording.phases)
        right = random.random(len(prompts)) < self.pass_rate[phase, prompts]
        observed = self.observed[phase, prompts]
        drawn = self.recording.rollouts(observed, right, phase, random)
        return drawn._replace(lengths=drawn.lengths * self.length_scale)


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
    length_error = _relative_length_error(recording)
    sweeps = _FIRST_SWEEPS
    for number in itertools.count():
        for _ in range(sweeps):
            counts = np.zeros(spread.shape)
            np.add.at(counts, phase, random.multinomial(alike, _shares(likelihood * spread[phase])))
            # A phase's prior is the whole run's spread. A flat one would give every phase some
            # middling prompts, and so mixed groups, even where the run had none.
            overall = _shares(counts.sum(axis=0, keepdims=True) + _PRIOR_PROMPTS / len(rates))
            spread = _shares(random.gamma(counts + _PRIOR_PROMPTS * overall) + 1e-100)
        posterior = _shares(likelihood * spread[phase])[kind.ravel()]
        pass_rate = _pass_rates(recording, observed, spread, posterior, random)
        # Evenly spread quantiles, so that even a few worlds include early and late learners.
        quantile = (0.5 + number * _GOLDEN_RATIO) % 1
        lateness = math.exp(NormalDist(0, _LATENESS_SIGMA).inv_cdf(quantile))
        length_scale = random.lognormal(0, length_error)
        yield World(recording, observed, pass_rate, lateness, length_scale)
        sweeps = _SWEEPS


def _relative_length_error(recording: Recording) -> float:
    """The standard error of the difference between two runs' mean lengths, over that mean."""
    lengths, phase = recording.mean_length, recording.phase
    residuals = lengths - (np.bincount(phase, lengths) / np.bincount(phase))[phase]
    return float(np.sqrt(2 * residuals.var() / len(lengths)) / max(lengths.mean(), 1))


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
