"""Finds the steps at which each diagnosis held."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Diagnosis:
    name: str
    """A fixed key, such as `cut_off`."""
    title: str
    evidence: str
    """The figures, as of the last step at which it held."""
    cause: str
    advice: tuple[str, ...]
    """What to change, the likeliest remedy first."""
    steps: tuple[tuple[int, int], ...]
    """The first and the last step of each stretch in which it held."""
    is_current: bool
    """Whether it still holds at the end of the lines."""


def diagnose(config: Mapping[str, Any], lines: Iterable[Mapping[str, Any]]) -> list[Diagnosis]:
    """`config` is that of `run.json`."""
    stretches: list[tuple[int, int]] = []
    evidence, holds = "", False
    for line in lines:
        cut_off, rollouts = line.get("truncated", 0), line.get("generated_rollouts", 0)
        held, holds = holds, rollouts >= 16 and cut_off >= 0.75 * rollouts
        if holds:
            stretches.append((stretches.pop()[0] if held else line["step"], line["step"]))
            evidence = f"{cut_off} of {rollouts} rollouts were cut off."
    if not stretches:
        return []
    cause = "The limit on their length leaves no room for an answer."
    advice = (f"Raise sampling.max_tokens from {config['sampling']['max_tokens']}.",)
    title = "Most rollouts are cut off"
    return [Diagnosis("cut_off", title, evidence, cause, advice, tuple(stretches), holds)]
