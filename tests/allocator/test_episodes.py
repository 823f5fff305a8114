"""The allocator's side of episodes. The tests play the agents service by hand."""

import asyncio
import contextlib

import pytest

from tests.support.allocators import allocator, eventually, uniform
from tests.support.simulated_engine import TASK
from vigor_allocator.journal import episodes, memory_episodes, redis
from vigor_proto import Group

TOKENIZER = {"text": "ab", "token_ids": [97, 98]}


def agent_batch(rollouts=2, task=None, prompts=1, side_effects=True, **settings):
    agent = {"name": "a", "data": {"level": 3}, "side_effects": side_effects}
    prompt = {"text": "Play.", "agent": agent, "task": task or {"type": "episode"}}
    listed = [{"id": f"p{number}", **prompt} for number in range(prompts)]
    return {"id": "batch", "prompts": listed, "strategy": uniform(rollouts), **settings}


class Service:
    def __init__(self, api):
        self.api = api

    async def claim(self, free=64, held=(), **changes):
        held = [{"id": each["id"], "attempt": each["attempt"]} for each in held]
        body = {"agent": "a", "tokenizer": TOKENIZER, "free": free, "held": held, "wait_s": 0.2}
        return await self.api.post("/v1/episodes/claim", json=body | changes)

    async def take(self, count):
        taken = []

        async def has_enough():
            taken.extend((await self.claim(count - len(taken), taken)).json()["episodes"])
            return len(taken) == count

        await eventually(has_enough)
        return taken

    async def post(self, episode, route, **body):
        body = {"attempt": episode["attempt"], **body}
        return await self.api.post(f"/v1/episodes/{episode['id']}/{route}", json=body)

    async def turn(self, episode, context, parent=None, **options):
        parent = parent and parent["id"]
        reply = await self.post(episode, "turns", context_ids=context, parent=parent, **options)
        return reply.raise_for_status().json()

    async def finish(self, episode, *turns, **result):
        turns = turns or [await self.turn(episode, [1])]
        reply = await self.post(episode, "result", turns=[each["id"] for each in turns], **result)
        reply.raise_for_status()


async def only_group(api):
    (group,), _ = await api.read()
    return Group.model_validate(group)


async def test_an_episode_with_branches_becomes_one_rollout(either, engine):
    service = Service(either)
    await either.submit(agent_batch())
    first, second = await service.take(2)
    assert first["messages"] == [{"role": "user", "content": "Play."}]
    assert (first["data"], first["needs_reward"]) == ({"level": 3}, True)
    assert first["seed"] == second["seed"]

    root = await service.turn(first, [1, 2])
    left = await service.turn(first, [3], root)
    right = await service.turn(first, [3], root, repeat=1, max_tokens=2)
    assert await service.turn(first, [3], root) == left != right
    assert len(right["token_ids"]) <= 2
    await service.turn(first, [9])  # The agent never saw this one.
    await service.finish(first, root, left, right, reward={"correct": 1, "style": 0.5})
    await service.post(first, "result", turns=[root["id"]], reward=7)
    await service.finish(second, reward=0)

    group = await only_group(either)
    won, lost = group.rollouts
    assert (won.reward, won.correct, won.end, lost.correct) == (1.5, True, "done", False)
    assert won.advantage == -lost.advantage > 0
    assert [turn.parent for turn in won.turns] == [None, 0, 0]
    shared = [1, 2, *root["token_ids"], 3]
    rows = won.sequences(group.prompt_token_ids)
    assert [row.token_ids.tolist() for row in rows] == [
        shared + each["token_ids"] for each in (left, right)
    ]
    trained = [[t for t, on in zip(r.token_ids, r.loss_mask, strict=True) if on] for r in rows]
    assert trained == [root["token_ids"] + left["token_ids"], right["token_ids"]]
    assert won.sampled_length == sum(map(len, trained))


