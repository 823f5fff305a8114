"""A policy is never loaded into an engine that has come back with another model."""

import asyncio
import json

import pytest

from tests.pool.test_document import with_engine
from tests.pool.test_failed_loads import write
from tests.support.pools import Replica, eventually, stays_pending


def change_model(sim, how, tmp_path):
    if how == "name":
        sim.name, sim.launch_weights = "other", "/other"
    else:
        (tmp_path / "policy").unlink()
        sizes = {"hidden_size": 8} if how == "sizes" else {}
        (tmp_path / "policy").symlink_to(write(tmp_path / "second", **sizes))
    sim.relaunch()
    sim.calls.clear()


@pytest.fixture
async def linked(engine, tmp_path):
    """An engine that knows every model by one path, as Compose's does."""
    (tmp_path / "policy").symlink_to(write(tmp_path / "first"))
    return await engine(name=str(tmp_path / "policy"), weights=str(tmp_path / "policy"))


@pytest.mark.parametrize(("how", "asleep"), [("name", False), ("sizes", True), ("link", False)])
async def test_a_deployment_that_comes_back_with_another_model_serves_that(
    linked, replica, shared, tmp_path, how, asleep
):
    earlier = await replica(linked, **shared)
    await earlier.put(9, "/w/9", run="first")
    if asleep:
        await earlier.http.post("/v1/engines/sleep")
    await earlier.__aexit__()
    change_model(linked, how, tmp_path)
    allocator = await replica(linked, ready=False, **shared)
    await eventually(lambda: allocator.pool.view.state.policy.path is None or linked.calls, 20)
    assert not linked.calls
    assert (await allocator.generate())[0].policy_version == 0
    assert (await allocator.put(0, "/w/0", run="second")).status_code == 200


async def test_a_live_run_waits_for_an_engine_with_its_own_model(linked, replica, tmp_path):
    allocator = await replica(linked)
    await allocator.put(9, "/w/9", run="first")
    await allocator.http.put("/v1/lease", json={"run": "first"})
    change_model(linked, "name", tmp_path)
    await eventually(lambda: "another model" in (allocator.member(linked).reason or ""), 15)
    waiting = asyncio.create_task(allocator.generate())
    assert await stays_pending(waiting)
    waiting.cancel()
    assert (await allocator.put(10, "/w/10", run="first")).status_code == 422
    assert not linked.calls
    (listed,) = (await allocator.put(0, "/other/0", run="second")).json()["engines"]
    assert (listed["state"], listed["model"]) == ("ready", "other")


async def test_the_first_releases_policy_is_known_by_its_engines_model(engine, shared):
    sim = await engine(name="other", weights="/other")
    allocator = Replica(**shared)
    stored = json.dumps(with_engine(url=sim.url)).encode()
    assert await allocator.pool.view._store.swap("", "stored", 1, stored, None)
    async with allocator:
        await eventually(lambda: allocator.pool.view.state.policy.path is None or sim.calls, 20)
        assert (await allocator.generate())[0].policy_version == 0 and not sim.calls
