"""Two runs on one allocator: whose weights serve a batch, and who may take the pool."""

import asyncio
import secrets

import httpx
import pytest

from tests.support.allocators import allocator as served_allocator
from tests.support.pools import eventually, stays_pending
from tests.support.processes import vigor_server, wait_until
from tests.support.simulated_engine import SimulatedEngine
from vigor_allocator.pool import runs
from vigor_allocator.pool.types import PoolError
from vigor_client import AllocatorError, AsyncClient, BatchFailed, Client
from vigor_client._connection import Connection

BATCH = {
    "prompts": [{"id": "p", "token_ids": [1, 2], "task": {"type": "external"}}],
    "strategy": {"name": "uniform", "rollouts": 2},
}


@pytest.fixture(scope="module")
def served():
    with (
        SimulatedEngine().in_thread() as engine,
        vigor_server("allocator", "--engine", engine.url) as allocator,
    ):
        yield allocator, engine


@pytest.fixture
def clients(served):
    with Client(served[0].url) as first, Client(served[0].url) as second:
        yield first, second


def weights_behind(client, engine):
    engine.requests.clear()
    client.run(BATCH, rewards=lambda asked: [1.0] * len(asked))
    return {request["weights"] for request in engine.requests}


def name():
    return f"team/{secrets.token_hex(4)} #1"


def test_a_displaced_run_gets_no_rollouts_and_cannot_go_on(served, clients):
    (first, second), engine, a, b = clients, served[1], name(), name()
    first.set_policy({"version": 3, "run": a, "path": "/a/3"})
    assert weights_behind(first, engine) == {"/a/3"}
    second.set_policy({"version": 3, "run": b, "path": "/b/3"})
    with pytest.raises(BatchFailed, match=f"for the run '{a}', but the run '{b}' holds the pool"):
        weights_behind(first, engine)
    assert not engine.requests
    for named in ({"run": a}, {}):
        with pytest.raises(AllocatorError, match=f"409: run: '{a}' was displaced by the run '{b}'"):
            first.set_policy({"version": 4, "path": "/a/4", **named})
    assert weights_behind(second, engine) == {"/b/3"}


def test_a_run_begins_only_once_the_live_one_has_ended(clients):
    (first, second), a = clients, name()
    first.set_policy({"version": 0, "run": a, "path": "/a/0"})
    wait_until(lambda: second.policy().run_status == "live", "the first renewal")
    for run in (name(), a):
        with pytest.raises(AllocatorError, match=f"'{a}' is alive"):
            second.begin_run(run)
    first.end_run()
    wait_until(lambda: second.policy().run_status == "ended", "the release", timeout=15)
    second.begin_run(b := name())
    assert second.set_policy({"version": 0, "path": "/b/0"}).run == b
    second.end_run()
    first.begin_run(a)
    assert first.set_policy({"version": 1, "path": "/a/1"}).run == a


async def test_the_wait_for_a_dead_runs_lease_is_not_taken_for_silence(monkeypatch):
    monkeypatch.setattr(runs, "LEASE_S", 3.5)
    async with served_allocator() as api:
        await api.put("/v1/lease", json={"run": "killed"})
        async with AsyncClient(str(api.base_url), patience_s=0, silence_s=3) as client:
            await client.begin_run("next")
            assert (await api.put("/v1/lease", json={"run": "killed"})).status_code == 409


async def test_a_beginning_whose_answer_was_lost_can_be_sent_again(monkeypatch):
    call = Connection.call

    async def call_twice(*arguments, **options):
        await call(*arguments, **options)
        return await call(*arguments, **options)

    monkeypatch.setattr(Connection, "call", call_twice)
    async with (
        served_allocator() as api,
        AsyncClient(str(api.base_url)) as client,
        asyncio.timeout(15),
    ):
        await client.begin_run("once")


