"""The diagnoses on made-up runs. tests/training/test_diagnoses.py provokes them on real ones."""

import copy
import json
import math
import pickle
import random
import re
from functools import cache
from statistics import fmean, pstdev

import pytest

from tests.support.processes import ROOT
from vigor_trainer.config import Config
from vigor_trainer.diagnosis import Diagnoser, diagnose
from vigor_trainer.diagnosis.diagnoser import NAMES
from vigor_trainer.step_text import step_lines
from vigor_trainer.store.changes import stored_form

VLLM = {"engine": {"kind": "vllm"}}
ONLY_STYLE = {"correct": {"weight": 0}, "style": {"format": "boxed"}}
AGENT = {"agent": {"function": "agent.py:solve"}}


def config(**sections):
    base = {"model": {"name": "any"}, "data": {"train": "rows.jsonl"}}
    return stored_form(Config.model_validate(base | sections))


def run(*phases, prompts=16, size=8, seed=0):
    """A phase is its steps and a dict: `rate` draws a prompt's pass rate, `long` is the share of
    prompts whose rollouts are all cut off, and other keys go into the lines as they are."""
    rng, lines = random.Random(seed), []
    for steps, given in phases:
        own = {key: value for key, value in given.items() if key not in ("rate", "long")}
        for _ in range(steps):
            is_long = [rng.random() < given.get("long", 0) for _ in range(prompts)]
            rates = [0 if long else given.get("rate", middling)(rng) for long in is_long]
            means = [fmean(rng.random() < rate for _ in range(size)) for rate in rates]
            mixed = sum(0 < mean < 1 for mean in means)
            line = {
                "step": len(lines) + 1,
                "prompts": prompts,
                "generated_rollouts": prompts * size,
                "wasted_rollouts": (prompts - mixed) * size,
                "reward": fmean(means),
                "correct": fmean(means),
                "reward_deviation": pstdev(means),
                "mixed_groups": mixed,
                "mixed_prompts": mixed,
                "truncated": sum(is_long) * size,
                "truncated_rewarded": 0,
                "tokens": size * sum(1024 if long else 200 for long in is_long),
                "entropy": rng.uniform(0.5, 0.7),
                "logprob_gap": rng.uniform(0.015, 0.03),
            }
            lines.append(line | own)
    return lines


def middling(rng):
    return rng.betavariate(1, 1.5)


def always(rate):
    return lambda _: rate


def all_or_nothing(rng):
    return rng.random() < 0.5


def scored(score, error=0.01):
    return {"eval": {"eval": {"mean@1": score}}, "eval_error": error}


def timed(busy, **time):
    return {"engines_busy_s": busy, "step_s": sum(time.values()), "time": time}


HEALTHY = (10, {})
OVERFITTING = [(9, {"rate": always(0.3)}), (1, scored(0.5)), (9, {"rate": always(0.6)})]
PROVOKED = {
    "failed_prompts": [(4, {"error_groups": 3})],
    "cut_off": [(1, {"long": 0.95})],
    "no_answer": [(1, {"rate": always(0), "unanswered": 120})],
    "unreached_threshold": [(8, {"correct": 0, "correctness_max": 0.8})],
    "too_hard": [(8, {"rate": always(0.0005)})],
    "too_easy": [(8, {"rate": always(0.9995)})],
    "flat": [(8, {"rate": all_or_nothing})],
    "no_gradient": [(1, {"rate": always(0)})],
    "entropy_collapse": [HEALTHY, (8, {"rate": all_or_nothing, "entropy": 0.02})],
    "reward_collapse": [HEALTHY, (8, {"rate": always(0)})],
    "logprob_gap": [HEALTHY, (3, {"logprob_gap": 0.12})],
    "held_out_falling": [*OVERFITTING, (1, scored(0.4))],
    "engines_idle": [(3, timed(20, generate=20, train=60, push=5))],
}


@cache
def provoking(name):
    return run(*PROVOKED[name])


def current(lines, **sections):
    return [each for each in diagnose(config(**sections), lines) if each.is_current]


def said(lines, **sections):
    (found,) = current(lines, **sections)
    return " ".join([found.title, found.evidence, found.cause, *found.advice])


@pytest.mark.parametrize("name", NAMES)
def test_each_fault_gets_its_diagnosis_and_no_other(name):
    assert [each.name for each in current(provoking(name), **VLLM)] == [name]


SETUPS = [
    VLLM,
    VLLM | AGENT,
    VLLM | {"strategy": {"name": "until_correct"}, "advantage": {"name": "likelihood"}},
    VLLM | {"strategy": {"name": "pilot_commit"}, "replay": {}, "loss": {"kl": 0.1}},
]


