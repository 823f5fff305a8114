"""Faults of real runs, and what the terminal says of them. test_agents.py has an agent's."""

import json
import math

import pytest
from safetensors.torch import load_file

from tests.support.faulty_loads import FaultyLoads
from tests.support.processes import vigor_server
from tests.support.training import PLUGIN, ROW_PLUGIN, diagnosed, steps
from tests.support.written_runs import shown_run
from vigor_trainer.config import load_config
from vigor_trainer.diagnosis import speed
from vigor_trainer.evaluation import evaluate_once

QUICK = ["--data.eval=null", "--strategy.name=uniform", "--strategy.rollouts=4"]
QUICK += ["--checkpoint.every=99"]
SMALL = ["--batch.prompts=24", "--sampling.max_tokens=1"]
MATH = '--data.task={format = "boxed"}'
# The tiny model writes one of these within a few tokens.
STOPS = ["--sampling.max_tokens=64", f"--sampling.stop={json.dumps(list('aeiotn'))}"]
ASCII, NOT_ASCII = {"ascii": True}, {"ascii": False}


@pytest.fixture(autouse=True)
def ignore_idle_time(monkeypatch):
    """A very busy machine does idle the engines, which only one of these tests is about."""
    monkeypatch.setattr(speed, "_LEAST_IDLE_S_A_STEP", math.inf)


@pytest.fixture
def train(experiment):
    """Trains on rows of the kinds in `rows`, which tell `as_the_row_says` how to grade them."""

    def write(name, kinds, count):
        path = experiment.config.with_name(f"{name}.jsonl")
        rows = ({"prompt": f"{name} {n}?"} | kinds[n % len(kinds)] for n in range(count))
        path.write_text("\n".join(map(json.dumps, rows)))
        return f"--data.{name}={path}"

    def train(*overrides, rows=(ASCII,), held_out=None, name="run"):
        data = [write("train", rows, 24), '--data.task={type = "custom", name = "as_the_row_says"}']
        data += [write("eval", held_out, 96)] if held_out else []
        return experiment.train(name, *QUICK, *SMALL, *data, *overrides)

    return train


def current(run):
    return [each.name for each in diagnosed(run).values() if each.is_current]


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


def test_a_run_that_learns_is_told_nothing(train, capsys):
    run = train("--run.steps=7", "--eval.every=3", held_out=[ASCII])
    assert steps(run)[-1]["eval_reward"] > run.metrics.read()[0]["eval_reward"]
    assert not diagnosed(run)
    out, err = capsys.readouterr()
    assert [line for line in err.splitlines() if "warning" in line and "URL" not in line] == []
    assert out.count("held-out  eval: mean@1 0.") == 4 and "pass@1" not in out


@pytest.mark.parametrize(("name", "reward"), [("too_easy", 1), ("too_hard", 0.25)])
def test_a_reward_that_is_always_the_same_is_explained(train, name, reward):
    flags = [f"--batch.truncated_reward={reward}", "--strategy.rollouts=2", "--run.steps=6"]
    run = train(*flags, rows=[{"pays": reward}])
    assert diagnosed(run)["no_gradient"].steps[0][0] == 1
    assert current(run) == [name]
    hint = "If a right answer earns only 0.25, lower batch.success_threshold from 1."
    assert (hint in diagnosed(run)[name].advice) == (name == "too_hard")


def test_a_temperature_that_is_far_too_low_makes_the_groups_flat(train):
    run = train("--sampling.temperature=0.0001", "--run.steps=6", rows=[ASCII, NOT_ASCII])
    assert current(run) == ["flat"]
    remedies = {each.advice[0] for each in diagnosed(run).values()}
    assert remedies == {"Raise sampling.temperature from 0.0001."}


def test_a_learning_rate_that_is_far_too_high_collapses_the_entropy(train):
    # The rows disagree, so the one reply that the model settles on cannot solve them all.
    run = train("--optimizer.lr=0.3", "--run.steps=16", rows=[ASCII, ASCII, NOT_ASCII])
    assert current(run) == ["entropy_collapse"]
    assert diagnosed(run)["entropy_collapse"].advice[0] == "Lower optimizer.lr from 0.3."
    assert not any("batch.prompts" in each.advice[0] for each in diagnosed(run).values())


