import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.written_runs import TOKENIZER, WrittenRun, chat, episode, group, rollout, sums
from vigor_trainer.sample_log import keeper
from vigor_trainer.sample_log.conversation import messages_in, question_in
from vigor_trainer.sample_log.keeper import SampleKeeper
from vigor_trainer.sample_log.shortening import shortened

ASKED = "Is <s>x</s> < y?\nuser\nSay <|so|> then."
TEMPLATES = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "llama 3": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "gemma": "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    "mistral": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST] {}[/INST]",
    "deepseek": "<｜begin▁of▁sentence｜>S<｜User｜>{}<｜Assistant｜><think>\n",
    "phi": "<|system|>S<|end|><|user|>{}<|end|><|assistant|>",
    "gpt-oss": "<|start|>system<|message|>S<|end|><|start|>user<|message|>{}<|end|>"
    "<|start|>assistant",
    "none": "{}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_question_is_read_back_out_of_a_chat_template(name):
    prompt = TEMPLATES[name].format(ASKED)
    assert question_in(prompt) == ASKED
    assert {each["text"] for each in messages_in(prompt)} <= {"S", ASKED}


def test_a_step_keeps_its_first_groups_whole_with_a_line_for_each_rollout(tmp_path):
    run = WrittenRun(tmp_path / "run", samples=2)
    run.add_step([sums(7, [14, 15, None]), sums(1, [2]), sums(2, [4])])
    lines = run.folder.samples.read()
    assert [(line["prompt_id"], line["index"]) for line in lines] == [
        *(("row-7", 0), ("row-7", 1), ("row-7", 2), ("row-1", 0))
    ]
    assert lines[1] == {
        "step": 1,
        "prompt_id": "row-7",
        "source": "train",
        "group_size": 3,
        "index": 1,
        "question": "What is 7 + 7?",
        "prompt": chat("What is 7 + 7?"),
        "answer": "14",
        "completion": "It is 15.",
        "answered": True,
        "found_answer": "15",
        "tokens": 3,
        "reward": 0,
        "rewards": {"correct": 0},
        "correct": False,
        "detail": "answer: 15",
        "advantage": -0.5,
        "finish_reason": "stop",
        "round": 1,
        "train": True,
    }


def test_no_text_is_kept_at_0_samples(tmp_path):
    run = WrittenRun(tmp_path / "run", samples=0)
    run.add_step([sums(1, [0])])
    assert run.folder.samples.read() == run.folder.failures.read() == []


def test_a_huge_group_is_bounded_but_for_its_first_rollout(tmp_path):
    run, text = WrittenRun(tmp_path / "run"), f"start{'x' * 50_000}end"
    run.add_step([(group("p", chat("y" * 9000), [rollout(i, text, False) for i in range(300)]), 1)])
    first, *others = run.folder.samples.read()
    assert first["completion"] == text and "shortened" not in first
    assert (len(others), first["group_size"]) == (keeper.MOST_ROLLOUTS - 1, 300)
    assert all(line["shortened"] and line["completion"].endswith("xend") for line in others)
    assert run.folder.samples.path.stat().st_size < 300_000
    assert run.folder.failures.path.stat().st_size < 3000


def test_an_episodes_turns_are_kept_as_text(tmp_path):
    turns = [(None, chat("Guess."), "5<|im_end|>"), (0, "\n<|im_start|>user\nMore.", "7")]
    run = WrittenRun(tmp_path / "run")
    run.add_step([(group("p", "", [episode(turns)]), None)])
    [line] = run.folder.samples.read()
    assert [(turn["parent"], turn["context"], turn["reply"]) for turn in line["turns"]] == turns
    assert line["question"] == "Guess."


def test_a_prompt_that_keeps_failing_is_written_ever_more_seldom_also_after_a_resume(tmp_path):
    run = WrittenRun(tmp_path / "run")
    for step in range(1, 18):
        run.add_step([sums(1, [0, 0]), sums(2, [4, 0])])
        if step == 5:
            run.keeper = SampleKeeper(run.folder, TOKENIZER, 4)
    kept = [(line["step"], line["prompt_id"]) for line in run.folder.failures.read()]
    assert kept == [(step, "row-1") for step in (1, 2, 4, 8, 16)]


def test_of_too_many_failures_new_prompts_and_agreeing_rollouts_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_FAILURES", 2)
    run = WrittenRun(tmp_path / "run")
    groups = [sums(1, [None, None]), sums(2, [0, 1]), sums(3, [5, 7, 7]), sums(4, [1, 1, 1])]
    run.add_step(groups)
    run.add_step(groups)
    kept = [(x["prompt_id"], x["found_answer"], x["agreeing"]) for x in run.folder.failures.read()]
    assert kept == [("row-4", "1", 3), ("row-3", "7", 2), ("row-2", "0", 1), ("row-1", None, 0)]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 3000), max_size=8), st.integers(800, 5000))
def test_shortening_meets_its_budget_and_spares_short_texts(lengths, budget):
    lines = [{"prompt_id": "p" * 200, "completion": "x" * length} for length in lengths]
    before, after = json.dumps(lines), shortened(lines, budget)
    assert json.dumps(lines) == before
    assert min(sum(lengths), budget - 20) <= sum(len(x["completion"]) for x in after) <= budget
    for old, new in zip(lines, after, strict=True):
        assert new["prompt_id"] == old["prompt_id"]
        assert new.get("shortened", False) == (new["completion"] != old["completion"])
        assert new == old or len(old["completion"]) > budget // len(lines)
