"""Guesses the rewards that are not known yet, to find the slots that the plan will likely need."""

from array import array
from collections.abc import Callable

import numpy as np

from vigor_core.arrays import Bools, Floats, Ints

Draw = Callable[[Ints, Ints], Floats]
"""Gives a reward for each slot, from the slots' prompts and indices."""

_GUESSES = 16
_HEDGE_SHARE = 0.03
"""The most doubtful slots to start at once, as a share of the plan's. Late in a batch few are in
doubt and each could delay its end, so this covers them all. Early on it covers none."""
_HURRIED_WASTE = 0.13
"""The share of its tokens that a batch in a hurry may expect to spend on wrong guesses. It is
released with the cube of the batch's progress, since late guesses are better and save more."""
_NEWS_SHARE, _HURRIED_NEWS_SHARE = 2, 4
"""Guess again once one in this many of the awaited rewards has come. A batch then takes a number
of forecasts that grows with the logarithm of its size."""


class Lookahead:
    """Splits the batch's rewards into high and low, and gives each prompt a Beta posterior for its
    share of high ones. With rewards of 0 and 1 that is the posterior of its pass rate.
    """

    def __init__(self, prompts: int, success_threshold: float) -> None:
        self._prompts = prompts
        self._success_threshold = success_threshold
        self._owners, self._rewards = array("q"), array("d")
        self._known_at_last_forecast: int | None = None
        self._rng = np.random.default_rng(0)
        self._tokens, self._measured = np.zeros(prompts), np.zeros(prompts)
        self._started: Ints = np.zeros(prompts, np.int64)

    def record(self, prompt: int, reward: float) -> None:
        self._owners.append(prompt)
        self._rewards.append(reward)

    def record_length(self, prompt: int, tokens: int) -> None:
        self._tokens[prompt] += tokens
        self._measured[prompt] += 1

    def is_due(self, running: int, *, hurry: bool) -> bool:
        if self._known_at_last_forecast is None:
            return True
        news = len(self._rewards) - self._known_at_last_forecast
        return news > 0 and news * (_HURRIED_NEWS_SHARE if hurry else _NEWS_SHARE) >= running

    def likely_sizes(self, forecast: Callable[[Draw], Ints], *, hedge: bool, hurry: bool) -> Ints:
        """For each prompt, the slots that every forecast needs, and with `hedge` a few more."""
        self._known_at_last_forecast = len(self._rewards)
        owners, rewards = np.array(self._owners), np.array(self._rewards)
        is_high, values = self._split(rewards)
        highs = np.bincount(owners[is_high], minlength=self._prompts)
        lows = np.bincount(owners[~is_high], minlength=self._prompts)
        # The prior is worth one rollout, at the batch's own rate.
        rate = (is_high.sum() + 1) / (len(rewards) + 2)
        sizes = [
            forecast(self._draw(self._rng.beta(highs + rate, lows + 1 - rate), *values))
            for _ in range(_GUESSES)
        ]
        guesses = np.array(sizes)
        likely = hedged_sizes(guesses, _HEDGE_SHARE if hedge else 0)
        if not hurry:
            return likely
        progress = min(1, len(rewards) / max(1, guesses.sum(axis=1).mean()))
        self._started = hurried_sizes(
            guesses,
            np.maximum(self._started, likely),
            self._lengths(),
            _HURRIED_WASTE * progress**3,
        )
        possible: Ints = guesses.max(axis=0)
        return np.minimum(self._started, possible)

    def _lengths(self) -> Floats:
        """Each prompt's mean so far. One whose rollouts are all still running counts as longest."""
        means = self._tokens / np.maximum(self._measured, 1)
        return np.where(self._measured > 0, means, max(1, means.max()))

    def _split(self, rewards: Floats) -> tuple[Bools, tuple[Floats, Floats]]:
        """Which rewards are high, and the high and the low values to draw from."""
        threshold = self._success_threshold
        is_high = rewards >= threshold
        if len(rewards) and (is_high.all() or not is_high.any()):
            is_high = rewards > rewards.min() / 2 + rewards.max() / 2
        if is_high.any():
            return is_high, (rewards[is_high], rewards[~is_high])
        return rewards >= threshold, (np.array([threshold]), np.array([threshold - 1]))

    def _draw(self, high_rate: Floats, high: Floats, low: Floats) -> Draw:
        def draw(prompts: Ints, _: Ints) -> Floats:
            chance, pick = self._rng.random((2, len(prompts)))
            drawn: Floats = np.where(
                chance < high_rate[prompts],
                high[(pick * len(high)).astype(int)],
                low[(pick * len(low)).astype(int)],
            )
            return drawn

        return draw


def hedged_sizes(guesses: Ints, share: float) -> Ints:
    """The slots that every guess needs, then those that all but one need, and so on as they fit."""
    levels = np.sort(guesses, axis=0)
    totals = levels.sum(axis=1)
    fitting = np.count_nonzero(totals <= totals[0] + share * totals.mean())
    sizes: Ints = levels[fitting - 1]
    return sizes


def hurried_sizes(guesses: Ints, started: Ints, lengths: Floats, waste_share: float) -> Ints:
    """Adds to the `started` slots until the tokens expected in vain reach a share of the plan's.

    Likely slots go first, and those of long prompts, since a batch ends with its longest rollouts.
    """
    levels = np.sort(guesses, axis=0)
    wasted = np.maximum(started - levels, 0) @ lengths
    allowance = (waste_share * (levels @ lengths) - wasted).mean()
    # Each step from one level to the next holds the slots that so many guesses do not need.
    steps = np.diff(np.maximum(levels, started), axis=0)
    below, prompts = np.nonzero(steps)
    doubt = (below + 1) / len(levels)
    order = np.argsort(-(1 - doubt) / doubt * lengths[prompts] ** 2, kind="stable")
    costs = steps[below, prompts] * doubt * lengths[prompts]
    chosen = order[np.cumsum(costs[order]) <= allowance]
    sizes = started.copy()
    np.maximum.at(sizes, prompts[chosen], levels[below[chosen] + 1, prompts[chosen]])
    return sizes
