import json

import numpy as np
import pytest

from tests.support.training import steps
from tests.support.written_runs import page_data
from vigor_cli.commands import compare
from vigor_cli.compare.analysis import Curve, analyse, estimate
from vigor_cli.compare.presentation import as_text
from vigor_cli.compare.variants import Variant
from vigor_cli.main import main
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store.folder import RunFolder


def curve(*scores, rollouts=(0, 50, 100)):
    return Curve(rollouts, [spent / 10 for spent in rollouts], scores, discarded=0)


@pytest.mark.parametrize(
    ("text", "name", "overrides"),
    [
        ("vigor", "vigor", ("--strategy.name=vigor",)),
        ("as-is:", "as-is", ()),
        ("a: strategy.rounds=2, loss.kl=0.1", "a", ("--strategy.rounds=2", "--loss.kl=0.1")),
        ("optimizer.betas=[0.9, 0.99]", "0.9_0.99", ("--optimizer.betas=[0.9, 0.99]",)),
        ("model.name=../a/b", "a_b", ("--model.name=../a/b",)),
    ],
)
def test_variants_are_read_as_people_write_them(text, name, overrides):
    assert Variant.parse(text) == Variant(name, overrides)


@pytest.mark.parametrize("text", ["", "../x", "a: lr=1", "a: run.steps=5", "a: eval.samples=2"])
def test_a_variant_that_is_malformed_or_unfair_is_refused(text):
    with pytest.raises(VigorError, match="--variant"):
        Variant.parse(text)


def test_the_interval_is_students():
    found = estimate(np.array([1.0, 2, 3, 4, 5]))
    assert (found.mean, found.low, found.high) == pytest.approx((3, 1.0368, 4.9632), abs=1e-4)


def test_targets_come_from_the_baseline_and_overshoot_is_cut_off():
    slow = [curve(0, 0.2, 0.4 + shift) for shift in (-0.01, 0, 0.01)]
    fast = [curve(0, 0.4, 1 + shift, rollouts=(0, 50, 200)) for shift in (-0.01, 0, 0.01)]
    findings = analyse({"slow": slow, "fast": fast, "flat": [curve(0, 0, 0)] * 3}, budget=100)
    assert list(findings.targets.values()) == pytest.approx([0.2, 0.4])
    result = findings.variants["fast"]
    assert result.final.mean == pytest.approx(0.6)
    assert [reach.rollouts.mean for reach in result.reaches.values()] == pytest.approx([25, 50])
    assert [reach.seconds.mean for reach in result.reaches.values()] == pytest.approx([2.5, 5])
    text = as_text(findings)
    assert "fast has a higher final score than slow: +0.200" in text
    assert "flat has a lower final score" in text
    assert "not reached" in text


def test_variants_that_do_not_differ_are_seldom_told_apart():
    chance = np.random.default_rng(0)

    def any_verdict():
        runs = {n: [curve(0, *chance.normal(0.5, 0.1, 2)) for _ in range(3)] for n in "abc"}
        results = analyse(runs, 100).variants.values()
        return any(d.verdict != "undecided" for r in results for d in r.differences.values())

    assert sum(any_verdict() for _ in range(200)) <= 16


@pytest.mark.parametrize("seeds", [1, 2])
def test_too_few_seeds_give_no_verdict(seeds):
    text = as_text(analyse({"a": [curve(0, 0, 0)] * seeds, "b": [curve(0, 1, 1)] * seeds}, 100))
    assert "The seeds cannot tell b from a in final score" in text
    assert "needs at least 3 seeds" in text
    assert "did not improve" in text


def test_a_bad_variant_is_refused_before_anything_trains(config_file, capsys):
    out = config_file.parent / "out"
    assert main(["compare", str(config_file), "--variant=vigor", "--variant=vigr", f"--out={out}"])
    assert "--variant vigr" in capsys.readouterr().err
    assert not out.exists()


def test_a_comparison_trains_on_equal_rollouts_and_resumes(experiment, monkeypatch, capsys):
    from vigor_trainer.loop.start import train

    out, launches = experiment.config.parent / "out", []

    def train_here(path, overrides):
        launches.append(config := load_config(path, overrides))
        if len(launches) == 4:
            raise KeyboardInterrupt
        with RunFolder(config.run.dir).claimed():
            train(config, [experiment.url])
        return 0

    command = [
        "compare",
        str(experiment.config),
        f"--allocator.url={experiment.url}",
        f"--out={out}",
    ]
    command += ["--variant=grpo: strategy.name=uniform", "--variant=vigor", "--seeds=2"]
    command += ["--run.rollouts=96", "--evaluations=2", "--discard-weights"]
    with monkeypatch.context() as patch:
        # Three runs in this process, for speed; the last is launched as a user's would be.
        patch.setattr(compare, "launch_training", train_here)
        assert main(command) == 130
    first = (out / "grpo/seed-0/metrics.jsonl").read_bytes()
    assert main(command) == 0
    assert (out / "grpo/seed-0/metrics.jsonl").read_bytes() == first

    runs = [RunFolder(path) for path in sorted(out.glob("*/seed-*"))]
    assert [sum(line["generated_rollouts"] for line in steps(run)) for run in runs] == [96] * 4
    assert [len(steps(run)) for run in runs] == [3, 3, 4, 4]
    assert not any(run.model.exists() for run in runs)
    finals = [steps(run)[-1]["eval_reward"] for run in runs]
    results = json.loads((out / "results.json").read_text())["variants"]
    assert results["vigor"]["final"]["mean"] == pytest.approx(np.mean(finals[2:]))
    assert "The seeds cannot tell vigor from grpo" in capsys.readouterr().out
    assert [len(v["low"]) for v in page_data(out / "compare.html")["variants"]] == [101, 101]
