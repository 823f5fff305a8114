"""Rewards: from verifiers that may fail, and from the caller."""

import asyncio
import hashlib
import json
import time

import pytest

from tests.support.allocators import batch_of, by_prompt, eventually, uniform
from tests.support.fake_verifier import FakeVerifier
from tests.support.processes import free_port
from vigor_client import AsyncClient

EXTERNAL = {"type": "external"}
TESTS = {"style": "stdio", "cases": [{"input": "1" * 20_000, "output": "é"}]}


def assert_rewards_are_true(groups):
    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    assert all(rollout["reward"] == rollout["text"].endswith("{42}") for rollout in rollouts)
    assert {rollout["reward"] for rollout in rollouts} == {0, 1}


async def test_a_verifiers_failure_never_becomes_a_reward(api, verifier):
    verifier.judge = lambda *_: {"status": "ok", "reward": 1}
    verifier.faults.extend([503, "error", 429, "null", "garbage", "error", "short", 500, "nan"])
    groups, _ = await api.run(batch_of(4, strategy=uniform(2)))
    assert [r["reward"] for group in groups for r in group["rollouts"]] == [1] * 8
    assert not verifier.faults


@pytest.mark.parametrize("fault", ["dead", "frozen", "erring", "unrouted"])
async def test_a_call_is_retried_on_another_verifier(start, verifier, fault, monkeypatch):
    monkeypatch.setattr("vigor_allocator.grading.verifiers._HEALTH_TIMEOUT_S", 0.5)
    async with FakeVerifier() as broken:
        broken.is_frozen = fault == "frozen"
        broken.faults.extend([404] * 99 * (fault == "unrouted"))
        broken.judge = lambda *_: {"status": "error"}
        url = f"http://127.0.0.1:{free_port()}" if fault == "dead" else broken.url
        api = await start(verifier=[url, verifier.url])
        assert_rewards_are_true((await api.run(batch_of(8)))[0])


async def test_the_answer_found_reaches_the_rollout(api, verifier):
    found = {"answered": True, "found_answer": "7" * 300}
    verifier.judge = lambda *_: {"status": "ok", "reward": 0} | found
    groups, _ = await api.run(batch_of(1, strategy=uniform(1)))
    (rollout,) = groups[0]["rollouts"]
    assert (rollout["answered"], rollout["found_answer"]) == (True, "7" * 200)


async def test_the_wait_for_a_verifier_is_not_counted_as_the_engines_work(api, verifier):
    verifier.gate.clear()
    started = time.monotonic()
    await api.submit(batch_of(1, strategy=uniform(1)))
    await eventually(lambda: verifier.running)
    await asyncio.sleep(0.2)
    verifier.gate.set()
    _, summary = await api.read()
    assert 0 < summary["engines_busy_s"] < time.monotonic() - started - 0.2


async def test_progress_names_a_failing_verifier(api, verifier):
    verifier.judge = lambda *_: {"status": "error", "detail": "no sandbox here"}
    await api.submit(batch_of(1))
    await api.until(lambda progress: "no sandbox here" in (progress["waiting_for"] or ""))


async def test_one_batchs_failures_do_not_starve_another(start, verifier):
    judge = verifier.judge
    verifier.judge = lambda task, text: {"status": "error"} if "data" in task else judge(task, text)
    api = await start(verifier_concurrency=1)
    await api.submit(batch_of(4, "stuck", {"type": "custom", "name": "broken"}))
    await eventually(lambda: verifier.calls)
    assert (await api.run(batch_of(2)))[1]["status"] == "completed"


async def test_a_wrong_key_fails_the_batch_at_once(start, verifier):
    verifier.faults.append(401)
    api = await start(api_key="secret")
    assert (await api.post("/v1/batches", json=batch_of(1))).status_code == 401
    api.headers["Authorization"] = "Bearer secret"
    assert "injected 401" in (await api.run(batch_of(1)))[1]["error"]
    assert verifier.keys == {"Bearer secret"}


async def test_a_refused_task_costs_only_its_prompt(api, verifier):
    verifier.refuses = lambda task: task["answer"] == "odd"
    batch = batch_of(6, strategy=uniform(2))
    batch["prompts"][3]["task"] = {"type": "math", "answer": "odd"}
    found = by_prompt((await api.run(batch))[0])
    assert "no such task" in found.pop("p3")["error"]
    assert [len(group["rollouts"]) for group in found.values()] == [2] * 5


async def test_one_verifiers_refusal_is_not_blamed_on_the_prompt(start, verifier):
    async with FakeVerifier() as outdated:
        outdated.refuses = lambda _: True
        api = await start(verifier=[outdated.url, verifier.url])
        groups, _ = await api.run(batch_of(16, strategy=uniform(2)))
    assert outdated.calls and {group["outcome"] for group in groups} == {"kept"}


async def test_an_invalid_task_without_a_detail_still_reads_well(api, verifier):
    verifier.judge = lambda *_: {"status": "invalid_task"}
    (group,), _ = await api.run(batch_of(1))
    assert group["error"] == "invalid task: the verifier gave no reason"


async def test_math_completions_share_calls(start, verifier, engine):
    api = await start(verifier_concurrency=1)
    verifier.gate.clear()
    await api.submit(batch_of(16, strategy=uniform(8)))
    await eventually(lambda: engine.counts["generations"] == 128)
    verifier.gate.set()
    assert_rewards_are_true((await api.read())[0])
    assert len(verifier.calls) < 20


