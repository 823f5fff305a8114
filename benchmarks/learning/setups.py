"""The set-ups compared. Each generates about 512 rollouts for each update of the weights.

That is held equal because more updates on the same rollouts change learning by themselves.
"""

from typing import Any

from benchmarks.learning.training import Setup

BASELINE = "uniform, 64 x 8"
RECOMMENDED = "recommended"
_LIKELIHOOD = {"name": "likelihood"}


def _uniform(rollouts: int, **rest: Any) -> Setup:
    strategy = {"name": "uniform", "rollouts": rollouts}
    return Setup.model_validate({"groups": 512 // rollouts, "strategy": strategy, **rest})


def _of(strategy: dict[str, Any], **rest: Any) -> Setup:
    return Setup.model_validate({"strategy": strategy, **rest})


def setups(regime: str) -> dict[str, Setup]:
    # `until_correct` spends less on an easier prompt, so it needs more of them for 512 rollouts.
    selected, shuffled = (384, 304) if regime == "split" else (192, 176)
    until_correct, thompson = {"name": "until_correct"}, {"name": "thompson"}
    leading = {
        BASELINE: _uniform(8),
        RECOMMENDED: _of(until_correct, advantage=_LIKELIHOOD, selector=thompson, groups=selected),
        "VIGOR": _of({"name": "vigor"}),
        "uniform, 128 x 4": _uniform(4),
    }
    if regime == "open":
        return leading
    return leading | {
        "VIGOR, random cuts": _of({"name": "vigor", "score": "random"}),
        "VIGOR, hardest first": _of({"name": "vigor", "score": "difficulty"}),
        "GRESO": _uniform(8, selector={"name": "greso"}),
        "RL-ZVP": _uniform(8, advantage={"name": "rl_zvp"}),
        "PODS": _uniform(32, filter={"name": "pods", "keep": 8}),
        "DAPO": _of({"name": "dapo"}, groups=20),
        "uniform, 256 x 2": _uniform(2),
        "likelihood, uniform 256 x 2": _uniform(2, advantage=_LIKELIHOOD),
        "likelihood, until_correct": _of(until_correct, advantage=_LIKELIHOOD, groups=shuffled),
    }
