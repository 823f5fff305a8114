"""The pieces of interrupted rollouts outlive their batch's owner, and no longer than their use."""

from tests.support.allocators import allocator, batch_of, by_prompt, eventually, uniform
from vigor_allocator.redis_client import connect


def unpinned(name="batch", **settings):
    return batch_of(3, name, seed=0, pin_policy=False, **{"strategy": uniform(2)} | settings)


async def stored_pieces(shared):
    async with connect(shared["redis"]) as redis:
        names = await redis.hkeys(f"vigor:{{{shared['namespace']}}}:journal:batch:batch")
    return [name for name in names if name.startswith(b"s:")]


async def test_each_clean_stop_hands_over_the_tokens_so_far(start, flags, shared, engine):
    engine.tokens_while_held = 3
    async with allocator(**flags, **shared) as api:
        twin, _ = await api.run(unpinned("twin"))
    engine.gate.clear()
    for _ in range(2):
        async with allocator(**flags, **shared) as leaving:
            await leaving.submit(unpinned())
            await eventually(lambda: engine.running == 6)
    assert len(await stored_pieces(shared)) > 6
    engine.requests.clear()
    engine.gate.set()
    groups, _ = await (await start(**shared)).read()
    assert by_prompt(groups) == by_prompt(twin)
    assert max(len(request["prompt"]) for request in engine.requests) == 2 + 3 + 3
    assert not await stored_pieces(shared)


async def test_guesses_are_continued_too_and_leave_no_pieces_behind(start, shared, engine):
    api = await start(**shared)
    engine.gate.clear()
    await api.submit(unpinned(strategy={"name": "vigor"}))
    await eventually(lambda: engine.running > 6)
    await api.put("/v1/policy", json={"version": 1, "path": "/w/1"})
    await eventually(lambda: stored_pieces(shared))
    engine.gate.set()
    groups, summary = await api.read()
    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    assert sum(len(rollout["spans"]) == 2 for rollout in rollouts) > 6
    assert summary["status"] == "completed" and not await stored_pieces(shared)
