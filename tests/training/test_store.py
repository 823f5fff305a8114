import json

import pytest

from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store import locking
from vigor_trainer.store.checkpoints import Checkpoints
from vigor_trainer.store.folder import RunFolder
from vigor_trainer.store.step_log import StepLog


def save(checkpoints, step, keep=1):
    checkpoints.stage(step, {"step": step}, lambda folder: (folder / "tensors").write_text("x"))
    checkpoints.commit(step, keep)


@pytest.fixture
def configured(tmp_path):
    (tmp_path / "c.toml").write_text('[model]\nname = "a/b"\n[data]\ntrain = "t.jsonl"')
    return lambda overrides="": load_config(tmp_path / "c.toml", overrides.split())


@pytest.fixture
def folder(tmp_path, configured):
    """A run that was stopped after its checkpoint of step 2."""
    folder = RunFolder(tmp_path / "run")
    with folder.claimed():
        folder.begin(configured(), "data")
    save(folder.checkpoints, 2)
    folder.metrics.append({"step": step} for step in range(4))
    return folder


def finish(folder):
    folder.model.mkdir()
    folder.save(folder.record().model_copy(update={"finished_step": 2}))


def test_retention_covers_the_checkpoints_of_earlier_launches(tmp_path):
    for step in (1, 2, 10):
        save(Checkpoints(tmp_path), step)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000010"]


def test_a_checkpoint_counts_only_once_committed(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1)
    checkpoints.stage(2, {}, lambda folder: None)
    assert checkpoints.steps() == [1]
    save(checkpoints, 3, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000001", "step-000003"]


def test_a_log_forgets_later_steps_and_a_torn_line(tmp_path):
    log = StepLog(tmp_path / "log")
    log.path.write_text('{"step": 0}\n{"step": 1}\n{"step": 2}\n{"step": 3, "rew')
    log.forget_after(5)
    log.append([{"step": 3}])
    assert [line["step"] for line in log.read()] == [0, 1, 2, 3]
    log.forget_after(1)
    assert log.path.read_text() == '{"step": 0}\n{"step": 1}\n'


@pytest.mark.parametrize("step", range(8))
def test_a_log_finds_and_rewrites_a_step_among_uneven_and_damaged_lines(tmp_path, step):
    log = StepLog(tmp_path / "log")
    lines = [{"step": n, "text": '{"step": 0}' * n**3} for n in (1, 2, 2, 2, 4, 6)]
    log.append(lines[:3])
    log.path.write_text(log.path.read_text() + "damaged\n\n")
    log.append(lines[3:])
    assert list(log.of_step(step)) == [line for line in lines if line["step"] == step]
    log.put({"step": step})
    others = [line for line in lines if line["step"] != step]
    assert log.read() == sorted([*others, {"step": step}], key=lambda line: line["step"])


def test_a_second_trainer_is_turned_away_until_the_first_has_gone(folder, monkeypatch):
    monkeypatch.setattr(locking, "LOCK_PATIENCE_S", 0)
    with folder.claimed(), pytest.raises(VigorError, match="another trainer"), folder.claimed():
        pass
    with folder.claimed():
        pass


@pytest.mark.parametrize("name", ["model", "samples.jsonl"])
def test_somebody_elses_folder_is_not_written_over(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(VigorError, match="not a run folder"), RunFolder(tmp_path).claimed():
        pass


def test_a_resume_names_and_records_what_changed(folder, configured):
    changed = configured("--optimizer.lr 0.5")
    assert not folder.is_finished(changed)
    _, changes = folder.begin(changed, "data")
    assert changes == ["the config has changed: optimizer.lr was 1e-06 and is now 0.5"]
    assert folder.record().changes == ["after step 2: optimizer.lr was 1e-06 and is now 0.5"]
    assert [line["step"] for line in folder.metrics.read()] == [0, 1, 2]


def test_a_new_length_is_recorded_without_a_warning(folder, configured):
    assert folder.begin(configured("--run.steps 9"), "data")[1] == []
    assert "after step 2: run.steps was unset and is now 9" in folder.record().changes


@pytest.mark.parametrize("plugin", ["{folder}/rewards/sums.py:score", "rewards.sums:score"])
def test_a_resume_names_and_records_an_edited_reward_file(
    folder, configured, tmp_path, monkeypatch, plugin
):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "rewards/sums.py").parent.mkdir()
    file.write_text("raise SystemExit('only the verifier may run this')")
    config = configured(f"--verifier.plugins {plugin.format(folder=tmp_path)}")
    folder.begin(config, "data")
    assert folder.begin(config, "data")[1] == []
    file.write_text("def score(prompt, completions, data): ...")
    (warning,) = folder.begin(config, "data")[1]
    assert "sums" in warning and ":score has changed" in warning
    assert folder.record().changes[-1] == f"after step 2: {warning}"
    assert folder.begin(config, "data")[1] == []


@pytest.mark.parametrize(
    "override",
    [
        "model.name a/c",
        "run.seed 1",
        "trainer.lora.rank 2",
        "selector.name dps",
        "strategy.name vip",
    ],
)
def test_a_change_that_the_checkpoint_cannot_follow_is_refused(folder, configured, override):
    with pytest.raises(VigorError, match=f"cannot be resumed, because .*{override.split()[0]} was"):
        folder.is_finished(configured(f"--{override}"))


def test_other_data_is_refused_and_nothing_is_lost(folder, configured):
    with pytest.raises(VigorError, match=r"data\.train"):
        folder.begin(configured(), "other data")
    assert len(folder.metrics.read()) == 4


def test_a_finished_run_goes_on_only_if_lengthened(folder, configured):
    finish(folder)
    assert folder.is_finished(configured("--trainer.processes 2 --allocator.url http://a"))
    assert not folder.is_finished(configured("--run.epochs 2"))
    with pytest.raises(VigorError, match=r"finished at step 2 .* optimizer\.lr was"):
        folder.is_finished(configured("--optimizer.lr 0.5"))


def test_a_finished_run_without_weights_is_never_started_afresh(folder, configured):
    finish(folder)
    folder.discard_weights()
    assert folder.is_finished(configured())
    with pytest.raises(VigorError, match="no checkpoint to go on from"):
        folder.is_finished(configured("--run.epochs 2"))


def test_a_newer_format_is_refused(folder, configured):
    for path in (folder.path / "run.json", folder.checkpoints.folder(2) / "state.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(VigorError, match=r"has format 2.*upgrade"):
        folder.is_finished(configured())
    with pytest.raises(VigorError, match=r"has format 2.*upgrade"):
        folder.checkpoints.state(2)
