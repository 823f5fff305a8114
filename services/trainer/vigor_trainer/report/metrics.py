"""What the page shows of the lines of `metrics.jsonl`: curves, totals and diagnoses."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from vigor_trainer.diagnosis import Diagnoser
from vigor_trainer.report.curves import Curves
from vigor_trainer.store.step_log import Line, numbers_in

_RATIOS = {
    "length": ("tokens", "generated_rollouts"),
    "share/cut_off": ("truncated", "generated_rollouts"),
    "share/unanswered": ("unanswered", "generated_rollouts"),
    "share/no_gradient": ("wasted_rollouts", "generated_rollouts"),
    "share/mixed_groups": ("mixed_groups", "groups"),
    "share/audit_mixed": ("audit_mixed", "audit_prompts"),
}
_TOTALS = (
    *("generated_rollouts", "wasted_rollouts", "discarded_rollouts", "truncated", "tokens"),
    *("step_s", "audit_prompts", "audit_mixed", "time/", "group_sizes/", "outcomes/", "ends/"),
)


class RunMetrics:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.step = 0
        self.training = Curves()
        self.held_out = Curves()
        """Apart, so that a few evaluations are not averaged with the many steps between them."""
        self._totals: Counter[str] = Counter()
        self._diagnoser = Diagnoser(config)

    def add(self, line: Line, outcomes: Mapping[str, int]) -> None:
        """`outcomes` counts the step's rollouts by the kind of their group."""
        self.step = line["step"]
        with contextlib.suppress(Exception):  # The trainer warns of it, and the curves go on.
            self._diagnoser.add(line)
        numbers = numbers_in(line | {"outcomes": outcomes})
        values = {name: value for name, value in numbers.items() if math.isfinite(value)}
        self._totals.update({k: v for k, v in values.items() if k.startswith(_TOTALS)})
        axes = {
            "step": values.pop("step"),
            "total_rollouts": self._totals["generated_rollouts"],
            "total_s": self._totals["step_s"],
        }
        scores = {k: values.pop(k) for k in list(values) if k.startswith(("eval/", "eval_"))}
        if scores:
            self.held_out.add(axes | scores)
        if self.step:
            for name in self._totals:
                # A phase that a step lacks took no time, which matters to a mean over steps.
                if name.startswith(("time/", "ends/")):
                    values.setdefault(name, 0)
            for name, (part, whole) in _RATIOS.items():
                if part in values and values.get(whole):
                    values[name] = values[part] / values[whole]
            charted = {k: v for k, v in values.items() if not k.startswith("group_sizes/")}
            self.training.add(axes | charted)

    def for_page(self, most_numbers: int) -> dict[str, Any]:
        held_out = max(1, min(self.held_out.numbers, most_numbers // 3))
        return {
            "step": self.step,
            "training": self.training.for_page(max(1, most_numbers - held_out)),
            "held_out": self.held_out.for_page(held_out),
            "has_too_many_curves": self.training.has_too_many or self.held_out.has_too_many,
            "totals": self._totals,
            "diagnoses": [asdict(each) for each in self._diagnoser.diagnoses()],
        }