def test_a_part_that_pays_more_for_wrong_answers_makes_the_model_worse(train):
    part = [f"--rewards.other.function={PLUGIN}", "--rewards.other.weight=3"]
    run = train(*part, "--optimizer.lr=0.03", "--run.steps=14", rows=[NOT_ASCII])
    assert current(run) == ["reward_collapse"] and "cut_off" not in diagnosed(run)
    assert diagnosed(run)["reward_collapse"].advice[0].startswith("Lower the weight of the other")


def test_a_reward_that_opposes_the_held_out_one_is_told_even_in_a_short_run(train, capsys):
    run = train("--optimizer.lr=0.02", "--run.steps=5", held_out=[NOT_ASCII])
    assert current(run) == ["held_out_falling"]
    assert "warning: the reward rises while the held-out score falls" in capsys.readouterr().err


def test_a_slow_reward_function_idles_the_engines(train, monkeypatch):
    monkeypatch.undo()
    # A busy machine lengthens the rest of a step, so the function waits for far longer than that.
    run = train(
        "--batch.prompts=1", "--strategy.rollouts=2", "--run.steps=3", rows=[{"takes_s": 6}]
    )
    assert current(run) == ["engines_idle"]
    found = diagnosed(run)["engines_idle"]
    assert (found.cause, found.advice[0]) == ("They wait for the rewards.", "Start more verifiers.")


def test_an_engine_that_never_loads_one_tensor_widens_the_logprob_gap(
    train, experiment, services, tiny_model
):
    with (
        vigor_server("engine", "--model", tiny_model) as engine,
        FaultyLoads(engine.url).serving() as proxy,
        vigor_server(
            "allocator", "--engine", proxy.url, "--verifier", services["verifier"].url
        ) as allocator,
    ):
        head = load_file(tiny_model / "model.safetensors")["lm_head.weight"]
        proxy.keeps, experiment.url = {"lm_head.weight": head}, allocator.url
        # By default, the check of the first push would stop the run.
        limits = ["--engine.canary_tolerance=100", "--trainer.max_logprob_gap=100"]
        run = train(*limits, "--batch.prompts=12", "--run.steps=10")
    assert current(run) == ["logprob_gap"]
    found = diagnosed(run)["logprob_gap"]
    assert found.cause.endswith("so the engines lack some of the trained weights.")
    assert found.advice[0].startswith("Remove engine.canary_tolerance")


def test_a_win_that_misses_the_threshold_is_not_taken_for_a_hard_task(train, capsys):
    rows = [{"pays": 0.8}]
    run = train("--optimizer.lr=0.1", "--run.steps=11", rows=rows)
    assert list(diagnosed(run)) == ["unreached_threshold"]
    assert [each["title"] for each in shown_run(run)["diagnoses"]] == [
        "No rollout counts as correct"
    ]
    err = capsys.readouterr().err
    assert "The best rollout so far scored 0.8, and it takes batch.success_threshold (1)" in err
    assert "since step 3, no rollout counts as correct\n  - If a right answer earns" in err

    lower = ["--batch.success_threshold=0.8", "--run.steps=3"]
    assert not diagnosed(train(*lower, rows=rows, held_out=rows, name="mended"))
    out, err = capsys.readouterr()
    assert "threshold" not in err and "pass@1" in out


def test_an_evaluation_alone_names_a_threshold_that_no_win_reaches(experiment, capsys):
    rows = (json.dumps({"prompt": f"{n}?", "pays": 0.8}) for n in range(16))
    experiment.config.with_name("eval.jsonl").write_text("\n".join(rows))
    flags = experiment.arguments("run", f"--rewards.correct.function={ROW_PLUGIN}")
    config = load_config(experiment.config, flags)
    evaluate_once(config, [experiment.url], name="tiny", as_json=False, output=None)
    out, err = capsys.readouterr()
    assert "pass@1 0.000" in out
    assert "the function as_the_row_says reached batch.success_threshold (1)" in err
