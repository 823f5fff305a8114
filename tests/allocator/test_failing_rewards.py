"""What a reward function or a sandbox that fails costs: a slot, or the batch at once."""

import pytest

from tests.support.allocators import batch_of, uniform
from tests.support.fake_verifier import FakeVerifier
from tests.support.processes import vigor_server

CUSTOM = {"type": "custom", "name": "fragile", "data": None}
CODE = {"type": "code", "tests": {"style": "stdio", "cases": []}}
OK = {"status": "ok", "reward": 1}


def failing(failure):
    return {"status": "error", "failure": failure, "detail": "the cause"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    for module in ("grader", "functions"):
        monkeypatch.setattr(f"vigor_allocator.grading.{module}.RETRY_PAUSES_S", (0.01, 0.05, 0.2))


@pytest.fixture(scope="module")
def real_verifier():
    flags = ["--plugin", "tests.support.reward_plugins:fragile", "--plugin-timeout-s", 1]
    with vigor_server("verifier", "--workers", 2, "--code-workers", 1, *flags) as server:
        yield server.url


async def test_each_kind_of_failure_costs_only_its_prompt(start, real_verifier):
    batch = batch_of(6, task=CUSTOM, strategy=uniform(1))
    orders = {"p2": "raise", "p3": "dict", "p4": "crash", "p5": "hang"}
    for prompt in batch["prompts"]:
        prompt["task"] = CUSTOM | {"data": orders.get(prompt["id"])}
    groups, summary = await (await start(verifier=[real_verifier])).run(batch)
    errors = {group["prompt_id"]: group["error"] for group in groups if group["outcome"] == "error"}
    assert (summary["status"], errors.keys()) == ("completed", orders.keys())
    assert all("reward_plugins.py" in error for error in errors.values())


@pytest.mark.parametrize(("order", "cause"), [("raise", "LookupError"), ("dict", "not a number")])
async def test_a_function_that_never_works_fails_the_batch(start, real_verifier, order, cause):
    api = await start(verifier=[real_verifier])
    _, summary = await api.run(batch_of(16, task=CUSTOM | {"data": order}))
    assert summary["status"] == "failed"
    assert cause in summary["error"] and "reward_plugins.py" in summary["error"]


async def test_a_function_that_always_hangs_fails_the_batch_after_two_prompts(api, verifier):
    verifier.judge = lambda *_: failing("timeout")
    _, summary = await api.run(batch_of(64, task=CUSTOM))
    assert summary["status"] == "failed" and "on 2 prompts" in summary["error"]


async def test_a_function_that_has_scored_anything_does_not_fail_the_batch(api, verifier):
    verifier.judge = lambda task, _: OK if task["data"] else failing("function")
    batch = batch_of(12, task=CUSTOM, strategy=uniform(1))
    batch["prompts"][0]["task"] = CUSTOM | {"data": 1}
    groups, summary = await api.run(batch)
    assert summary["status"] == "completed"
    assert sorted(group["outcome"] for group in groups) == ["error"] * 11 + ["kept"]


async def test_a_brief_fault_of_a_function_costs_nothing(api, verifier):
    verifier.judge = lambda *_: OK if len(verifier.calls) > 3 else failing("function")
    [group], _ = await api.run(batch_of(1, task=CUSTOM, strategy=uniform(1)))
    assert group["outcome"] == "kept"


async def test_a_verifier_that_is_down_is_waited_for(api, verifier):
    verifier.faults.extend([503] * 5 + ["error"] * 5)
    [group], _ = await api.run(batch_of(1, task=CUSTOM, strategy=uniform(1)))
    assert group["outcome"] == "kept" and not verifier.faults


async def test_a_sandbox_that_cannot_work_fails_the_batch_unless_another_can(start, verifier):
    async with FakeVerifier() as unable:
        unable.judge = lambda *_: failing("setup")
        _, summary = await (await start(verifier=[unable.url])).run(batch_of(4, task=CODE))
        assert summary["error"] == f"the verifier {unable.url} cannot grade code tasks: the cause"
        both = await start(verifier=[unable.url, verifier.url])
        groups, _ = await both.run(batch_of(4, task=CODE))
    assert {group["outcome"] for group in groups} == {"kept"}
