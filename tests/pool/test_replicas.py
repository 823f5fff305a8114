"""Replicas that share a pool through a real Redis, and die or stall at bad moments."""

import asyncio
import contextlib

import pytest
from redis.asyncio import Redis

from tests.support.pools import Replica, canary_for, eventually, prompt, stays_pending
from tests.support.processes import redis_server
from vigor_allocator.pool.shared.store import StoreUnavailable


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setenv("VIGOR_LEASE_S", "2")


def cut_off(replica):
    """As if its process were stopped: it neither renews its lease nor gives it up."""
    store, healed = replica.pool.view._store, asyncio.Event()
    run = store._run

    async def held(*arguments):
        if not healed.is_set():
            raise StoreUnavailable("cut off")
        return await run(*arguments)

    store._run = held
    return healed.set


async def test_the_pool_and_policy_are_shared_by_namespace_and_survive(engine, replica, shared):
    sim = await engine()
    async with Replica(sim, **shared) as first, Replica(**shared) as second:
        assert (await second.put(5, "/w/5", run="r")).status_code == 200
        assert (await first.generate())[0].policy_version == 5
    stranger = await replica(redis_url=shared["redis_url"], namespace=shared["namespace"] + "2")
    assert (await stranger.http.get("/v1/policy")).json()["engines"] == []
    restarted = await replica(**shared)
    assert (await restarted.put(4, "/w/4", run="r")).status_code == 409
    sim.relaunch()
    assert (await restarted.generate())[0].policy_version == 5 and sim.weights == "/w/5"


async def test_a_push_drains_every_replica_and_is_made_once(engine, replica, shared):
    sim = await engine()
    leader, other = await replica(sim, **shared), await replica(sim, **shared)
    sim.gate.clear()
    sim.broken_routes["/abort_requests"] = 404
    batch = asyncio.create_task(other.generate(pin_policy=False))
    await eventually(lambda: sim.running)
    put = asyncio.create_task(leader.put(1, "/w/1"))
    await other.sees("updating", sim)
    assert await stays_pending(put) and not sim.calls
    sim.gate.set()
    assert (await batch)[0].policy_version == 0
    assert (await put).status_code == 200 and sim.counts["/collective_rpc"] == 1


async def test_a_pin_outlives_its_owner_and_lets_the_next_one_in(engine, replica, shared):
    sim = await engine()
    async with Replica(sim, **shared) as owner:
        await owner.open("batch")
    heir = await replica(sim, **shared)
    put = asyncio.create_task(heir.put(1, "/w/1"))
    await eventually(lambda: heir.pool.view.state.operation)
    assert await stays_pending(put)
    session = await heir.open("batch", version=0)
    assert (await session.start(await session.prepare(prompt(1)), 0)).policy_version == 0
    await heir.pool.unpin("batch")
    assert (await put).status_code == 200


@pytest.mark.parametrize("step", ["/collective_rpc", "/resume"])
async def test_another_replica_finishes_a_push(engine, replica, shared, short_leases, step):
    sims = [await engine(), await engine()]
    async with Replica(*sims, **shared) as leader:
        other = await replica(*sims, **shared)
        sims[1].broken_routes[step] = "hang"
        put = asyncio.create_task(other.put(1, "/w/1", canary=canary_for("/w/1")))
        await eventually(lambda: sims[1].counts[step])
        cut_off(leader)
    sims[1].broken_routes.clear()
    assert [each["state"] for each in (await put).json()["engines"]] == ["ready", "ready"]
    assert {sample.policy_version for sample in await other.generate(4)} == {1}
    assert {request["weights"] for sim in sims for request in sim.requests} == {"/w/1"}


async def test_a_stalled_leader_that_wakes_touches_no_engine(engine, replica, shared, short_leases):
    sim = await engine()
    leader, other = await replica(sim, **shared), await replica(sim, **shared)
    sim.broken_routes["/pause"] = "hang"
    put = asyncio.create_task(other.put(1, "/w/1"))
    await eventually(lambda: sim.counts["/pause"])
    heal = cut_off(leader)
    await eventually(lambda: sim.counts["/pause"] == 2)
    sim.broken_routes.clear()
    await put
    await other.put(2, "/w/2")
    heal()
    assert (await leader.generate())[0].policy_version == 2
    assert (sim.counts["/collective_rpc"], sim.weights) == (2, "/w/2")


async def test_a_leader_that_stalled_just_before_its_load_does_not_send_it(
    engine, replica, shared, short_leases
):
    sim = await engine()
    leader, other = await replica(sim, **shared), await replica(sim, **shared)
    sim.broken_routes["/pause"] = "hang"
    put = asyncio.create_task(other.put(1, "/w/1"))
    await eventually(lambda: sim.counts["/pause"])
    # The last question before a load is which adapters the engine has.
    sim.broken_routes, asked = {"/v1/models": "hang"}, sim.counts["/v1/models"]
    await eventually(lambda: sim.counts["/v1/models"] > asked)
    cut_off(leader)
    await eventually(lambda: other.pool.view.term)
    sim.broken_routes.clear()
    assert (await put).status_code == 200
    assert sim.counts["/collective_rpc"] == 1


async def test_a_stalled_replica_keeps_nothing_from_before_a_reload(
    engine, replica, shared, short_leases
):
    sim = await engine()
    leader, other = await replica(sim, **shared), await replica(sim, **shared)
    await leader.put(3, "/w/3")
    expected = await other.generate(min_policy_version=3)
    # Its request is served by launch weights, and the label is right again before it can ask.
    sim.gate.clear()
    sim.weights = "launch"
    batch = asyncio.create_task(other.generate())
    await eventually(lambda: sim.running)
    heal = cut_off(other)
    sim.relaunch()
    await eventually(lambda: sim.label == "3")
    sim.gate.set()
    assert await stays_pending(batch)
    heal()
    assert await batch == expected


async def test_the_policy_outlives_a_redis_that_loses_its_data(engine, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        redis, sim = stack.enter_context(redis_server(tmp_path)), await engine()
        allocator = await stack.enter_async_context(Replica(sim, redis_url=redis.url))
        await allocator.put(5, "/w/5", run="r")
        redis.kill()
        assert (await allocator.put(6, "/w/6")).status_code == 503
        assert "Redis" in allocator.pool.why_unready()
        redis.start()
        await eventually(lambda: allocator.pool.why_unready() is None)
        assert (await allocator.generate())[0].policy_version == 5
        newcomer = await stack.enter_async_context(Replica(redis_url=redis.url))
        assert (await newcomer.put(4, "/w/4")).status_code == 409


async def test_the_engines_of_an_old_deployments_flags_leave(engine, replica, shared):
    old, new = await engine(), await engine()
    async with Replica(old, **shared) as before:
        await before.sees("ready", old)
    after = await replica(new, **shared)
    await eventually(lambda: after.member(old) is None)


async def test_state_from_a_newer_version_is_refused(replica, shared):
    allocator = await replica(**shared)
    async with Redis.from_url(shared["redis_url"]) as redis:
        newer = {"revision": "x", "document": '{"format": 3}'}
        await redis.hset(f"vigor:{{{shared['namespace']}}}:pool", mapping=newer)
    assert "newer vigor" in (await allocator.http.get("/v1/policy")).json()["detail"]
