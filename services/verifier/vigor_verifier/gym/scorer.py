"""The program that scores answers in the sandbox. It is sent there as text, and not imported."""

import ast
import sys
from typing import Any

from reasoning_gym.factory import DATASETS
from sympy import parse_expr

# Their scorers compare with tuples, which JSON has turned into lists.
_GRIDS_AS_TUPLES = ("arc_agi", "rearc")


def score(
    name: str, settings: dict[str, Any], entry: dict[str, Any], answers: list[str]
) -> list[float]:
    if name not in DATASETS:
        raise LookupError(f"reasoning-gym has no dataset {name!r}")
    dataset_type, settings_type = DATASETS[name]
    dataset = dataset_type(config=settings_type(**{"seed": 0, "size": 1} | settings))
    # Several scorers read a list with `eval`, by which an answer could set its own score.
    vars(sys.modules[dataset_type.__module__])["eval"] = _safe_eval(entry)
    if name in _GRIDS_AS_TUPLES:
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    return [_score_one(name, dataset, entry, answer) for answer in answers]


def _safe_eval(entry: dict[str, Any]) -> Any:
    """`bitwise_arithmetic` evaluates the problem itself, which is not a literal."""
    problem = entry["metadata"].get("problem")
    return lambda text: eval(text) if text == problem else ast.literal_eval(text)


def _score_one(name: str, dataset: Any, entry: dict[str, Any], answer: str) -> float:
    try:
        value = float(dataset.score_answer(answer, entry))
    except Exception:  # Many scorers raise on an answer that they cannot parse.
        return 0.0
    # Its scorer allows a relative error of 1e-5, in which 25*20 + 3/77/91 hides three numbers.
    if name == "countdown" and value == 1 and parse_expr(answer) != entry["metadata"]["target"]:
        return 0.0
    return min(value, 1.0) if value > 0 else 0.0