async def test_a_caller_that_gave_up_waiting_takes_no_lease():
    async with served_allocator() as api, asyncio.timeout(15):
        await api.put("/v1/lease", json={"run": "first"})
        with pytest.raises(httpx.ReadTimeout):
            await api.put("/v1/lease", json={"run": "gone"}, timeout=0.3)
        await asyncio.sleep(0.1)
        await api.delete("/v1/lease?run=first")
        assert (await api.put("/v1/lease", json={"run": "next"})).status_code == 204


@pytest.mark.parametrize("files", [{"adapter": "/a"}, {}])
def test_a_run_keeps_its_name_when_only_the_allocator_restarts(served, clients, files):
    (allocator, _), client, run = served, clients[0], name()
    client.set_policy({"version": 3, "run": run, **files})
    allocator.kill()
    allocator.start()
    (group,) = client.run(BATCH, rewards=lambda asked: [1.0] * len(asked)).groups
    assert (group.rollouts[0].policy_version, client.policy().run) == (3, run)


async def lease(allocator, run, **fields):
    return await allocator.http.put("/v1/lease", json={"run": run, **fields})


async def test_a_dead_runs_lease_lapses_and_its_owner_need_not_wait(engine, replica, monkeypatch):
    allocator = await replica(await engine())
    await lease(allocator, "first", owner="folder")
    monkeypatch.setattr(runs, "LEASE_S", 0.5)
    async with asyncio.timeout(15):
        assert (await lease(allocator, "resumed", owner="folder")).status_code == 204
        assert (await lease(allocator, "next")).status_code == 204
    assert (await allocator.put(0, "/next", run="next")).status_code == 200
    # Had it only been frozen, it could not come back.
    assert (await lease(allocator, "resumed")).status_code == 409
    assert (await allocator.put(0, "/resumed", run="resumed")).status_code == 409


async def test_an_update_with_no_run_cannot_pass_for_a_live_runs(engine, replica):
    allocator = await replica(sim := await engine())
    assert (await allocator.put(1, "/1", run="r")).json()["run_status"] == "unknown"
    assert (await allocator.put(2, "/2")).status_code == 200
    await lease(allocator, "r")
    assert ((await allocator.put(3, "/3")).status_code, sim.weights) == (409, "/2")


async def test_a_name_may_start_again_and_a_failed_takeover_displaces_nobody(engine, replica):
    allocator = await replica(sim := await engine("sglang"))
    await allocator.put(5, "/a/5", run="a")
    assert (await allocator.put(0, "/missing", run="b")).status_code == 422
    assert (await lease(allocator, "a")).status_code == 204
    assert (await allocator.put(6, "/a/6", run="a")).status_code == 200
    await allocator.put(0, "/b/0", run="b")
    for version in (0, 7):
        assert (await allocator.put(version, f"/a/{version}", run="a")).status_code == 200
    assert sim.weights == "/a/7"


async def test_a_batch_waits_for_its_run_while_no_other_has_the_pool(engine, replica):
    allocator = await replica(sim := await engine())
    ours, theirs = (asyncio.create_task(allocator.generate(run=run)) for run in "ab")
    assert await stays_pending(ours, theirs)
    await allocator.put(0, "/a/0", run="a")
    await ours
    with pytest.raises(PoolError, match="the run 'a' holds the pool"):
        await theirs
    assert [request["weights"] for request in sim.requests] == ["/a/0"]


async def test_no_batch_of_a_run_starts_while_another_run_takes_over(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    await allocator.put(1, "/a/1", run="a")
    sim.gate.clear()
    running = asyncio.create_task(allocator.generate(pin_policy=False))
    await eventually(lambda: sim.running)
    sim.broken_routes["/collective_rpc"] = "hang"
    takeover = asyncio.create_task(allocator.put(1, "/b/1", run="b"))
    await eventually(lambda: allocator.batches.cancellations)
    late = asyncio.create_task(allocator.generate(run="a", pin_policy=False))
    assert await stays_pending(late)
    sim.gate.set()
    sim.broken_routes.clear()
    await asyncio.gather(takeover, running)
    with pytest.raises(PoolError, match="the run 'b' holds the pool"):
        await late
