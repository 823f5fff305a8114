"""Runs the checks after each step, and keeps the steps at which each diagnosis held."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vigor_trainer.diagnosis import learning, rollouts, speed
from vigor_trainer.diagnosis.finding import Case, Finding
from vigor_trainer.diagnosis.window import Line, Window, is_number

_Check = Callable[[Case], Finding | None]

_FLAT = ("too_hard", "too_easy", "flat", "no_gradient")
# Each diagnosis, with the symptoms that it explains and so hides. Causes come first.
_CHECKS: dict[str, tuple[_Check, tuple[str, ...]]] = {
    "logprob_gap": (learning.logprob_gap, ()),
    "entropy_collapse": (learning.entropy_collapse, ("reward_collapse", *_FLAT)),
    "reward_collapse": (learning.reward_collapse, ("held_out_falling", "no_answer", *_FLAT)),
    "failed_prompts": (rollouts.failed_prompts, ()),
    "cut_off": (rollouts.cut_off, ("no_answer", *_FLAT)),
    "no_answer": (rollouts.no_answer, _FLAT),
    "unreached_threshold": (rollouts.unreached_threshold, _FLAT),
    "too_hard": (rollouts.too_hard, ("no_gradient",)),
    "too_easy": (rollouts.too_easy, ("no_gradient",)),
    "flat": (rollouts.flat, ("no_gradient",)),
    "no_gradient": (rollouts.no_gradient, ()),
    "held_out_falling": (learning.held_out_falling, ()),
    "engines_idle": (speed.engines_idle, ()),
}
NAMES = tuple(_CHECKS)


@dataclass(frozen=True)
class Diagnosis:
    name: str
    """One of `NAMES`."""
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


@dataclass
class _Stretches:
    finding: Finding
    steps: list[tuple[int, int]] = field(default_factory=list)


class Diagnoser:
    """`diagnose`, a line at a time. The work for a line does not grow with the run."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._window = Window()
        self._step: int | None = None
        self._settings: str | None = None
        self._shown: list[str] = []
        """Those that hold, and that no other hides."""
        self._found: dict[str, _Stretches] = {}

    def add(self, line: Line) -> None:
        """For a line that has its held-out scores already, if it is to have any."""
        self.add_step(line)
        if line.get("eval"):
            self.add_scores(line)

    def add_step(self, line: Line) -> None:
        # A data frame saves a key that a line lacked as null.
        line = {key: value for key, value in line.items() if value is not None}
        if not (line.get("generated_rollouts") and is_number(line.get("reward"))):
            return
        if self._step is not None and line.get("settings") != self._settings:
            self._forget_evidence(line["step"])
        self._step, self._settings = line["step"], line.get("settings")
        self._window.add_step(line)
        self._check(line["step"])

    def add_scores(self, line: Line) -> None:
        """For a step's held-out scores, which may come some steps after it."""
        self._window.add_scores(line)
        if self._step is not None:
            self._check(self._step)

    def current(self) -> list[Diagnosis]:
        return [self._diagnosis(name) for name in self._shown]

    def diagnoses(self) -> list[Diagnosis]:
        """All that held at some step, the current ones first."""
        past = [self._diagnosis(name) for name in self._found if name not in self._shown]
        return self.current() + past

    def _check(self, step: int) -> None:
        held, self._shown, hidden = self._shown, [], set[str]()
        for name, (check, symptoms) in _CHECKS.items():
            case = Case(self._window, self._config, name in held)
            if name not in hidden and (finding := check(case)):
                self._shown.append(name)
                found = self._found.setdefault(name, _Stretches(finding))
                found.finding = finding
                found.steps.append((found.steps.pop()[0] if name in held else step, step))
                hidden.update(symptoms)

    def _forget_evidence(self, step: int) -> None:
        """A resume has changed the settings, perhaps as advised, so older steps prove nothing."""
        self._window, self._shown = Window(), []
        # The config at hand is the new one, and advice for the old steps would quote its values.
        note = f"The settings have changed since, at step {step}"
        for found in self._found.values():
            found.finding = found.finding._replace(advice=[note])

    def _diagnosis(self, name: str) -> Diagnosis:
        found = self._found[name]
        title, evidence, cause, advice = found.finding
        sentences = tuple(f"{each}." for each in advice if each)
        is_current = name in self._shown
        return Diagnosis(name, title, evidence, cause, sentences, tuple(found.steps), is_current)


def diagnose(config: Mapping[str, Any], lines: Iterable[Line]) -> list[Diagnosis]:
    """All that held at some step. `config` is that of `run.json`."""
    diagnoser = Diagnoser(config)
    for line in lines:
        diagnoser.add(line)
    return diagnoser.diagnoses()