async def test_the_rows_task_grades_a_text_and_an_agents_number_overrides_it(api):
    service = Service(api)
    await api.submit(agent_batch(3, TASK))
    right, wrong, scored = await service.take(3)
    await service.finish(right, text="\\boxed{42}")
    await service.finish(wrong, text="\\boxed{7}")
    await service.finish(scored, text="\\boxed{42}", reward=0.25)
    assert [rollout.reward for rollout in (await only_group(api)).rollouts] == [1, 0, 0.25]


@pytest.mark.parametrize(
    ("settings", "rewards"), [({}, [-1, -1, -1, 0.5]), ({"truncated_reward": -2}, [-1, -2, -2, -2])]
)
async def test_stalling_never_beats_losing(api, settings, rewards):
    service = Service(api)
    await api.submit(agent_batch(4, **settings))
    loser, silent, empty_handed, halfway = await service.take(4)
    await service.finish(loser, reward=-1)
    await service.finish(silent, end="timeout", finish_reason="length")
    await service.finish(empty_handed, end="max_turns", finish_reason="length", reward=0)
    await service.finish(halfway, end="max_turns", finish_reason="length", reward=0.5)
    rollouts = (await only_group(api)).rollouts
    assert [rollout.reward for rollout in rollouts] == rewards
    assert rollouts[1].advantage <= rollouts[0].advantage


async def test_an_outage_is_tried_again_on_the_same_turns_and_then_spoils_only_its_prompt(
    either, monkeypatch
):
    for module in (episodes, memory_episodes, redis):
        monkeypatch.setattr(module, "RETRY_PAUSES_S", (0.01, 0.01))
    service = Service(either)
    await either.submit(agent_batch(1, prompts=2))
    failing, sound = await service.take(2)
    await service.finish(sound, reward=1)
    turn = await service.turn(failing, [1])
    for _ in range(2):
        await service.finish(failing, turn, error="no database", retry=True)
        earlier, (failing,) = failing, await service.take(1)
        assert await service.turn(failing, [1]) == turn
        assert (await service.post(earlier, "turns", context_ids=[1])).status_code == 409
        assert (await service.claim(0, [earlier, failing])).json()["lost"] == [
            {"id": earlier["id"], "attempt": earlier["attempt"]}
        ]
    await service.finish(failing, turn, error="no database", retry=True)
    groups, _ = await either.read()
    outcomes = {group["prompt_id"]: (group["outcome"], group["error"]) for group in groups}
    assert outcomes == {"p0": ("error", "the agent 'a': no database"), "p1": ("kept", None)}


@pytest.mark.parametrize("on_redis", [False, True])
async def test_a_silent_services_episode_goes_to_another(start, shared, on_redis):
    api = await start(episode_lease_s=3, **shared if on_redis else {})
    service = Service(api)
    await api.submit(agent_batch(1))
    (first,) = await service.take(1)
    (second,) = await service.take(1)
    assert (second["id"], second["attempt"]) == (first["id"], first["attempt"] + 1)
    assert (await service.post(first, "result", reward=1)).status_code == 409


async def test_an_episode_goes_on_when_its_batchs_owner_stops(flags, start, shared):
    heir = await start(**shared)
    async with allocator(**flags | shared) as owner:
        await owner.submit(agent_batch())
        early, late = await Service(owner).take(2)
        await Service(owner).finish(early, reward=1)
        root = await Service(owner).turn(late, [1])
    service = Service(heir)
    await service.finish(late, root, await service.turn(late, [2], root), reward=0)
    assert [len(rollout.turns) for rollout in (await only_group(heir)).rollouts] == [1, 2]


@pytest.mark.parametrize("side_effects", [True, False])
async def test_look_ahead_starts_only_episodes_that_have_no_side_effects(either, side_effects):
    service = Service(either)
    await either.submit(
        agent_batch(prompts=8, side_effects=side_effects, strategy={"name": "vigor"})
    )
    straggler, *others = await service.take(16)
    for number, episode in enumerate(others):
        await service.finish(episode, reward=number % 2)
    await either.until(lambda progress: progress["rollouts"] == 15)
    if side_effects:
        assert (await service.claim(wait_s=0.5)).json()["episodes"] == []
    else:
        guess, *_ = await service.take(1)
        await either.delete("/v1/batches/batch")
        assert len((await service.claim(0, [straggler, guess])).json()["lost"]) == 2


