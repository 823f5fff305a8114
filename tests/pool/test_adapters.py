"""A policy that is a LoRA adapter on base weights, through everything that the pool does."""

import asyncio

import pytest

from tests.support.pools import Replica, canary_for, eventually, prompt
from tests.support.simulated_engine import LAUNCH_WEIGHTS

LOADS = ("/collective_rpc", "/update_weights_from_disk")


def put(allocator, version, base="/base", adapter=None, **fields):
    adapter = adapter or f"/a/{version}"
    canary = canary_for(f"{base or LAUNCH_WEIGHTS} + {adapter}")
    return allocator.put(version, base, **{"adapter": adapter, "canary": canary} | fields)


async def served(allocator, *sims):
    for sim in sims:
        sim.requests.clear()
    await allocator.generate(4 * len(sims))
    assert all(sim.requests and not sim.counts["stale_cache_hits"] for sim in sims)
    (weights,) = {request["weights"] for sim in sims for request in sim.requests}
    return weights


def base_loads(sim):
    return sum(sim.counts[route] for route in LOADS)


@pytest.mark.parametrize("base", ["/base", None])
async def test_each_version_loads_only_its_adapter(engine, replica, dialect, base):
    sim = await engine(dialect)
    allocator = await replica(sim)
    sim.loras["someone else's"] = "/theirs"
    for version in (1, 2, 3):
        assert (await put(allocator, version, base)).json()["adapter"] == f"/a/{version}"
        assert await served(allocator, sim) == f"{base or LAUNCH_WEIGHTS} + /a/{version}"
    assert list(sim.loras.values()) == ["/theirs", "/a/3"]
    assert base_loads(sim) == (1 if base else 0)
    assert (await put(allocator, 3, base, "/a/other")).status_code == 409


@pytest.mark.parametrize("base", ["/base", None])
async def test_engines_that_join_or_restart_get_both(engine, replica, dialect, base):
    first, second = await engine(dialect), await engine(dialect)
    allocator = await replica(first)
    await put(allocator, 1, base)
    await allocator.http.post("/v1/engines", json={"url": second.url})
    first.relaunch()
    await eventually(lambda: first.label == "1")
    await allocator.sees("ready", first, second)
    assert await served(allocator, first, second) == f"{base or LAUNCH_WEIGHTS} + /a/1"


async def test_a_lost_adapter_fails_no_batch(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    await put(allocator, 1)
    sim.faults.append("hang")  # With a request open, the next are sent without a check.
    session = await allocator.open("open", pin_policy=False)
    session.start(await session.prepare(prompt(9)), 0)
    await eventually(lambda: sim.running)
    sim.relaunch()
    assert await served(allocator, sim) == "/base + /a/1"
    session.close()


@pytest.mark.parametrize("forgets", [False, True])
async def test_an_adapter_outlasts_sleep(engine, replica, dialect, forgets):
    sim = await engine(dialect)
    sim.forgets_asleep = forgets
    allocator = await replica(sim)
    await put(allocator, 1)
    await allocator.http.post("/v1/engines/sleep")
    await allocator.http.post("/v1/engines/wake")
    assert await served(allocator, sim) == "/base + /a/1"
    assert base_loads(sim) == 1 + forgets


@pytest.mark.parametrize("fault", [{"adapter": "/a/missing"}, {"canary": canary_for("/other")}])
async def test_a_bad_adapter_is_rolled_back(engine, replica, dialect, fault):
    sim = await engine(dialect)
    allocator = await replica(sim)
    await put(allocator, 1)
    assert (await put(allocator, 2, **fault)).status_code == 422
    assert await served(allocator, sim) == "/base + /a/1"
    assert (len(sim.loras), base_loads(sim)) == (1, 1)


async def test_runs_with_and_without_adapters_follow_each_other(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    await put(allocator, 5, run="a")
    await allocator.put(0, "/full", run="b")
    assert (await served(allocator, sim), sim.loras) == ("/full", {})
    await put(allocator, 0, None, run="c")
    assert await served(allocator, sim) == f"{LAUNCH_WEIGHTS} + /a/0"
    await allocator.put(1, run="c")
    assert sim.loras == {}
    sim.weights = "the caller's"
    assert (await put(allocator, 2, None, run="c")).status_code == 200


async def test_an_engine_without_lora_is_told_its_flags_and_goes_on(engine, replica, dialect):
    sim = await engine(dialect)
    sim.broken_routes = {"/v1/load_lora_adapter": 404, "/load_lora_adapter": 400}
    allocator = await replica(sim)
    refusal = await put(allocator, 1)
    assert refusal.status_code == 422 and "--enable-lora" in refusal.json()["detail"]
    assert await served(allocator, sim) == LAUNCH_WEIGHTS


async def test_an_allocator_with_no_record_serves_the_adapter_it_finds(engine, replica, dialect):
    sim = await engine(dialect)
    async with Replica(sim) as earlier:
        await put(earlier, 4)
    allocator = await replica(sim)
    assert await served(allocator, sim) == "/base + /a/4"
    await put(allocator, 5, None)
    assert await served(allocator, sim) == f"{LAUNCH_WEIGHTS} + /a/5"


@pytest.mark.parametrize("step", ["/v1/load_lora_adapter", "/resume"])
async def test_another_replica_finishes_the_push(engine, replica, shared, monkeypatch, step):
    monkeypatch.setenv("VIGOR_LEASE_S", "2")
    sim = await engine()
    async with Replica(sim, **shared) as leader:
        await put(leader, 1)
        other = await replica(sim, **shared)
        sim.counts.clear()
        sim.broken_routes[step] = "hang"
        pushing = asyncio.create_task(put(other, 2))
        await eventually(lambda: sim.counts[step])
    sim.broken_routes.clear()
    assert (await pushing).status_code == 200
    assert (await served(other, sim), len(sim.loras)) == ("/base + /a/2", 1)


async def test_an_adapter_cannot_be_broadcast(engine, replica):
    group = {"name": "g", "address": "127.0.0.1", "port": 1, "engines": ["e"]}
    buckets = [[{"name": "w", "dtype": "bfloat16", "shape": [1]}]]
    allocator = await replica(await engine())
    refusal = await put(allocator, 1, broadcast={"groups": [group], "buckets": buckets})
    assert refusal.status_code == 422 and "cannot be broadcast" in refusal.text


async def test_sglang_is_not_given_an_adapter_that_it_would_misread(engine, replica, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"use_rslora": true, "rank_pattern": {}}')
    allocator = await replica(await engine("sglang"), await engine())
    engines = (await put(allocator, 1, adapter=str(tmp_path))).json()["engines"]
    assert [each["state"] for each in engines] == ["out", "ready"]
    assert "it sets use_rslora;" in engines[0]["reason"]
