"""Rewards in parts, and reward functions, through a real verifier."""

import hashlib
import json

import pytest
from prometheus_client import Counter

from tests.support.verifiers import custom_item
from vigor_proto import CustomTask, FormatTask, VerifyItem
from vigor_verifier.functions import FunctionGrader
from vigor_verifier.settings import Settings
from vigor_verifier.shaping import check_format

MATH = {"type": "math", "answer": "4"}


def told(value):
    return {"type": "custom", "name": "as_told", "data": value}


def parts_item(completions, item=(), **parts):
    parts = {name: {"task": task, "weight": weight} for name, (task, weight) in parts.items()}
    return {"task": {"type": "parts", "parts": parts}, "completions": completions, **dict(item)}


def test_the_reward_is_the_weighted_sum_and_correct_is_apart(verifier, judge):
    item = parts_item(
        [r"\boxed{4}", r"please take \boxed{5}", "It is 4"],
        {"token_counts": [95, 80, 300]},
        correct=(MATH, 1),
        boxed=({"type": "format", "format": "boxed"}, 0.25),
        length=({"type": "length", "max_tokens": 100, "buffer": 20}, 1),
        polite=({"type": "judge", "rubric": "Is it polite?"}, 2),
    )
    [verdicts] = verifier.verify(item)
    assert [(v["reward"], v["correct"]) for v in verdicts] == [
        (0.5, True),
        (2.25, False),
        (0, True),
    ]
    assert verdicts[0]["rewards"] == {"correct": 1, "boxed": 1, "length": -0.75, "polite": 0}
    assert verdicts[0]["detail"] == "answer: 4\npolite: because"


def test_a_functions_parts_stand_beside_its_sum(verifier):
    as_rows, as_columns = [{"correct": True, "style": -0.5}], {"correct": [1], "style": [-0.5]}
    for given in (as_rows, as_columns):
        [[alone]] = verifier.verify(custom_item("as_told", given, "x"))
        assert (alone["reward"], alone["correct"]) == (0.5, True)
    [[beside], [instead]] = verifier.verify(
        parts_item(["5"], correct=(MATH, 1), mine=(told(as_rows), 2)),
        parts_item(["5"], correct=(told([as_rows[0] | {"detail": "fine"}]), 2)),
    )
    assert beside["rewards"] == {"correct": 0, "mine": 0.5, "mine.correct": 1, "style": -0.5}
    assert (beside["reward"], beside["correct"]) == (1, False)
    assert (instead["rewards"], instead["reward"]) == (as_rows[0], 1)
    assert instead["detail"] == "fine"


@pytest.mark.parametrize(
    ("task", "status", "cause"),
    [
        (told([{"style": None}]), "error", "None as the part 'style'"),
        (told({"style": 1}), "error", "as the part 'style' it gave the int 1"),
        (told([{"": 1}]), "error", "as the name of a part"),
        (told([{}]), "error", "it gave 0 parts"),
        (told([None]), "invalid_task", "returned None"),
        (told([1e308]), "invalid_task", "not finite"),
        ({"type": "custom", "name": "absent"}, "invalid_task", "'absent'"),
        ({"type": "custom", "name": "endings"}, "invalid_task", "token_counts"),
        ({"type": "length", "max_tokens": 9, "buffer": 1}, "invalid_task", "token_counts"),
    ],
)
def test_a_part_that_fails_is_named_and_leaves_no_reward(verifier, task, status, cause):
    [[verdict]] = verifier.verify(parts_item(["4"], correct=(MATH, 1), mine=(task, 10)))
    assert (verdict["status"], verdict["reward"]) == (status, None)
    assert cause in verdict["detail"]
    assert "'mine'" in verdict["detail"]


