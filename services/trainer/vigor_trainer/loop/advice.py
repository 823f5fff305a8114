"""Decides when the terminal tells of a diagnosis."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from vigor_trainer.diagnosis import Diagnoser
from vigor_trainer.display import Display
from vigor_trainer.loop.metrics import Line
from vigor_trainer.loop.side_work import only_warning

_STEPS_BETWEEN_TELLINGS = 100


class Adviser:
    """Tells of each when it begins, seldom while it lasts, and in short when the launch ends."""

    def __init__(self, config: Mapping[str, Any], past: Iterable[Line], display: Display) -> None:
        self._diagnoser = Diagnoser(config)
        self._display = display
        for line in past:
            with self._guard():
                self._diagnoser.add(line)
        self._step: int | None = None
        """None until this launch has taken a step: it may have mended what the last one showed."""
        self._told_at: dict[str, int] = {}

    def after_step(self, line: Line) -> None:
        self._step = line["step"]
        with self._guard():
            self._diagnoser.add_step(line)
            self._tell()

    def after_scores(self, line: Line) -> None:
        with self._guard():
            self._diagnoser.add_scores(line)
            self._tell()

    def remind(self) -> None:
        """Leaves out what was told at the last step, since that is still on the screen."""
        for diagnosis in self._diagnoser.current():
            if self._told_at.get(diagnosis.name, self._step) != self._step:
                self._display.reminder(diagnosis)

    def _guard(self) -> AbstractContextManager[None]:
        return only_warning("a step could not be diagnosed", self._display.warn)

    def _tell(self) -> None:
        if self._step is None:
            return
        for diagnosis in self._diagnoser.current():
            told_at = self._told_at.get(diagnosis.name)
            if told_at is None or self._step >= told_at + _STEPS_BETWEEN_TELLINGS:
                self._told_at[diagnosis.name] = self._step
                self._display.diagnosis(diagnosis)
