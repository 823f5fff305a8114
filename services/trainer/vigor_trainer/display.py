"""What the user sees: a line for each step, and on a terminal a live bar below them."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from vigor_trainer.diagnosis import Diagnosis
from vigor_trainer.diagnosis.window import Line
from vigor_trainer.step_text import diagnosis_lines, reminder_lines, step_lines
from vigor_trainer.store.credentials import text_without_credentials

_PROGRESS_EVERY_S = 5


class _Console(Console):
    def on_broken_pipe(self) -> None:
        _discard_output(self.file)  # rich's default is to exit.


class Display:
    """Ignores a closed output: Ctrl-C also ends a `tee`, while the run must still save."""

    def __init__(self) -> None:
        self._console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("", total=1.0)
        self._first: tuple[float, float] | None = None
        self._warned: set[str] = set()
        self._progress_said_at = time.monotonic()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with _unless_closed(sys.stdout):
                self._bar.stop()

    def say(self, text: str) -> None:
        with _unless_closed(sys.stdout):
            self._console.print(printable(text))

    def warn(self, *warnings: str) -> None:
        """Prints each distinct warning only once, and each distinct traceback likewise."""
        # A warning may quote a URL with its password, and W&B uploads what a run prints.
        for warning in map(text_without_credentials, warnings):
            if warning not in self._warned:
                summary, mark, trace = warning.partition("\nTraceback ")
                shown = [] if trace in self._warned else (mark + trace).split("\n")[1:]
                self._warned |= {warning, trace}
                _to_stderr([f"warning: {summary}", *(f"  {line}" for line in shown)])

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        _to_stderr(diagnosis_lines(diagnosis))

    def reminder(self, diagnosis: Diagnosis) -> None:
        _to_stderr(reminder_lines(diagnosis))

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=printable(activity))

    def progress(self, activity: str, share: float) -> None:
        """Moves the bar. A log has no bar, so it gets a line every few seconds of a long task."""
        self._bar.update(self._task, description=printable(activity), completed=share)
        now = time.monotonic()
        if share == 0:
            self._progress_said_at = now
        elif self._bar.disable and now - self._progress_said_at > _PROGRESS_EVERY_S:
            self._progress_said_at = now
            _to_stderr([f"{activity} ({share:.0%})"])  # Standard output may be JSON.

    def start_clock(self, progress: float) -> None:
        self._first = (time.monotonic(), progress)
        self._bar.update(self._task, completed=progress)

    def step(self, line: Line, steps: int | None, progress: float) -> None:
        self._bar.update(self._task, completed=progress)
        for text in step_lines(line, steps, self._seconds_left(progress)):
            self.say(text)

    def scores(self, line: Line) -> None:
        self.say(f"step {line['step']}  held-out  {scores_text(line['eval'])}")

    def _seconds_left(self, progress: float) -> float | None:
        if self._first is None or not self._first[1] < progress < 1:
            return None
        started, before = self._first
        return (time.monotonic() - started) * (1 - progress) / (progress - before)


def scores_text(sets: dict[str, dict[str, float]]) -> str:
    return "; ".join(
        f"{name}: " + ", ".join(f"{metric} {value:.3f}" for metric, value in _distinct(scores))
        for name, scores in sets.items()
    )


def _distinct(scores: dict[str, float]) -> list[tuple[str, float]]:
    """pass@1 differs from mean@1 only where a rollout can score other than 0 and 1."""
    return [item for item in scores.items() if item != ("pass@1", scores.get("mean@1"))]


def printable(text: str) -> str:
    """Escapes control characters, which a dataset or a server could send to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _to_stderr(lines: list[str]) -> None:
    with _unless_closed(sys.stderr):
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _unless_closed(stream: IO[str]) -> Iterator[None]:
    try:
        yield
    except OSError:
        _discard_output(stream)


def _discard_output(stream: IO[str]) -> None:
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
