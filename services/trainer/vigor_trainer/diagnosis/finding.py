"""What every check is given, and what it returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vigor_trainer.diagnosis.window import Window

# Three standard errors, since a long run repeats each test thousands of times.
_ERRORS_TO_BEGIN = 3


class Finding(NamedTuple):
    title: str
    evidence: str
    cause: str
    advice: list[str | None]
    """None stands for a remedy that does not fit this run."""


@dataclass(frozen=True)
class Case:
    window: Window
    config: Mapping[str, Any]
    held: bool
    """Whether this check's finding held last time."""

    def setting(self, key: str) -> Any:
        """None if it is unset, or if the release that stored the config lacked it."""
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def data_settings(self, key: str) -> list[Any]:
        """A key of `[data]` for each training source, since a source may have its own."""
        train, shared = self.setting("data.train"), self.setting(f"data.{key}")
        sources = train if isinstance(train, list) else [train]
        return [each.get(key, shared) if isinstance(each, dict) else shared for each in sources]

    def change(self, verb: str, key: str) -> str:
        return f"{verb} {key} from {self.setting(key):.10g}"

    @property
    def likely_win(self) -> float | None:
        """The best reward so far, if it misses the threshold yet is too high for partial credit."""
        best, threshold = self.window.best_correctness, self.setting("batch.success_threshold")
        return best if threshold / 2 <= best < threshold else None

    @property
    def errors(self) -> float:
        """The standard errors by which a figure must pass its threshold.

        A finding begins on strong evidence, and lasts while the figure is past the threshold at
        all, so that it does not come and go.
        """
        return 0 if self.held else _ERRORS_TO_BEGIN

    def at_least(self, share: float, trials: float) -> float:
        """The lower end of Wilson's interval for a share."""
        share, spread = min(max(share, 0), 1), self.errors**2 / trials
        width = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        return (share + spread / 2 - width) / (1 + spread)

    def at_most(self, share: float, trials: float) -> float:
        return 1 - self.at_least(1 - share, trials)


def in_last(steps: float) -> str:
    return "in the last step" if steps == 1 else f"in the last {steps:.0f} steps"