async def test_cancelling_frees_a_stuck_verifier(api, verifier):
    verifier.gate.clear()
    await api.submit(batch_of(2))
    await eventually(lambda: verifier.running)
    await api.delete("/v1/batches/batch")
    await eventually(lambda: verifier.running == 0)


async def test_a_custom_reward_gets_the_prompt(api, verifier):
    batch = batch_of(1, task={"type": "custom", "name": "mine", "data": [1]}, strategy=uniform(1))
    batch["prompts"][0] |= {"token_ids": None, "text": "why?"}
    await api.run(batch)
    [[item]] = verifier.calls
    assert (item["prompt"], item["task"]["data"]) == ("why?", [1])


async def test_a_large_inline_test_set_reaches_the_verifier_once(either, verifier):
    task = {"type": "code", "tests": TESTS}
    assert_rewards_are_true((await either.run(batch_of(8, task=task)))[0])
    [(name, body)] = verifier.test_sets.items()
    assert (hashlib.sha256(body).hexdigest(), json.loads(body)) == (name, TESTS)
    assert max(len(json.dumps(item["task"])) for call in verifier.calls for item in call) < 500


async def test_a_refused_upload_costs_only_its_prompt(api, verifier):
    verifier.largest_test_set = 25_000
    batch = batch_of(4, task={"type": "code", "tests": TESTS}, strategy=uniform(2))
    huge = {"style": "stdio", "cases": [{"input": "1" * 30_000, "output": ""}]}
    batch["prompts"][0]["task"] = {"type": "code", "tests": huge}
    found = by_prompt((await api.run(batch))[0])
    assert "answered 413" in found.pop("p0")["error"]
    assert {group["outcome"] for group in found.values()} == {"kept"}
    assert {item["task"]["tests"]["style"] for call in verifier.calls for item in call} == {
        "stored"
    }


async def test_a_stored_test_set_is_asked_for_checked_and_passed_on(either, verifier):
    body = json.dumps(TESTS, indent=1).encode()
    name = hashlib.sha256(body).hexdigest()
    batch = batch_of(1, task={"type": "code", "tests": {"style": "stored", "sha256": name}})
    refusal = await either.post("/v1/batches", json=batch)
    assert (refusal.status_code, refusal.json()["missing_test_sets"]) == (409, [name])
    assert (await either.put(f"/v1/test-sets/{name}", content=body + b" ")).status_code == 422
    not_tests = hashlib.sha256(b"{}").hexdigest()
    assert (await either.put(f"/v1/test-sets/{not_tests}", content=b"{}")).status_code == 422
    assert (await either.put(f"/v1/test-sets/{name}", content=body)).status_code == 204
    await either.run(batch)
    assert verifier.test_sets == {name: body}


async def test_the_callers_own_rewards_give_the_groups_that_a_verifier_would(either):
    expected = by_prompt((await either.run(batch_of(8, "verified", seed=0)))[0])
    async with AsyncClient(str(either.base_url)) as client:
        result = await client.run(
            batch_of(8, task=EXTERNAL, seed=0),
            lambda asked: [r.text.endswith("{42}") for r in asked],
        )
    for group in result.groups:
        wanted = expected[group.prompt_id]["rollouts"]
        assert [(r.token_ids, r.advantage) for r in group.rollouts] == [
            (r["token_ids"], r["advantage"]) for r in wanted
        ]


async def test_a_reward_is_asked_for_until_it_is_given_and_the_first_stands(either):
    async def asked(count):
        lines = either.lines()
        found = [await anext(lines) for _ in range(count)]
        await lines.aclose()
        return sorted((line["prompt_id"], line["index"]) for line in found)

    async def answer(*rewards, attempt=None):
        listed = [dict(zip(("prompt_id", "index", "reward"), r, strict=True)) for r in rewards]
        body = {"rewards": listed, "attempt": attempt}
        return (await either.post("/v1/batches/batch/rewards", json=body)).status_code

    await either.submit(batch_of(2, task=EXTERNAL, strategy=uniform(2)))
    assert await asked(4) == [("p0", 0), ("p0", 1), ("p1", 0), ("p1", 1)]
    assert await answer(("p0", 0, 7), ("p0", 2, 1)) == await answer(("nobody", 0, 1)) == 422
    assert await answer(("p0", 0, 7), attempt="earlier") == 410
    assert await answer(("p0", 0, 0.25), ("p0", 0, 7)) == 204
    await either.until(lambda progress: progress["rollouts"] == 1)
    assert await asked(3) == [("p0", 1), ("p1", 0), ("p1", 1)]
    assert await answer(("p0", 0, 7), ("p0", 1, -3), ("p1", 1, None)) == 204
    await either.until(lambda progress: progress["status"] == "completed")
    found = by_prompt((await either.read())[0])
    assert [rollout["reward"] for rollout in found["p0"]["rollouts"]] == [0.25, -3]
    assert found["p1"]["outcome"] == "error"
    assert await answer(("p1", 0, 1)) == 204


async def test_without_a_verifier_only_external_tasks_are_taken(start):
    api = await start(verifier=[])
    refusal, _ = await asyncio.gather(
        api.post("/v1/batches", json=batch_of(1)), api.submit(batch_of(1, "own", EXTERNAL))
    )
    assert refusal.status_code == 422 and "--verifier" in refusal.json()["detail"]
