"""The terminal's words for a step, and for a diagnosis."""

import textwrap

from vigor_trainer.diagnosis import Diagnosis
from vigor_trainer.diagnosis.window import Line, has_no_gradient

_WIDTH = 100


def step_lines(line: Line, steps: int | None, seconds_left: float | None) -> list[str]:
    """One line, and a second for a reward of several parts."""
    fields = [f"step {line['step']}" + (f"/{steps}" if steps else "")]
    if rollouts := line["generated_rollouts"]:
        fields += [f"reward {line['reward']:.3f}", f"length {line['length']:.0f}"]
        fields += [f"turns {line['turns']:.1f}"] if "turns" in line else []
        fields += [f"cut off {line['truncated'] / rollouts:.0%}"]
        fields += [] if line["entropy"] is None else [f"entropy {line['entropy']:.2f}"]
    if failed := line["error_groups"]:
        fields.append(f"{failed} of {failed + line['prompts']} prompts failed")
    fields += [f"{line['tokens_per_s']:,.0f} tok/s", f"{line['step_s']:.1f} s"]
    if seconds_left is not None:
        minutes, seconds = divmod(round(seconds_left), 60)
        fields.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
    if has_no_gradient(line):
        fields.append("no gradient")
    parts = [f"{name} {value:.3f}" for name, value in line["rewards"].items()]
    return ["  ".join(fields), *(["  parts: " + "  ".join(parts)] if parts[1:] else [])]


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    return [
        f"warning: {_title(diagnosis)}",
        *_wrapped(f"{diagnosis.evidence} {diagnosis.cause}", "  "),
        *(line for remedy in diagnosis.advice for line in _wrapped(remedy, "  - ")),
    ]


def reminder_lines(diagnosis: Diagnosis) -> list[str]:
    since = diagnosis.steps[-1][0]
    remedy = _wrapped(diagnosis.advice[0], "  - ")
    return [f"warning: since step {since}, {_title(diagnosis)}", *remedy]


def _title(diagnosis: Diagnosis) -> str:
    return diagnosis.title[0].lower() + diagnosis.title[1:]


def _wrapped(text: str, start: str) -> list[str]:
    indent = " " * len(start)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False
    )
