"""Records a step in the run folder, the screen, the sinks and the report."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vigor_trainer.display import Display
from vigor_trainer.loop.advice import Adviser
from vigor_trainer.loop.metrics import Line, history_line, sample_lines
from vigor_trainer.loop.results import StepResults
from vigor_trainer.loop.sinks import Sink
from vigor_trainer.report import write_report
from vigor_trainer.store.folder import RunFolder

# The report reads the whole log, so on a long run of quick steps it must not follow every one.
_REPORT_SHARE_OF_TIME = 0.01


@dataclass
class Recorder:
    folder: RunFolder
    display: Display
    sinks: Sequence[Sink]
    tokenizer: Any
    steps: int | None
    adviser: Adviser
    settings: str
    """The fingerprint of this launch's settings, for each line."""
    _report_due: float = 0.0
    _unpublished: deque[Line] = field(default_factory=deque)
    """Weights & Biases takes each step once and in order, so the sinks wait for a step's scores."""
    _awaiting_scores: set[int] = field(default_factory=set)

    def record(
        self, line: Line, results: StepResults, progress: float, awaits_evaluation: bool
    ) -> None:
        step, line["settings"] = line["step"], self.settings
        self.folder.history.append([history_line(step, results)])
        self.folder.samples.append(sample_lines(step, results, self.tokenizer))
        self.folder.metrics.append([line])
        self.display.step(line, self.steps, progress)
        self.adviser.after_step(line)
        self._unpublished.append(line)
        if awaits_evaluation:
            self._awaiting_scores.add(step)
        self._publish(progress)

    def await_scores(self, line: Line) -> None:
        """For the line of the step at which a launch begins."""
        self._unpublished.append(line)
        self._awaiting_scores.add(line["step"])

    def add_time(self, seconds: Mapping[str, float]) -> None:
        """For time spent after the newest line was logged, while that line waits for scores."""
        if self._unpublished:
            spent = self._unpublished[-1].setdefault("time", {})
            spent |= {phase: spent.get(phase, 0) + seconds[phase] for phase in seconds}

    def add_scores(self, step: int, scores: Line, progress: float) -> None:
        line = next(line for line in self._unpublished if line["step"] == step)
        line |= scores
        self.folder.metrics.put(line)
        self.display.scores(line)
        self.adviser.after_scores(line)
        self._awaiting_scores.remove(step)
        self._publish(progress)

    def stop(self) -> None:
        """Gives up on the scores that are missing. A resume scores the last step in their place."""
        while len(self._unpublished) > 1:
            self._send(self._unpublished.popleft())
        self.write_report()

    def _send(self, line: Line) -> None:
        for sink in self.sinks:
            sink(line)

    def _publish(self, progress: float) -> None:
        while self._unpublished and self._unpublished[0]["step"] not in self._awaiting_scores:
            self._send(self._unpublished.popleft())
        if progress == 1 or time.monotonic() >= self._report_due:
            self.write_report()

    def write_report(self) -> None:
        started = time.monotonic()
        try:
            write_report([self.folder.path], self.folder.report)
        except Exception as error:  # A failure to draw the report must not end the run.
            self.display.warn(f"cannot write {self.folder.report}: {error}")
        self._report_due = started + (time.monotonic() - started) / _REPORT_SHARE_OF_TIME
