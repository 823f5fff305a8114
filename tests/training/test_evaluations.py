"""Evaluations run beside training, and score the version that they name."""

import json
import threading

import pytest

from tests.support.training import steps
from tests.training.test_stopping import before_call, sigterm
from vigor_client import Client
from vigor_trainer import evaluation
from vigor_trainer.config import load_config
from vigor_trainer.evaluation import Evaluator
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.loop.shared_learner import SharedLearner


@pytest.fixture(autouse=True)
def two_batches_in_each_evaluation(monkeypatch):
    """A push could slip in between them."""
    monkeypatch.setattr(evaluation, "_ROLLOUTS_PER_BATCH", 8)


def evaluated(run):
    return [line["step"] for line in run.metrics.read() if "eval_reward" in line]


def test_training_goes_on_as_far_as_the_staleness_allows(experiment, monkeypatch):
    is_far_ahead, published = threading.Event(), []

    def wait_for_training():
        assert is_far_ahead.wait(120), "training waited for the evaluation"

    before_call(monkeypatch, Evaluator, "generate", 2, wait_for_training)
    before_call(monkeypatch, SharedLearner, "finish", 4, is_far_ahead.set)
    monkeypatch.setattr(Recorder, "_send", lambda _, line: published.append(dict(line)))
    overrides = ["--trainer.max_staleness=1", "--optimizer.lr=1e-4", "--eval.every=2"]
    run = experiment.train("run", *overrides, "--run.steps=5")
    assert evaluated(run) == [0, 2, 4, 5]
    assert published == run.metrics.read()


def test_a_resume_scores_its_step_in_place_of_one_that_a_stop_cut_short(experiment):
    has_stopped = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        before_call(patch, Evaluator, "generate", 2, lambda: has_stopped.wait(120))
        before_call(patch, Pushes, "start", 4, sigterm)
        run = experiment.train("run", "--eval.every=2")
        has_stopped.set()
    assert (steps(run)[-1]["step"], evaluated(run)) == (3, [0])
    assert evaluated(experiment.train("run", "--eval.every=2")) == [0, 3, 4]


def test_a_look_at_shared_engines_holds_up_no_push_and_names_its_versions(
    experiment, tiny_model, monkeypatch, capsys
):
    with Client(experiment.url) as client:

        def push(version):
            client.set_policy({"version": version, "run": "live", "path": str(tiny_model)})

        def run_then_push(evaluator, batch):
            assert not batch.pin_policy
            scored = run(evaluator, batch)
            push(client.policy().version + 1)
            return scored

        push(7)
        run = Evaluator._run
        monkeypatch.setattr(Evaluator, "_run", run_then_push)
        config = load_config(experiment.config, experiment.arguments("run"))
        evaluation.evaluate_once(config, [experiment.url], name="", as_json=True, output=None)
    assert json.loads(capsys.readouterr().out)["model"].endswith("(policy versions 7 to 8)")
