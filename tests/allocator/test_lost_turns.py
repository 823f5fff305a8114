"""Turns that the journal loses, as Redis may in a failover."""

from tests.allocator.test_episodes import Service, agent_batch, only_group
from vigor_allocator.journal import memory


async def test_a_turn_that_was_lost_and_sampled_again_is_not_taken_for_the_old_one(
    api, monkeypatch
):
    async def lose(*_):
        return None

    service = Service(api)
    await api.submit(agent_batch(1))
    (episode,) = await service.take(1)
    with monkeypatch.context() as failover:
        failover.setattr(memory.MemoryJournal, "put_turn", lose)
        failover.setattr("vigor_allocator.episodes.turns.slot_seed", lambda *_: 5)
        old = await service.turn(episode, [1])
    after_old = await service.turn(episode, [2], old)
    new = await service.turn(episode, [1])
    assert new["token_ids"] != old["token_ids"]
    assert (await service.turn(episode, [2], new))["id"] != after_old["id"]
    await service.finish(episode, old, after_old, reward=1)
    assert (await only_group(api)).outcome == "error"
