"""A dashboard or a diagnosis that fails or hangs must not end or hold up a run."""

import contextlib
import sys
import threading
from types import SimpleNamespace

import pytest

from tests.support.written_runs import WrittenRun, sums
from vigor_trainer.display import Display
from vigor_trainer.loop import sinks, wandb_sink
from vigor_trainer.loop.advice import Adviser
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.report.runs import RunReader
from vigor_trainer.sample_log.keeper import SampleKeeper


def fail(*_):
    raise OSError("no space left")


class CutOffWandb(contextlib.nullcontext):
    """The package and its run in one, while its server does not answer about a table."""

    Table, Error = dict, RuntimeError

    def __init__(self):
        self.gives_up, self.steps, self.summary = threading.Event(), [], {}

    def __enter__(self):
        return self

    def init(self, **_):
        return self

    def log(self, values, step, commit):
        if "samples" in values:
            assert self.gives_up.wait(60)
            raise ConnectionError("timed out")
        self.steps.append(step)


def test_steps_go_on_while_wandb_hangs_and_their_metrics_follow(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := CutOffWandb())
    monkeypatch.setattr(wandb_sink, "_MOST_WAITING", 4)
    run, warnings = WrittenRun(tmp_path / "run", logging={"wandb_project": "sums"}), []
    with sinks.open_sinks(run.config, run.record, 0, warnings.append) as [log]:
        for _ in range(7):
            log(run.add_step([sums(1, [2])]))
        wandb.gives_up.set()
    assert wandb.steps in ([1, 2, 3, 4], [1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4, 7])
    assert set(warnings) == {
        "W&B is missing metrics: 4 steps are waiting to be sent",
        "W&B is missing a table of samples: timed out",
    }


def test_a_sink_that_fails_warns_and_hides_no_error_of_the_run(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def broken(*_):
        try:
            yield fail
        finally:
            fail()

    monkeypatch.setattr(sinks, "_tensorboard", broken)
    run, warnings = WrittenRun(tmp_path / "run", logging={"tensorboard": True}), []
    opening = sinks.open_sinks(run.config, run.record, 0, warnings.append)
    with pytest.raises(KeyError), opening as [log]:
        log({"step": 1})
        raise KeyError
    assert warnings == ["TensorBoard is missing metrics: no space left"] * 2


def test_a_line_that_cannot_be_diagnosed_stops_no_resume_step_or_report(tmp_path):
    run, warnings = WrittenRun(tmp_path / "run"), []
    line = run.add_step([sums(1, [2])], truncated="many", eval={"set": 1})
    adviser = Adviser(run.record.config, [line], SimpleNamespace(warn=warnings.append))
    adviser.after_step(line)
    adviser.after_scores(line)
    assert [each.partition(":")[0] for each in warnings] == ["a step could not be diagnosed"] * 3
    assert RunReader(run.folder.path, "run").for_page(is_live=False)["step"] == 1


def test_a_group_that_cannot_be_decoded_is_only_missing_from_the_samples(tmp_path):
    run, warnings = WrittenRun(tmp_path / "run"), []
    keeper = SampleKeeper(run.folder, SimpleNamespace(decode=fail), 4)
    display = SimpleNamespace(warn=warnings.append)
    keeper.begin(1, ["row-1"])
    Recorder(run.folder, display, [], keeper, None, 1, None, "").add_group(*sums(1, [2]), "train")
    assert warnings == ["samples.jsonl is missing a group: no space left"]


def test_a_warning_shows_no_password(capsys):
    Display().warn("cannot reach the allocator at http://x:hunter2@host")
    assert capsys.readouterr().err == "warning: cannot reach the allocator at http://host\n"
