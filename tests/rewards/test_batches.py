"""Parts and the judge through a real allocator and verifier, and the SDK."""

import contextlib
import random

import pytest

from tests.support.allocators import allocator, batch_of, by_prompt, uniform
from tests.support.mock_judge import opinion
from tests.support.simulated_engine import TASK, SimulatedEngine
from vigor_client import AsyncClient
from vigor_proto import Reward, VigorError

JUDGED = {"type": "judge", "rubric": "Is it good?"}
EXTERNAL = {"type": "external"}


def in_parts(**parts):
    return {"type": "parts", "parts": {name: {"task": task} for name, task in parts.items()}}


@pytest.fixture
async def api(verifier):
    async with (
        SimulatedEngine() as engine,
        allocator(engine=[engine.url], verifier=[verifier.server.url], vocab_size=50_000) as api,
    ):
        yield api


@pytest.fixture
async def client(api):
    async with contextlib.aclosing(AsyncClient(str(api.base_url))) as client:
        yield client


def rollouts_of(groups):
    return [
        rollout for _, group in sorted(by_prompt(groups).items()) for rollout in group["rollouts"]
    ]


async def test_shaping_reaches_the_rollouts_and_changes_no_allocation(api):
    length = {"type": "length", "max_tokens": 1024, "buffer": 1024}
    shaped_task = in_parts(correct=TASK, length=length, ends={"type": "custom", "name": "endings"})
    shaped_task["parts"]["ends"]["weight"] = 0
    plain, _ = await api.run(batch_of(8, "plain", seed=1))
    shaped, summary = await api.run(batch_of(8, "shaped", shaped_task, seed=1))
    plain, shaped = rollouts_of(plain), rollouts_of(shaped)
    assert [(r["index"], r["correct"]) for r in shaped] == [
        (r["index"], r["correct"]) for r in plain
    ]
    assert {r["correct"] for r in shaped} == {True, False}
    for rollout, unshaped in zip(shaped, plain, strict=True):
        tokens = len(rollout["token_ids"])
        assert unshaped["rewards"] == {"correct": unshaped["reward"]}
        assert rollout["reward"] == pytest.approx(unshaped["reward"] - tokens / 1024)
        assert (rollout["rewards"]["tokens"], rollout["detail"]) == (tokens, unshaped["detail"])
    assert summary["warnings"] == []


async def test_rollouts_that_were_cut_off_can_be_kept_out_of_the_loss(api):
    settings = {"sampling": {"max_tokens": 20}, "strategy": uniform(8), "mask_truncated": True}
    rollouts = rollouts_of((await api.run(batch_of(4, **settings)))[0])
    assert {(r["finish_reason"], r["train"]) for r in rollouts} == {
        ("stop", True),
        ("length", False),
    }
    assert not any(rollout["advantage"] for rollout in rollouts if not rollout["train"])


async def test_look_ahead_pays_for_no_guess(api, judge):
    def coin(request):
        return opinion(int(random.Random(request["messages"][1]["content"]).random() < 0.3))

    judge.answer, judge.delay_s = coin, 0.05
    batch = batch_of(48, task=JUDGED)
    _, summary = await api.run(batch)
    judge.delay_s = 0
    assert summary["discarded_rollouts"] > 0
    assert (await api.progress())["rollouts"] == summary["rollouts"] >= len(judge.requests)


async def test_more_judge_calls_wait_at_once_than_the_limit_on_computing_calls(api, judge):
    judge.quorum = 100
    batch = batch_of(100, task=JUDGED | {"rubric": "another"}, strategy=uniform(1))
    for number, prompt in enumerate(batch["prompts"]):
        prompt["task"] = JUDGED | {"reference": str(number)}
    assert (await api.run(batch))[1]["status"] == "completed"


async def test_an_outage_of_the_judge_is_waited_out(api, judge):
    judge.script += [(503, "restarting", {"Retry-After": "0"})] * 4
    judge.answer = lambda _: opinion(0.75, "nearly")
    task = JUDGED | {"rubric": "after an outage"}
    [group], _ = await api.run(batch_of(1, task=task, strategy=uniform(1)))
    assert [(r["reward"], r["detail"]) for r in group["rollouts"]] == [(0.75, "nearly")]


async def test_a_judge_that_is_never_readable_fails_the_batch(api, judge, monkeypatch):
    for module in ("grader", "functions"):
        monkeypatch.setattr(f"vigor_allocator.grading.{module}.RETRY_PAUSES_S", (0.01, 0.05, 0.05))
    judge.answer = lambda _: "Lovely."
    _, summary = await api.run(batch_of(2, task=JUDGED | {"rubric": "odd"}, strategy=uniform(1)))
    assert "the judge failed on 2 prompts" in summary["error"]
    assert "Lovely." in summary["error"]


@pytest.mark.parametrize(
    ("give", "correct"),
    [
        (lambda right: {"correct": right, "style": -0.25}, True),
        (lambda right: Reward(reward=right - 0.25, correct=bool(right), detail="mine"), True),
        (lambda right: right - 0.25, False),
    ],
)
async def test_the_callers_rewards_may_say_what_is_correct(client, give, correct):
    batch = batch_of(1, task=EXTERNAL, strategy=uniform(2), advantage={"name": "likelihood"})
    result = await client.run(batch, lambda asked: [give(each.index) for each in asked])
    found = [(r.reward, r.correct, r.advantage) for r in result.groups[0].rollouts]
    assert found == [(-0.25, False, 0), (0.75, correct, 2)]
    assert ["success_threshold (1)" in w for w in result.summary.warnings] == [True] * (not correct)


async def test_a_callers_bad_part_is_named(client):
    batch = batch_of(1, task=EXTERNAL, strategy=uniform(1))
    with pytest.raises(VigorError, match=r"prompt 'p0'.*rewards\.style"):
        await client.run(batch, lambda _: [{"style": "fine"}])


async def test_a_lone_function_that_never_reaches_the_threshold_is_named(api):
    task = {"type": "custom", "name": "as_told", "data": [0.98]}
    _, summary = await api.run(batch_of(2, task=task, strategy=uniform(1)))
    assert "the function as_told reached batch.success_threshold (1)" in summary["warnings"][0]
