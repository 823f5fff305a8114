"""Faults of real runs, and what the terminal says of them."""

import json

import pytest

from tests.support.training import steps
from vigor_trainer.diagnosis import diagnose

QUICK = ["--data.eval=null", "--strategy.name=uniform", "--strategy.rollouts=4"]
QUICK += ["--checkpoint.every=99"]
SMALL = ["--batch.prompts=24", "--strategy.rollouts=2", "--sampling.max_tokens=1"]
MATH = '--data.task={format = "boxed"}'
# The tiny model writes one of these within a few tokens.
STOPS = ["--sampling.max_tokens=64", f"--sampling.stop={json.dumps(list('aeiotn'))}"]


def diagnosed(run):
    return {each.name: each for each in diagnose(run.record().config, run.metrics.read())}


def test_a_fault_is_told_at_once_and_at_the_end_and_a_resume_judges_the_new_settings(
    experiment, capsys
):
    run = experiment.train("run", *QUICK, MATH, "--run.steps=3")
    out, err = capsys.readouterr()
    assert diagnosed(run)["cut_off"].steps == ((1, 3),) and len(diagnosed(run)) == 1
    assert (
        err.count("warning: most rollouts are cut off\n  16 of 16 rollouts in the last step") == 1
    )
    assert err.endswith(
        "warning: since step 1, most rollouts are cut off\n  - Raise sampling.max_tokens from 3.\n"
    )
    lines = [line for line in out.splitlines() if line.startswith("step ")]
    assert "  reward 0.000  length 3  cut off 100%  entropy " in lines[0]
    assert all(line.endswith("no gradient") for line in lines)
    for line in steps(run):
        assert line["tokens_per_s"] == pytest.approx(16 * line["length"] / line["step_s"])
        assert 0 < line["engines_busy_s"] < line["step_s"]

    experiment.train("run", *QUICK, MATH, *STOPS, "--run.steps=4")
    err = capsys.readouterr().err
    assert "cut off" not in err and err.count("no answer is found") == 1
    assert r"ask for the answer in \boxed{}" in err
    assert [(name, each.steps) for name, each in diagnosed(run).items()] == [
        ("no_answer", ((4, 4),)),
        ("cut_off", ((1, 3),)),
    ]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("too_easy", ["--batch.truncated_reward=1"]),
        ("too_hard", ["--batch.truncated_reward=0.5"]),
    ],
)
def test_flat_groups_are_explained(experiment, name, overrides):
    found = diagnosed(experiment.train("run", *QUICK, *SMALL, *overrides))
    assert found["no_gradient"].steps[0][0] == 1
    assert [each.name for each in found.values() if each.is_current] == [name]


def test_a_learning_rate_that_is_far_too_high_collapses_the_entropy(experiment):
    # Past this threshold the task is never solved, as a real one would not be.
    settings = ["--optimizer.lr=0.3", "--batch.success_threshold=2", "--run.steps=10"]
    found = diagnosed(experiment.train("run", *QUICK, *SMALL, *settings))
    assert [each.name for each in found.values() if each.is_current] == ["entropy_collapse"]
    assert found["entropy_collapse"].advice[0] == "Lower optimizer.lr from 0.3."