@pytest.mark.parametrize("sections", SETUPS)
def test_advice_names_only_keys_that_this_config_takes(sections):
    stored = config(**sections)
    for key in {
        key
        for name in NAMES
        for key in re.findall(r"\b([a-z]+)\.([a-z_]+)", said(provoking(name), **sections))
    } - {("samples", "jsonl")}:
        section, name = key
        fields = getattr(type(Config.model_fields[section].default), "model_fields", {})
        unset_in_data = section == "data" and name in ("instruction", "max_prompt_tokens")
        assert name in stored[section] or name in fields or unset_in_data, key


@pytest.mark.parametrize("prompts", [4, 16])
def test_noise_in_a_long_healthy_run_shows_nothing(prompts):
    lines = run((4000 // prompts, {"long": 0.3}), prompts=prompts, size=4)
    rng = random.Random(0)
    for line in lines[::5]:
        line |= scored(rng.gauss(0.4, 0.02), error=0.035)
    assert diagnose(config(), lines) == []


def test_entropy_that_falls_while_the_model_learns_is_no_collapse():
    phases = [(4, {"rate": always(0.1 * n), "entropy": 1.6 / n**2}) for n in range(1, 10)]
    assert diagnose(config(), run(*phases)) == []


def test_a_cause_hides_its_symptoms_and_they_show_once_it_is_gone():
    unanswered = {"rate": always(0), "unanswered": 128}
    lines = run((10, {"long": 1}), (10, unanswered), (10, {"rate": always(0)}), (20, {}))
    found = diagnose(config(), lines)
    assert [each.name for each in found] == ["cut_off", "no_answer", "too_hard"]
    stretches = [stretch for each in found for stretch in each.steps]
    assert [first for first, _ in stretches] == [1, *(last + 1 for _, last in stretches[:2])]
    assert not any(each.is_current for each in found)


def test_rollouts_that_are_cut_off_and_still_rewarded_are_fine():
    assert not current(run((8, {"truncated": 128, "truncated_rewarded": 50})))


def test_the_cause_of_cut_off_rollouts_decides_the_advice():
    lines = provoking("cut_off")
    assert "Raise sampling.max_tokens from 1024." in said(lines)
    assert "sampling.stop" in said(lines)
    assert "sampling.stop" not in said(lines, sampling={"stop": ["\n"]})
    short = {"sampling": {"max_tokens": 4096}, "engine": {"context_length": 1500}}
    assert "Raise engine.context_length" in said(lines, **short)
    grown = run((4, {}), (4, {"long": 0.8}))
    assert "made them longer" in said(grown) and "overlong_buffer" in said(grown)
    assert "overlong_buffer" not in said(grown, rewards={"short": {"overlong_buffer": 99}})


@pytest.mark.parametrize(
    ("end", "key"),
    [
        ("max_turns", "agent.max_turns"),
        ("max_tokens", "agent.max_tokens"),
        ("timeout", "agent.timeout_s"),
        ("done", "sampling.max_tokens"),
    ],
)
def test_an_agent_is_told_which_limit_ends_its_episodes(end, key):
    assert f"Raise {key} from" in said(run((1, {"long": 1, "ends": {end: 128}})), **AGENT)


def test_a_game_that_is_often_lost_on_turns_is_healthy():
    assert not current(run((20, {"truncated": 96, "ends": {"max_turns": 96}})), **AGENT)


def test_a_missing_answer_is_explained_by_the_format_of_any_source():
    source = {"path": "rows.jsonl", "task": {"format": "hash"}, "instruction": "Think."}
    text = said(provoking("no_answer"), data={"train": [source]})
    assert "Make data.instruction ask for the answer after ####" in text
    assert "data.task.format" not in said(provoking("no_answer"))


def test_shaping_that_mixes_groups_does_not_hide_that_none_is_solved():
    shaped = {"mixed_groups": 16, "wasted_rollouts": 0}
    assert "learns only those" in said(run((8, {"rate": always(0)} | shaped)))
    assert not current(run((8, {"rate": always(0)} | shaped)), rewards=ONLY_STYLE)
    assert not current(run((8, {"rate": always(1)} | shaped)))


def test_a_threshold_is_blamed_only_while_no_rollout_has_reached_it():
    missed = {"correct": 0, "correctness_max": 0.8}
    assert not current(run((1, missed | {"correctness_max": 1}), (8, missed)))
    assert not current(run((8, missed | {"correctness_max": 0.1})))


def test_an_unreached_threshold_neither_feigns_nor_hides_a_collapse_of_entropy():
    def names(reward):
        missed = {"correct": 0, "correctness_max": 0.8}
        settled = missed | {"rate": always(1), "reward": reward, "entropy": 0.02}
        return [each.name for each in current(run((10, missed), (16, settled)))]

    assert names(0.8) == ["unreached_threshold"]
    assert names(0.3) == ["entropy_collapse", "unreached_threshold"]


def test_an_entropy_that_was_always_near_zero_cannot_collapse():
    phases = [(8, {"rate": all_or_nothing, "entropy": entropy}) for entropy in (0.01, 0.001)]
    assert [each.name for each in current(run(*phases))] == ["flat"]


def test_the_advice_follows_the_strategy_and_the_advantage():
    assert "strategy.initial_rollouts" in said(provoking("too_hard"))
    assert "strategy.rollouts" in said(provoking("too_hard"), strategy={"name": "uniform"})
    assert "strategy.max_rollouts" in said(provoking("too_hard"), **SETUPS[2])
    negative = run((1, {"reward": -0.5, "correct": 0, "wasted_rollouts": 128}))
    assert "rewards above 0" in said(negative, **SETUPS[2])
    assert "thompson" not in said(provoking("too_easy"), selector={"name": "thompson"})


def test_small_batches_that_often_lack_a_gradient_are_told_to_grow():
    lines = run((40, {"rate": always(0.9)}), prompts=1, size=2)
    assert "Raise batch.prompts" in said(lines, batch={"prompts": 1})


def test_a_larger_gap_of_older_rollouts_is_no_growth():
    stale = {"staleness": 1, "logprob_gap": 0.08}
    assert not current(run(HEALTHY, (10, stale)))
    grown = run((5, stale), (3, stale | {"logprob_gap": 0.3}))
    assert "Lower trainer.max_staleness" in said(grown, trainer={"max_staleness": 1})
    assert "max_staleness" not in said(provoking("logprob_gap"))
    assert "round differently" in said(provoking("logprob_gap"))


def test_a_fall_of_the_held_out_score_counts_only_past_its_error():
    assert "The reward rises while" in said(provoking("held_out_falling"))
    assert not current(run(*OVERFITTING, (1, scored(0.4, error=0.05))))
    steady = {"reward": 0.4}
    level = run((9, steady), (1, steady | scored(0.5)), (9, steady), (1, steady | scored(0.4)))
    assert "The held-out score is falling" in said(level)


def test_idle_engines_are_told_only_where_it_costs_and_with_what_they_wait_for():
    lines = provoking("engines_idle")
    assert not current(lines) and not current(lines, engine={"kind": "vllm", "colocate": True})
    assert "max_staleness = 1" in said(lines, **VLLM)
    assert "max_staleness" not in said(lines, **VLLM, trainer={"max_staleness": 1})
    assert "broadcast" in said(run((3, timed(10, generate=10, train=5, push=30))), **VLLM)
    assert "verifier.workers" in said(run((3, timed(10, generate=60, train=5))))


def test_every_steps_line_counts_its_failed_prompts():
    given = {"error_groups": 4, "length": 9, "tokens_per_s": 9, "step_s": 1, "rewards": {}}
    assert "  4 of 20 prompts failed  " in step_lines(run((1, given))[0], None, None)[0]
    assert not current(run((1, {"error_groups": 1}), HEALTHY))


def test_a_resume_with_new_settings_starts_the_evidence_afresh():
    lines = run((5, {"long": 1, "settings": "old"}), (1, {"settings": "new"}))
    (found,) = diagnose(config(sampling={"max_tokens": 1024}), lines)
    assert (found.steps, found.is_current) == (((1, 5),), False)
    assert found.advice == ("The settings have changed since, at step 6.",)


def test_a_run_folder_of_the_first_release_is_diagnosed():
    folder = ROOT / "tests/fixtures/run_format_1"
    stored = json.loads((folder / "run.json").read_text())["config"]
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert diagnose(stored, lines) == []
    for name in NAMES:
        old = [{k: v for k, v in line.items() if k in lines[-1]} for line in provoking(name)]
        found = diagnose(stored, [{"groups": 16} | line for line in old])
        needs_new_keys = "engines_idle held_out_falling reward_collapse unreached_threshold"
        assert found or name in needs_new_keys.split()


def test_figures_that_are_missing_are_passed_over():
    odd = [{"reward": None}, {"entropy": None}, {"logprob_gap": math.nan}, scored(math.nan)]
    lines = run(*((2, each) for each in odd))
    assert diagnose(config(), [{"step": 0} | scored(0.3), *lines]) == []


def test_a_null_is_read_as_a_key_that_the_line_lacks():
    nulls = dict.fromkeys(("ends", "unanswered", "reward_deviation", "eval"))
    assert current([line | nulls for line in provoking("cut_off")])[0].name == "cut_off"


def test_what_is_kept_does_not_grow_with_the_run():
    diagnoser, sizes = Diagnoser(config()), []
    (line,) = provoking("cut_off")
    for step in range(1, 801):
        diagnoser.add(line | {"step": step})
        if step % 400 == 0:
            sizes.append(len(pickle.dumps(diagnoser)))
    assert sizes[1] < 1.2 * sizes[0]
    assert copy.deepcopy(diagnoser).diagnoses()[0].steps == ((1, 800),)


def test_the_manual_has_a_row_for_each_diagnosis():
    page = (ROOT / "docs/not-learning.md").read_text()
    for name in NAMES:
        assert f"\n| {current(provoking(name), **VLLM)[0].title} |" in page
