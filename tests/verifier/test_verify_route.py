import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from tests.support.math_sets import fixture_cases
from tests.support.processes import wait_until
from tests.support.verifiers import custom_item, is_gone, math_item


def test_the_fixture_cases_come_back_in_order(verifier):
    cases = fixture_cases()
    results = verifier.verify(
        *({**math_item(case.gold, case.completion), "prompt": case.prompt} for case in cases)
    )
    assert [(v["status"], v["reward"], v["passed"], v["total"]) for [v] in results] == [
        ("ok", case.correct, case.correct, 1) for case in cases
    ]


def test_many_and_repeated_completions_keep_their_places(verifier):
    completions = [f" {n % 100}\nWhat is" for n in range(300)]
    assert verifier.rewards(math_item(71, *completions)) == [n % 100 == 71 for n in range(300)]
    assert verifier.verify() == []
    assert verifier.verify(math_item("1")) == [[]]


def test_a_bad_task_a_wrong_answer_and_a_fault_differ(verifier):
    samples = {
        'verdicts_total{type="math",verdict="invalid_task"}': 2,
        'verdicts_total{type="math",verdict="correct"}': 1,
        'verdicts_total{type="math",verdict="wrong"}': 1,
        'verdicts_total{type="custom",verdict="error"}': 1,
    }
    before = {sample: verifier.metric(sample) for sample in samples}
    results = verifier.verify(
        math_item(" ", "", "1"), math_item("1", "1", "2"), custom_item("as_told", "raise", "1")
    )
    assert [[(v["status"], v["reward"]) for v in verdicts] for verdicts in results] == [
        [("invalid_task", None)] * 2,
        [("ok", 1), ("ok", 0)],
        [("error", None)],
    ]
    assert {sample: verifier.metric(sample) - before[sample] for sample in samples} == samples


def test_a_tasks_options_and_an_open_think_tag_reach_the_grader(verifier):
    assert verifier.rewards(math_item("3", "3", "\\boxed{3}", format="boxed")) == [0, 1]
    assert verifier.rewards(math_item("3", "3.01", "3.1", tolerance=0.01)) == [1, 0]
    item = math_item("3", "\\boxed{3}", "</think>\\boxed{3}")
    assert verifier.rewards({**item, "prompt": "1 + 2?<think>\n"}) == [0, 1]
    assert verifier.rewards(math_item("3", *item["completions"], starts_in_reasoning=True)) == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    "filler", ["\\boxed{", "{", "}", "1,", "9", " ", "#### Step\n", "the answer: ", "<answer>"]
)
def test_a_huge_degenerate_completion_is_graded_within_the_cpu_limit(verifier, filler):
    junk = filler * (400_000 // len(filler))
    assert verifier.rewards(math_item("7", f"\\boxed{{7}}\n{junk}\n.", junk)) == [1, 0]
    assert verifier.metric('worker_restarts_total{type="math"}') == 0


def test_sizes_past_a_limit_are_refused_by_name(verifier):
    [gold], [completion] = verifier.verify(
        math_item(" " * 100_000 + "1", "1"), math_item("1", " " * 16_000_000 + "1")
    )
    assert (gold["status"], completion["reward"]) == ("invalid_task", 0)
    assert "16,000,000 characters" in completion["detail"]
    many = verifier.http.post("/v1/verify", json={"items": [math_item("1", *[""] * 4096)] * 65})
    assert (many.status_code, "262,144" in many.json()["detail"]) == (422, True)


def test_a_plugin_gets_the_prompt_and_may_give_any_finite_reward(verifier):
    item = custom_item("lengths", {}, "a", "a", "abcde", prompt="abc")
    assert verifier.rewards(item) == [-2, -2, 2]
    item["task"]["prompt"] = "a"
    assert verifier.rewards(item) == [0, 0, 4]


@pytest.mark.parametrize(
    ("name", "data", "status", "cause"),
    [
        ("as_told", [None], "invalid_task", "returned None"),
        ("os:system", {}, "invalid_task", "installed: as_told"),
        ("as_told", "raise", "error", "a fault in the plugin"),
        ("as_told", "exit", "error", "code 3"),
        ("as_told", "nan", "error", "not finite"),
        ("as_told", [1, 2], "error", "2 rewards for 1"),
        ("as_told", 1, "error", "not a list"),
    ],
)
def test_a_failing_plugin_never_gives_a_reward(verifier, name, data, status, cause):
    [[verdict]] = verifier.verify(custom_item(name, data, "x"))
    assert (verdict["status"], verdict["reward"]) == (status, None)
    assert cause in verdict["detail"]
    assert verifier.rewards(custom_item("as_told", [0.5], "x")) == [0.5]


def test_the_example_plugin(verifier):
    formulas = ["3 * 5 + 7", "3 + 5 + 7", "22", "3 ** 5 ** 7"]
    completions = [f"<answer>{formula}</answer>" for formula in formulas]
    item = custom_item("countdown", {"numbers": [3, 5, 7], "target": 22}, *completions)
    assert verifier.rewards(item) == [1, 0.1, 0, 0]


def test_a_full_verifier_refuses_until_the_caller_who_fills_it_leaves(verifier, tmp_path):
    with verifier.send_and_stay(custom_item("hang", str(tmp_path), *[""] * 2000)):
        wait_until(lambda: list(tmp_path.glob("worker-*")), "the plugin to start")
        refused = verifier.http.post("/v1/verify", json={"items": [math_item("1", "1")]})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    pids = [int(file.name.partition("-")[2]) for file in tmp_path.iterdir()]
    wait_until(lambda: all(map(is_gone, pids)), "the worker and its child to end", timeout=30)
    assert verifier.metric("pending") == 0
    assert verifier.rewards(math_item("1", "1")) == [1]


def test_generated_requests_get_no_server_error(verifier):
    schema = schemathesis.openapi.from_dict(verifier.http.get("/openapi.json").json())
    operations = [found.ok() for found in schema.exclude(method="GET").get_all_operations()]
    assert len(operations) == 5
    for operation in operations:
        modes = schemathesis.GenerationMode

        @settings(max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(
            case=operation.as_strategy(generation_mode=modes.POSITIVE)
            | operation.as_strategy(generation_mode=modes.NEGATIVE),
        )
        def call(case):
            assert case.call(base_url=verifier.server.url, timeout=120).status_code < 500

        call()


def test_a_verdict_says_which_answer_was_found(verifier):
    math = math_item("3", "\\boxed{4}", "It is 3", "\\boxed{" + "9" * 300 + "}", format="boxed")
    choice = {"type": "choice", "options": ["Oxygen", "Argon"], "answer": "B"}
    parts = {"type": "parts", "parts": {"correct": {"task": math["task"], "weight": 2}}}
    results = verifier.verify(
        math,
        math | {"task": parts},
        {"task": choice, "completions": ["Answer: A", ""]},
        custom_item("as_told", "1", "any"),
    )
    assert [[(v["answered"], v["found_answer"]) for v in each] for each in results] == [
        *[[(True, "4"), (False, None), (True, "9" * 200)]] * 2,
        [(True, "A"), (False, None)],
        [(None, None)],
    ]
