"""Reads run folders into the data of their report, within the page's size."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vigor_proto import VigorError
from vigor_trainer.report.groups import SampledGroups
from vigor_trainer.report.history import PromptHistory
from vigor_trainer.report.metrics import RunMetrics
from vigor_trainer.report.page import write_page
from vigor_trainer.store.credentials import settings_without_credentials, text_without_credentials
from vigor_trainer.store.files import read_versioned
from vigor_trainer.store.folder import RunFolder

MOST_RUNS = 32
# The runs of a page share these. With the scripts they come to under 9 MB.
_NUMBERS = 560_000
_GROUP_BYTES = 4_500_000
_FAILING_BYTES = 700_000
_SCRIPTS = (
    *("runs.js", "catalog.js", "curves.js", "shares.js", "summary.js", "rollout.js"),
    *("groups.js", "failing.js", "settings.js", "live.js", "report.js"),
)


class RunReader:
    """Each call of `for_page` reads only what the logs have gained since the last."""

    def __init__(self, path: Path, name: str, runs: int = 1) -> None:
        """`runs` is the number of runs that share the page."""
        if not (path / "run.json").exists():
            raise VigorError(f"{path} is not a run folder: it has no run.json")
        self.name, self._runs = name, runs
        self._folder = RunFolder(path)
        config = self._record().get("config", {})
        threshold = config.get("batch", {}).get("success_threshold", 1.0)
        self._history = PromptHistory(self._folder, threshold)
        self._groups = SampledGroups(self._folder.samples, _GROUP_BYTES // runs)
        self._settled, self._settled_bytes = RunMetrics(config), 0

    def for_page(
        self, is_live: bool, unsettled_from: float = math.inf, steps: range | None = None
    ) -> dict[str, Any]:
        """The lines from step `unsettled_from` may yet gain scores. `steps` picks the groups."""
        metrics, record = self._read_metrics(unsettled_from), self._record()
        steps = steps or range(1, metrics.step + 1)
        # A run that has finished still holds its lock while its services stop.
        state = "done" if record.get("finished_step") else "live" if is_live else "stopped"
        return {
            "name": self.name,
            "state": state,
            "damaged": [] if is_live else self._damaged_logs(metrics),
            # Release 0.1.0 stored some credentials, such as a password in a URL's query.
            "config": settings_without_credentials(record.get("config", {})),
            "changes": [*map(text_without_credentials, record.get("changes", []))],
            **metrics.for_page(_NUMBERS // self._runs),
            "groups": self._groups.for_page(steps[: max(0, metrics.step + 1 - steps.start)]),
            "failing": self._history.for_page(_FAILING_BYTES // self._runs),
        }

    def _damaged_logs(self, metrics: RunMetrics) -> list[str]:
        folder = self._folder
        logs = (folder.metrics, folder.history, folder.samples, folder.failures)
        lacks_steps = metrics.training.lines < metrics.step
        return [
            log.path.name
            for log in logs
            if log.has_damaged_end() or (log is folder.metrics and lacks_steps)
        ]

    def _record(self) -> dict[str, Any]:
        return read_versioned(self._folder.path / "run.json")

    def _read_metrics(self, unsettled_from: float) -> RunMetrics:
        metrics, history = self._settled, self._history
        for line, end in self._folder.metrics.read_from(self._settled_bytes):
            step = line["step"]
            history.read_through(step)
            if step >= unsettled_from and metrics is self._settled:
                metrics = copy.deepcopy(metrics)
            metrics.add(line, history.outcomes.get(step, {}))
            if metrics is self._settled:
                self._settled_bytes = end
                history.outcomes.pop(step, None)
        return metrics


def write_report(folders: Sequence[Path], output: Path, steps: range | None = None) -> None:
    """A report of the runs as they are now. `steps` are those whose groups it shows."""
    if len(folders) > MOST_RUNS:
        raise VigorError(f"a report overlays up to {MOST_RUNS} runs, and got {len(folders)}")
    names_differ = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = []
    for folder in folders:
        name = folder.resolve().name if names_differ else str(folder)
        reader = RunReader(folder, name, len(folders))
        runs.append(reader.for_page(RunFolder(folder).is_claimed(), steps=steps))
    write_runs(runs, output)


def write_runs(runs: list[dict[str, Any]], output: Path, by_trainer: bool = False) -> None:
    """A page that the trainer keeps current looks for its newer versions, until the run is done."""
    follows = by_trainer and runs[0]["state"] != "done"
    title = ", ".join(run["name"] for run in runs)
    write_page(output, title, _SCRIPTS, {"runs": runs, "follows": follows}, is_followed=follows)
