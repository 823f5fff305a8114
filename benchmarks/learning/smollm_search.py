"""Each method's settings on SmolLM2: a search on one seed, then further trials on two others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.learning import report
from benchmarks.learning.results import Results, Scenario
from benchmarks.learning.search import SearchSpace, climb
from benchmarks.learning.setups import (
    BEST,
    PLAIN,
    REPLAYED,
    VIGOR,
    grpo,
    uniform,
    until_correct,
    vigor,
)
from benchmarks.learning.study import Arm, Study, changed
from benchmarks.learning.training import Setup

CHECKED_SEEDS = range(10, 15)
"""The first search's choices were measured on these, and then tuned further on two of them."""
_FURTHER_SEEDS = (12, 13)
_FURTHER_SHARES = {"taught": 1 / 4, "barely-taught": 3 / 8}
"""Further trials are ranked after this share of the budget."""

_RATES = (0.000075, 0.00015, 0.0003, 0.0006, 0.0012, 0.0024)
_BATCHES = (256, 128, 64, 32, 16)
_PLAIN = SearchSpace(
    grpo,
    {"rate": _RATES, "batch": _BATCHES, "group": (2, 4, 8, 16)},
    {"rate": 0.0006, "batch": 128, "group": 4},
)
_WITH_REPLAY = {
    name: SearchSpace(
        partial(build, replay_batches=8),
        {"rate": _RATES[::-1], "replay_updates": (3, 7, 15), "batch": _BATCHES},
        {"rate": 0.0003, "replay_updates": 7, "batch": 128},
    )
    for name, build in {
        REPLAYED: partial(grpo, group=4, clip_high=0.28),
        VIGOR: partial(vigor, (3, 1), "variance_then_difficulty"),
        BEST: partial(until_correct, 8, "shuffle"),
    }.items()
}


def _trial(prompts: int, lr: float, warmup_steps: int | None, **rest: Any) -> dict[str, Any]:
    return {"prompts": prompts, "lr": lr, "warmup_steps": warmup_steps, "replay_updates": 15} | rest


def _until_correct(**settings: int) -> dict[str, Any]:
    return {"name": "until_correct", **settings}


_GRPO_OBJECTIVE: dict[str, Any] = {
    "advantage": {"name": "grpo"},
    "loss": {"clip_high": 0.28},
}
_FURTHER: dict[str, dict[str, list[dict[str, Any]]]] = {
    "taught": {
        PLAIN: [{"lr": 7.5e-5}],
        REPLAYED: [
            _trial(32, 1.1e-4, 4),
            _trial(32, 1.5e-4, 4),
            _trial(32, 2.1e-4, 8),
            _trial(16, 1.1e-4, 8),
        ],
        VIGOR: [_trial(37, 7.5e-5, 4)],
        BEST: [_trial(32, 1.1e-4, 4), _trial(32, 5.3e-5, None)],
    },
    "barely-taught": {
        PLAIN: [{"lr": 3e-4}, {"prompts": 8, "lr": 1.1e-4}, {"prompts": 8, "lr": 1.5e-4}],
        REPLAYED: [
            *(_trial(32, lr, 4) for lr in (1.1e-4, 1.5e-4, 2.1e-4)),
            _trial(32, 1.5e-4, 8),
            _trial(32, 3e-4, 4, replay_updates=7),
            _trial(16, 1.1e-4, 4),
            _trial(16, 1.5e-4, 4, strategy=uniform(8)),
            _trial(21, 1.5e-4, 4, strategy=_until_correct(initial_rollouts=2)),
        ],
        VIGOR: [_trial(37, 7.5e-5, 8), _trial(37, 1.5e-4, 4, **_GRPO_OBJECTIVE)],
        BEST: [
            _trial(32, 7.5e-5, 4),
            _trial(32, 1.1e-4, 8),
            _trial(32, 7.5e-5, 4, strategy=_until_correct(max_rollouts=4)),
            *(_trial(16, 7.5e-5, 4, strategy=_until_correct(max_rollouts=n)) for n in (16, 32)),
        ],
    },
}
"""Changes to the first search's choice, picked by hand."""


def first_choices(results: Results, scenario: Scenario) -> dict[str, Setup]:
    plain = climb(_PLAIN, partial(Study(results, scenario, plain=[]).cost, share=1), trials=9)[0]
    cost = partial(Study(results, scenario, [plain]).cost, share=0.5)
    return {PLAIN: plain} | {
        name: climb(space, cost, trials=6)[0] for name, space in _WITH_REPLAY.items()
    }


def final_choices(study: Study, first: dict[str, Setup]) -> dict[str, Setup]:
    """Plain GRPO is ranked by pass@1, and the others by the score that lags it the most."""
    budget, share = study.scenario.budget, _FURTHER_SHARES[study.scenario.name]
    trials = {
        name: [first[name], *(changed(first[name], **change) for change in changes)]
        for name, changes in _FURTHER[study.scenario.name].items()
    }

    def score(
        setup: Setup, field: str, share: float, seeds: Sequence[int] = _FURTHER_SEEDS
    ) -> float:
        runs = study.runs(Arm([setup], share), seeds)
        return float(report.values_at(runs, field, share * budget).mean())

    plain = max(trials.pop(PLAIN), key=lambda setup: score(setup, "pass_at_1", 1))
    target = {field: score(plain, field, 1, CHECKED_SEEDS) for field in report.MATCHED}

    def progress(setup: Setup) -> float:
        return min(score(setup, field, share) / wanted for field, wanted in target.items())

    return {PLAIN: plain} | {name: max(setups, key=progress) for name, setups in trials.items()}