def test_a_bad_weight_or_a_missing_test_set_in_a_part_is_refused(verifier):
    def post(**parts):
        return verifier.http.post("/v1/verify", json={"items": [parts_item(["4"], **parts)]})

    assert "parts.mine.weight" in post(mine=(MATH, "heavy")).json()["detail"]
    sha256 = hashlib.sha256(b"absent").hexdigest()
    code = {"type": "code", "tests": {"style": "stored", "sha256": sha256}}
    assert post(correct=(code, 1)).json()["missing_test_sets"] == [sha256]


def test_a_function_gets_the_keywords_that_it_asks_for(verifier):
    item = custom_item(
        "endings", {}, "a", "b", token_counts=[3, 9], finish_reasons=["stop", "length"]
    )
    [verdicts] = verifier.verify(item)
    assert json.dumps([verdict["rewards"] for verdict in verdicts]) == json.dumps(
        [{"tokens": 3.0, "cut_off": 0.0}, {"tokens": 9.0, "cut_off": 1.0}]
    )


def test_async_functions_run_at_once_on_two_workers(verifier, tmp_path):
    data = {"folder": str(tmp_path), "calls": 100}
    results = verifier.verify(*(custom_item("meeting", data, str(n)) for n in range(100)))
    assert [(verdict["reward"], verdict["paid"]) for [verdict] in results] == [(1, True)] * 100


@pytest.mark.parametrize(
    ("order", "cause"), [("raise", "LookupError"), ("quit", "giving up"), ("crash", "code -11")]
)
def test_an_async_function_that_fails_costs_only_that_completion(verifier, order, cause):
    [[before, failed, after]] = verifier.verify(custom_item("async_fragile", None, "a", order, "b"))
    assert (before["reward"], failed["failure"], after["reward"]) == (1, "function", 1)
    assert cause in failed["detail"]
    assert "in _obey" in failed["detail"]
    assert "vigor_verifier" not in failed["detail"]


async def test_an_async_function_that_waits_or_blocks_for_ever_is_ended():
    plugin = "tests.support.reward_plugins:async_fragile"
    settings = Settings(plugin=[plugin], workers=1, plugin_timeout_s=0.2)
    grader = FunctionGrader(settings, Counter("restarts", "", registry=None))
    task = CustomTask(name="async_fragile", data=None)
    async with grader.running():
        for order, place in (("wait", "in async_fragile"), ("hang", "in _obey")):
            [verdict] = await grader.grade(task, VerifyItem(task=task, completions=[order]))
            assert (verdict.failure, place in verdict.detail) == ("timeout", True)


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ("boxed", r"So \boxed{5}.", [r"\boxed{}", r"\boxed{5", r"<think>\boxed{5}</think>5"]),
        ("hash", "2+3\n#### 5", ["5", "####"]),
        ("answer_line", "Answer: B", ["B", "Answer:"]),
        ("answer_tags", "<answer>5</answer>", ["<answer>5", "<answer></answer>"]),
        ("code_block", "See:\n```py\nx = 1\n```", ["```py\nx = 1", "```py\n```", "x = 1"]),
        ("think", " <think>a</think>5", ["5", "<think></think>5", "<think>a</think>", "<think>a"]),
        (
            "think_answer",
            "<think>a</think>\n<answer>5</answer>\n",
            [
                "<think>a</think>So <answer>5</answer>",
                "<think>a</think><answer>5</answer><answer>6</answer>",
                "<think>a</think><think>b</think><answer>5</answer>",
                "Hi <think>a</think><answer>5</answer>",
            ],
        ),
    ],
)
def test_formats(form, good, bad):
    task = FormatTask(format=form)
    verdicts = check_format(task, VerifyItem(task=task, completions=[good, *bad]))
    assert [verdict.reward for verdict in verdicts] == [1] + [0] * len(bad)


def test_a_think_tag_that_the_prompt_opened_counts():
    task, prompt = FormatTask(format="think"), "<|im_start|>assistant\n<think>\n"
    item = VerifyItem(task=task, completions=["a</think>5", "a"], prompt=prompt)
    assert [verdict.reward for verdict in check_format(task, item)] == [1, 0]
