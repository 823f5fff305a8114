"""`[replay]` in whole runs, against real services."""

import pytest

from tests.support.commands import vigor
from tests.support.processes import wait_until
from tests.support.training import largest_difference, steps
from tests.support.written_runs import shown_run
from tests.training.test_stopping import NO_EVAL, RARELY, assert_equal_runs, before_call, sigterm
from vigor_client import Client
from vigor_trainer.config import load_config
from vigor_trainer.learner.optimizer import Optimizer
from vigor_trainer.loop.batches import SubmittedBatches
from vigor_trainer.loop.shared_learner import SharedLearner

REPLAY = ["--replay.updates=2", "--replay.batches=2", "--optimizer.lr=1e-3"]


@pytest.mark.parametrize(
    ("call", "settings"),
    [
        (
            (SubmittedBatches, "groups", 4),
            ["--advantage.name=likelihood", "--engine.colocate=true"],
        ),
        ((Optimizer, "update", 8), ["--trainer.lora.rank=2", "--loss.kl=0.1"]),
    ],
    ids=["in generation", "between replayed updates"],
)
def test_a_resume_after_sigterm_is_exact(experiment, call, settings):
    overrides = [*REPLAY, *settings, NO_EVAL, "--run.steps=5"]
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, *call, sigterm)
        assert experiment.train("run", *overrides).checkpoints.steps() == [2, 3]
    run = experiment.train("run", *overrides)
    assert_equal_runs(run, experiment.train("calm", *overrides, RARELY))
    assert [line["replay_updates"] for line in steps(run)] == [2] * 5
    assert [line["replay_batches"] for line in steps(run)] == [1, 2, 2, 2, 2]
    # The engines sampled from the weights that replay left.
    assert max(line["logprob_gap"] for line in steps(run)) < 1e-4
    assert (run.checkpoints.folder(5) / "replay/step-000004.npz").stat().st_nlink == 2


def test_no_updates_is_no_replay_and_a_resume_may_turn_it_on(experiment):
    off = experiment.train("off", NO_EVAL, "--run.steps=2")
    assert_equal_runs(off, experiment.train("zero", NO_EVAL, "--run.steps=2", "--replay.updates=0"))
    # The tiny model starts close to uniform over its 259 tokens.
    assert steps(off)[0]["entropy"] == pytest.approx(5.56, abs=0.2)
    on = experiment.train("off", NO_EVAL, "--run.steps=3", "--replay.updates=1")
    assert {"entropy", "time/replay"} <= shown_run(on)["training"]["values"].keys()
    assert [line.get("replay_batches") for line in steps(on)] == [None, None, 1]
    assert largest_difference(on, experiment.train("zero", NO_EVAL, "--run.steps=3")) > 0


def test_with_staleness_the_next_batch_generates_during_replay(experiment, monkeypatch):
    submit, replay, ids = SubmittedBatches.submit, SharedLearner.replay, {}

    def noting_ids(batches, batch):
        assert (batch.pin_policy, batch.min_policy_version) == (False, max(0, batch.step - 2))
        ids[batch.step] = batch.id
        submit(batches, batch)

    def once_the_next_batch_is_complete(learner, step, progress):
        if step < 4:
            with Client([experiment.url]) as client:
                wait_until(lambda: client.progress(ids[step + 1]).groups == 4, "the batch")
        return replay(learner, step, progress)

    monkeypatch.setattr(SubmittedBatches, "submit", noting_ids)
    monkeypatch.setattr(SharedLearner, "replay", once_the_next_batch_is_complete)
    run = experiment.train("run", *REPLAY, "--trainer.max_staleness=1", "--eval.every=2")
    assert [line["staleness"] for line in steps(run)] == [0, 1, 1, 1]
    assert [line["replay_updates"] for line in steps(run)] == [2] * 4


@pytest.mark.parametrize(
    ("settings", "staleness"),
    [
        ("engine.kind=vllm", 1),
        ("engine.gpus=[1]", 1),
        ("engine.kind=builtin", 0),
        ("engine.kind=vllm engine.colocate=true", 0),
        ("engine.kind=vllm trainer.max_staleness=0", 0),
        ("engine.kind=vllm replay.updates=0", 0),
    ],
)
def test_engines_with_their_own_gpus_overlap_by_default(config_file, settings, staleness):
    config = load_config(config_file, [*REPLAY, *(f"--{each}" for each in settings.split())])
    assert config.trainer.max_staleness == staleness
    assert config.loss.correction == ("truncated" if staleness else "auto")


def test_one_rank_resumes_the_buffer_of_two(experiment):
    two = experiment.arguments("run", *REPLAY, NO_EVAL, "--trainer.processes=2", "--run.steps=2")
    result = vigor("train", experiment.config, *two)
    assert result.returncode == 0, result.stderr
    run = experiment.train("run", *REPLAY, NO_EVAL, "--run.steps=3")
    alone = experiment.train("alone", *REPLAY, NO_EVAL, "--run.steps=3")
    for key in ("replay_batches", "replay_age", "replay_trained_tokens", "replay_grad_norm"):
        expected = [line[key] for line in steps(alone)]
        assert [line[key] for line in steps(run)] == pytest.approx(expected, rel=1e-2)
