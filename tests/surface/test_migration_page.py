"""docs/from-trl-or-verl.md. tests/stacks checks verl's keys, since only there is verl installed."""

import dataclasses
import inspect
import runpy
import sys
import types

import pytest

from tests.support.docs import config_keys, example
from tests.support.key_table import UNSTATED, key_table
from vigor_trainer.config.foreign_keys import FOREIGN_KEYS


def test_our_keys_exist():
    assert {row.ours for row in key_table()} <= config_keys()


def test_error_messages_point_to_the_same_keys_as_the_page():
    assert {key: row.ours for row in key_table() for key in row.trl | row.verl} == FOREIGN_KEYS


def test_trls_keys_exist_with_the_defaults_shown():
    from trl import GRPOConfig, GRPOTrainer

    defaults = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    defaults |= dict.fromkeys(inspect.signature(GRPOTrainer).parameters)
    shown = {key: default for row in key_table() for key, default in row.trl.items()}
    assert len(shown) > 30
    assert shown.keys() <= defaults.keys()
    wrong = {key for key, default in shown.items() if default not in (UNSTATED, defaults[key])}
    assert not wrong


@pytest.fixture
def wrappers(tmp_path, monkeypatch):
    def trl_reward(prompts, completions, answer, **_):
        assert len(prompts) == len(completions) == len(answer)
        texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
        return [float(text == gold) for text, gold in zip(texts, answer, strict=True)]

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth), "length": len(solution_str)}

    theirs = types.SimpleNamespace(trl_reward=trl_reward, compute_score=compute_score)
    monkeypatch.setitem(sys.modules, "my_rewards", theirs)
    (tmp_path / "reward.py").write_text(example("docs/from-trl-or-verl.md", "def from_trl"))
    return runpy.run_path(str(tmp_path / "reward.py"))


@pytest.mark.parametrize("prompt", ["2 + 2?", [{"role": "user", "content": "2 + 2?"}]])
def test_the_wrappers_call_their_functions(wrappers, prompt):
    assert wrappers["from_trl"](prompt, ["4", "5"], {"prompt": prompt, "answer": "4"}) == [1, 0]
    row = {"prompt": prompt, "data_source": "sums", "reward_model": {"ground_truth": "4"}}
    assert wrappers["from_verl"](prompt, ["4", "5"], row) == [1, 0]