async def test_parallel_branches_share_the_bytes_that_an_episode_may_store(either):
    service = Service(either)
    limits = {"episode": {"max_turns": 1, "max_tokens": 64}, "sampling": {"max_tokens": 4}}
    await either.submit(agent_batch(1, **limits))
    (episode,) = await service.take(1)
    # Each context takes 2,000 bytes, and these limits leave the episode 10,752.
    asked = [{"context_ids": [token] * 500} for token in range(1, 13)]
    replies = await asyncio.gather(*(service.post(episode, "turns", **each) for each in asked))
    kept = [each for each, reply in zip(asked, replies, strict=True) if reply.is_success]
    refused = [reply for reply in replies if not reply.is_success]
    assert 4 <= len(kept) <= 5
    assert all(r.status_code == 422 and "episode.max_tokens" in r.text for r in refused)
    assert (await service.post(episode, "turns", **kept[0])).is_success


async def test_what_cannot_be_served_is_refused_by_name(api, engine):
    service = Service(api)
    await api.submit(agent_batch(1))
    waiting = await api.until(lambda progress: progress["waiting_for"])
    assert "no agents service takes episodes of 'a'" in waiting["waiting_for"]
    other_model = await service.claim(tokenizer={"text": "ab", "token_ids": [5]})
    assert other_model.status_code == 422 and "same --model" in other_model.text

    (episode,) = await service.take(1)
    for body, status, cause in [
        ({"context_ids": [1] * engine.context_length}, 413, "too long"),
        ({"context_ids": [10**6]}, 422, "outside the vocabulary"),
        ({"context_ids": [1], "stop_token_ids": [10**6]}, 422, "outside the vocabulary"),
        ({"context_ids": [1], "parent": "nobody"}, 422, "no turn 'nobody'"),
    ]:
        reply = await service.post(episode, "turns", **body)
        assert reply.status_code == status and cause in reply.text
    await service.finish(episode, {"id": "invented"}, reward=1)
    assert "never generated" in (await only_group(api)).error

    for prompt, cause in [
        ({"token_ids": [1], "agent": {"name": "a"}, "task": TASK}, "no token_ids"),
        ({"text": "Hi", "task": {"type": "episode"}}, "needs an agent"),
    ]:
        groups = []
        reply = await api.post("/v1/batches", json={"prompts": [{"id": "p", **prompt}]})
        with contextlib.suppress(KeyError):
            groups, _ = await api.read(reply.json()["id"])
        assert cause in reply.text + str(groups)


async def test_episodes_that_cannot_fit_the_journal_fail_early(start):
    service = Service(api := await start(max_journal_mb=1))
    await api.submit(agent_batch(200, sampling={"max_tokens": 4}))
    for episode in await service.take(8):
        turn = await service.post(episode, "turns", context_ids=[1] * 3000)
        if turn.is_success:
            await service.post(episode, "result", turns=[turn.json()["id"]], reward=1)
    assert "by its first" in (await api.until(lambda progress: progress["error"]))["error"]


async def test_a_turn_that_skips_its_look_up_is_still_checked_when_it_is_stored(start, shared):
    one, other = Service(await start(**shared)), Service(await start(**shared))
    await one.api.submit(agent_batch())
    episode, ended = await one.take(2)
    root = await one.turn(episode, [1])
    elsewhere = await other.turn(episode, [2], root)
    assert await one.turn(episode, [2], root) == elsewhere

    await other.finish(ended, last := await one.turn(ended, [1]), reward=0)
    assert (await one.post(ended, "turns", context_ids=[2], parent=last["id"])).status_code == 409
