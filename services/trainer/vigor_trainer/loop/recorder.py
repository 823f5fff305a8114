"""Tells everyone about a step: the run folder, the screen, the sinks and the report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vigor_proto import Group
from vigor_trainer.display import Display
from vigor_trainer.loop.metrics import Line, history_line, sample_lines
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
    samples: int
    steps: int | None
    _report_due: float = 0.0

    def record(self, line: Line, groups: Sequence[Group], progress: float) -> None:
        if groups:
            step = line["step"]
            self.folder.history.append([history_line(step, groups)])
            self.folder.samples.append(sample_lines(step, groups, self.samples, self.tokenizer))
        self.folder.metrics.append([line])
        self.display.step(line, self.steps, progress)
        for sink in self.sinks:
            sink(line)
        if progress == 1 or time.monotonic() >= self._report_due:
            self._write_report()

    def _write_report(self) -> None:
        started = time.monotonic()
        try:
            write_report([self.folder.path], self.folder.report)
        except Exception as error:  # A picture is not worth a run.
            self.display.warn(f"cannot write {self.folder.report}: {error}")
        self._report_due = started + (time.monotonic() - started) / _REPORT_SHARE_OF_TIME
