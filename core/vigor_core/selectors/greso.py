"""GRESO (arXiv 2506.02177).

It follows the authors' code, without the adaptive top-up; `dapo` gives a fixed one. A short batch
is filled from the skipped prompts.
"""

from typing import ClassVar

from vigor_core.priors import Visits
from vigor_core.selectors.selector import (
    ALL_CORRECT,
    ALL_WRONG,
    MIXED,
    Selector,
    SelectorState,
    kind_of,
)
from vigor_core.settings import Share

_RATE_NAMES = {ALL_CORRECT: "easy", ALL_WRONG: "hard"}
_FIRST_RATE, _LEAST_RATE, _MOST_RATE, _RATE_STEP = 0.5, 0.05, 0.95, 0.01
_LEAST_CHANCE = 0.01


class Greso(Selector):
    """Skips prompts at random, more often after each all-correct or all-wrong visit in a row."""

    name: ClassVar[str] = "greso"

    easy_share: Share = 0.25 / 3
    """The share of all-correct groups that skipping steers towards."""
    hard_share: Share = 0.5 / 3
    """The share of all-wrong groups that skipping steers towards."""

    def select(self, state: SelectorState, count: int) -> list[str]:
        random = state.random()
        taken: list[str] = []
        skipped: list[str] = []
        for prompt_id in state.stream.walk():
            skip = random.random() < self.skip_chance(state, prompt_id)
            (skipped if skip else taken).append(prompt_id)
            if len(taken) == count:
                break
        return taken + skipped[: count - len(taken)]

    def skip_chance(self, state: SelectorState, prompt_id: str) -> float:
        kind, run = state.records.get(prompt_id, (MIXED, 0))
        if kind == MIXED:
            return 0.0
        rate = state.shared.get(_RATE_NAMES[kind], _FIRST_RATE)
        return 1 - max(float(rate**run), _LEAST_CHANCE)

    def observe(self, state: SelectorState, visits: Visits) -> None:
        kinds = [kind_of(correct) for correct in visits.values()]
        for prompt_id, kind in zip(visits, kinds, strict=True):
            earlier, run = state.records.get(prompt_id, (MIXED, 0))
            state.records[prompt_id] = [kind, run + 1 if kind == earlier else 1]
        if state.stream.epoch == 0:
            return
        for kind, target in ((ALL_CORRECT, self.easy_share), (ALL_WRONG, self.hard_share)):
            rate = state.shared.get(_RATE_NAMES[kind], _FIRST_RATE)
            rate += -_RATE_STEP if kinds.count(kind) / len(kinds) >= target else _RATE_STEP
            state.shared[_RATE_NAMES[kind]] = min(max(rate, _LEAST_RATE), _MOST_RATE)
