"""A run folder of format 1, as release 0.1.0 wrote it. Never regenerate it: users have such."""

import shutil
import tomllib

import pytest
import tomli_w

from tests.support.processes import ROOT
from tests.support.training import prompt_ids, weights
from tests.support.written_runs import shown_run
from vigor_trainer.config import load_config
from vigor_trainer.inputs import Inputs
from vigor_trainer.learner.ranks import join_ranks
from vigor_trainer.loop.batch_builder import BatchBuilder
from vigor_trainer.loop.shared_learner import SharedLearner
from vigor_trainer.report import write_report
from vigor_trainer.store.folder import RunFolder


@pytest.fixture
def stored(tmp_path):
    """Copied, as to another machine: every path in its config has changed."""
    run = RunFolder(shutil.copytree(ROOT / "tests/fixtures/run_format_1", tmp_path / "run"))
    moved = {
        "run.dir": "",
        "model.name": "model",
        "data.train": "train.jsonl",
        "data.eval": "eval.jsonl",
    }
    overrides = [f"--{key}={run.path / name}" for key, name in moved.items()]
    return run, load_config(run.path / "config.toml", overrides)


def test_it_counts_as_finished_and_has_a_report(stored):
    run, config = stored
    assert run.is_finished(config)
    write_report([run.path], run.report)
    assert run.samples.read()[0]["prompt"] in {
        g["prompt"] for g in shown_run(run)["groups"]["listed"]
    }


def test_it_counts_as_finished_under_a_config_that_leaves_out_its_defaults(stored):
    run, config = stored
    written = tomllib.loads(run.config.read_text())
    del written["loss"], written["trainer"]
    run.config.write_text(tomli_w.dumps(written))
    own = load_config(run.config)
    assert run.is_finished(config.model_copy(update={"loss": own.loss, "trainer": own.trainer}))


def test_its_data_position_and_history_lead_to_the_batch_that_followed(stored):
    run, config = stored
    dataset = Inputs(config).train_set()
    run.require_same_data(dataset.fingerprint)
    builder = BatchBuilder(config, dataset)
    builder.restore(run.checkpoints.state(2)["feed"])
    assert [prompt.id for prompt in builder.batch(3, "run").prompts] == prompt_ids(run)[2]


def test_its_checkpoints_hold_the_weights_of_their_steps(stored):
    run, config = stored
    final = weights(run)
    with join_ranks(config.trainer) as ranks:
        learner = SharedLearner(config, ranks)
        for step, is_final in ((2, False), (3, True)):
            learner.load(run.checkpoints.folder(step))
            with learner.weights() as tensors:
                assert all(tensor.equal(final[name]) for name, tensor in tensors) == is_final
