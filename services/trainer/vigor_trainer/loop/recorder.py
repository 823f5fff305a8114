"""Records a step in the run folder, the screen, the sinks and the report."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vigor_proto import Group
from vigor_trainer.display import Display
from vigor_trainer.loop.advice import Adviser
from vigor_trainer.loop.metrics import Line, history_line
from vigor_trainer.loop.results import StepResults
from vigor_trainer.loop.side_work import only_warning
from vigor_trainer.loop.sinks import Sink
from vigor_trainer.report.live import LiveReport
from vigor_trainer.sample_log.keeper import SampleKeeper
from vigor_trainer.store.folder import RunFolder


@dataclass
class Recorder:
    folder: RunFolder
    display: Display
    sinks: Sequence[Sink]
    samples: SampleKeeper
    report: LiveReport
    steps: int | None
    adviser: Adviser
    settings: str
    """The fingerprint of this launch's settings, for each line."""
    _unpublished: deque[Line] = field(default_factory=deque)
    """Weights & Biases takes each step once and in order, so the sinks wait for a step's scores."""
    _awaiting_scores: set[int] = field(default_factory=set)

    def add_group(self, group: Group, gold: Any, source: str) -> None:
        with only_warning("samples.jsonl is missing a group", self.display.warn):
            self.samples.add(group, gold, source)

    def record(
        self, line: Line, results: StepResults, progress: float, awaits_evaluation: bool
    ) -> None:
        step, line["settings"] = line["step"], self.settings
        self.folder.history.append([history_line(step, results)])
        self.samples.write()
        self.folder.metrics.append([line])
        self.display.step(line, self.steps, progress)
        self.adviser.after_step(line)
        self._unpublished.append(line)
        if awaits_evaluation:
            self._awaiting_scores.add(step)
        self._publish()

    def await_scores(self, line: Line) -> None:
        """For the line of the step at which a launch begins."""
        self._unpublished.append(line)
        self._awaiting_scores.add(line["step"])

    def add_time(self, seconds: Mapping[str, float]) -> None:
        """For time spent after the newest line was logged, while that line waits for scores."""
        if self._unpublished:
            spent = self._unpublished[-1].setdefault("time", {})
            spent |= {phase: spent.get(phase, 0) + seconds[phase] for phase in seconds}

    def add_scores(self, step: int, scores: Line) -> None:
        line = next(line for line in self._unpublished if line["step"] == step)
        line |= scores
        self.folder.metrics.put(line)
        self.display.scores(line)
        self.adviser.after_scores(line)
        self._awaiting_scores.remove(step)
        self._publish()

    def stop(self) -> None:
        """Gives up on the scores that are missing. A resume scores the last step in their place."""
        while len(self._unpublished) > 1:
            self._send(self._unpublished.popleft())

    def _send(self, line: Line) -> None:
        for sink in self.sinks:
            sink(line)

    def _publish(self) -> None:
        while self._unpublished and self._unpublished[0]["step"] not in self._awaiting_scores:
            line = self._unpublished.popleft()
            self._send(line)
            self.report.settle(line["step"])
        self.report.update()
