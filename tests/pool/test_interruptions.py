"""An update in the middle of unpinned rollouts: they go on from their tokens."""

import asyncio

import pytest

from tests.support import simulated_model as model
from tests.support.pools import Replica, canary_for, eventually, prompt, stays_pending
from tests.support.simulated_engine import LAUNCH_WEIGHTS
from vigor_allocator.pool.shared.state import engine_id
from vigor_allocator.pool.types import Priority

LONG = {"median_tokens": 40, "sigma": 0.1, "seeds_by_weights": False}
ABORT = {"vllm": "/abort_requests", "sglang": "/abort_request"}


def weights_of(version):
    return f"/w/{version}" if version else LAUNCH_WEIGHTS


def outline(trajectory):
    return [(len(span.token_ids), span.policy_version) for span in trajectory.spans]


def said(trajectory):
    return trajectory.token_ids, trajectory.text, trajectory.finish_reason


async def hold(allocator, *sims, count=1, priority=None, **settings):
    """Unpinned rollouts that are held open on the engines, and what they say if left alone."""
    session = await allocator.open(pin_policy=False, **settings)
    prompts = [await session.prepare(prompt(1, 2, n)) for n in range(count)]
    twins = await asyncio.gather(*(session.start(each, 7) for each in prompts))
    for sim in sims:
        sim.gate.clear()
        sim.requests.clear()
    running = [session.start(each, 7, priority) for each in prompts]
    await eventually(lambda: sum(sim.running for sim in sims) == count)
    return asyncio.gather(*running), twins


@pytest.mark.parametrize("max_tokens", [1024, 20])
async def test_each_push_adds_a_span_and_changes_no_token(engine, replica, dialect, max_tokens):
    sim = await engine(dialect, **LONG)
    allocator = await replica(sim)
    running, [twin] = await hold(allocator, sim, sampling={"max_tokens": max_tokens})
    for version in (1, 2):
        path = weights_of(version)
        assert (await allocator.put(version, path, canary=canary_for(path))).status_code == 200
        await eventually(lambda: sim.running)
    sim.gate.set()
    [rollout] = await running
    assert said(rollout) == said(twin)
    assert outline(rollout) == [(5, 0), (5, 1), (twin.length - 10, 2)]
    assert model.mislabelled_tokens(rollout, weights_of) == 0
    asked = [request.get("sampling_params", request) for request in sim.requests]
    assert len({each.get("seed", each.get("sampling_seed")) for each in asked}) == 3
    assert not sim.counts["stale_cache_hits"] and allocator.metric("interruptions_total") == 2


@pytest.mark.parametrize("way", ["adapter", "declared", "broadcast", "sleep", "bad path"])
async def test_every_kind_of_update_keeps_the_tokens(engine, replica, dialect, way):
    sim = await engine(dialect, **LONG)
    allocator = await replica(sim)
    running, [twin] = await hold(allocator, sim)
    if way == "sleep":
        assert (await allocator.http.post("/v1/engines/sleep")).status_code == 200
        await allocator.http.post("/v1/engines/wake")
    else:
        group = {"name": "g", "address": "127.0.0.1", "port": 1, "engines": [engine_id(sim.url)]}
        buckets = [[{"name": "w", "dtype": "float32", "shape": [1]}]]
        fields = {
            "adapter": {"adapter": "/a/1"},
            "broadcast": {"broadcast": {"groups": [group], "buckets": buckets}},
            "bad path": {"path": "/w/missing"},
        }
        await allocator.put(1, **fields.get(way, {}))
    sim.gate.set()
    [rollout] = await running
    assert said(rollout) == said(twin) and sim.counts["aborts"] == 1
    is_new = way not in ("sleep", "bad path")
    assert outline(rollout) == ([(5, 0), (twin.length - 5, 1)] if is_new else [(twin.length, 0)])
    assert not sim.counts["fatal_requests"]


async def test_a_rollout_with_no_token_yet_starts_again_from_its_own_seed(engine, replica, dialect):
    sim = await engine(dialect, **LONG)
    sim.tokens_while_held = 0
    allocator = await replica(sim)
    running, [twin] = await hold(allocator, sim)
    await allocator.put(1, "/w/1")
    sim.gate.set()
    [rollout] = await running
    assert said(rollout) == said(twin) and outline(rollout) == [(twin.length, 1)]


async def test_the_pieces_never_make_a_prompt_that_sglang_would_refuse(engine, replica):
    sim = await engine("sglang", context_length=20, **LONG)
    sim.tokens_while_held = 13
    allocator = await replica(sim)
    running, [twin] = await hold(allocator, sim)
    await allocator.put(1, "/w/1")
    sim.gate.set()
    [rollout] = await running
    assert said(rollout) == said(twin) and outline(rollout) == [(10, 0), (5, 1)]


async def test_an_abort_that_overtakes_its_request_is_sent_again(engine, replica, dialect):
    sim = await engine(dialect, **LONG)
    allocator = await replica(sim)
    route = "/generate" if dialect == "sglang" else "/v1/completions"
    sim.broken_routes[route] = "hang"
    sim.gate.clear()
    running = asyncio.create_task(allocator.generate(pin_policy=False))
    await eventually(lambda: sim.counts[route])
    put = asyncio.create_task(allocator.put(1, "/w/1"))
    await eventually(lambda: sim.counts[ABORT[dialect]])
    sim.broken_routes.clear()
    await put
    sim.gate.set()
    assert outline((await running)[0])[0] == (5, 0)


@pytest.mark.parametrize("lacking", ["/abort_requests", "/detokenize"])
async def test_without_the_routes_a_push_waits_for_running_rollouts(engine, replica, lacking):
    sim = await engine(**LONG)
    sim.broken_routes[lacking] = 404
    allocator = await replica(sim)
    running, twins = await hold(allocator, sim)
    put = asyncio.create_task(allocator.put(1, "/w/1"))
    await allocator.sees("updating", sim)
    assert await stays_pending(put)
    sim.gate.set()
    assert await running == twins and (await put).status_code == 200


async def test_unpinned_rollouts_run_on_while_a_push_waits_for_a_pinned_batch(engine, replica):
    sim = await engine(**LONG)
    allocator = await replica(sim)
    evaluation = await allocator.open("evaluation")
    running, _ = await hold(allocator, sim, priority=Priority())
    put = asyncio.create_task(allocator.put(1, "/w/1"))
    pinned = evaluation.start(await evaluation.prepare(prompt(9)), 0)
    await eventually(lambda: sim.running == 2 and allocator.pool.view.state.operation)
    assert await stays_pending(put) and not sim.counts["aborts"]
    pinned.cancel()
    await allocator.pool.unpin("evaluation")
    await put
    sim.gate.set()
    assert outline((await running)[0])[0] == (5, 0)


@pytest.mark.parametrize("slow_one", [0, 1])
async def test_a_slow_engine_holds_up_no_rollout(engine, replica, shared, slow_one):
    sims = [await engine(**LONG), await engine(**LONG)]
    leader, other = await replica(*sims, **shared), await replica(*sims, **shared)
    await other.put(0, "/w/0")  # A run's first folder is tried on one engine alone.
    running, twins = await hold(other, *sims, count=6)
    slow, quick = sims[slow_one], sims[1 - slow_one]
    slow.broken_routes["/collective_rpc"] = "hang"
    put = asyncio.create_task(leader.put(1, "/w/1"))
    await eventually(lambda: quick.weights == "/w/1")
    quick.gate.set()
    rollouts = await running
    assert list(map(said, rollouts)) == list(map(said, twins))
    assert {(x.policy_version, x.newest_policy_version) for x in rollouts} == {(0, 1)}
    [fresh] = await other.generate(min_policy_version=1)
    assert fresh.policy_version == 1 and not put.done()
    slow.broken_routes.clear()
    assert [each["state"] for each in (await put).json()["engines"]] == ["ready"] * 2


async def test_an_engine_that_cannot_be_interrupted_holds_up_no_other(engine, replica):
    stubborn, quick = await engine(**LONG), await engine(**LONG)
    stubborn.broken_routes["/abort_requests"] = 404
    allocator = await replica(stubborn, quick)
    await allocator.put(1, "/w/1")
    running, _ = await hold(allocator, stubborn, quick, count=2)
    put = asyncio.create_task(allocator.put(2, "/w/2"))
    await eventually(lambda: quick.weights == "/w/2" and quick.running)
    assert (stubborn.weights, stubborn.running) == ("/w/1", 1)
    for sim in (stubborn, quick):
        sim.gate.set()
    assert sorted(x.newest_policy_version for x in await running) == [1, 2]
    assert (await put).status_code == 200 and stubborn.weights == "/w/2"


async def test_an_engine_that_is_slow_to_answer_holds_up_no_other(engine, replica):
    stalled, quick = await engine(), await engine()
    allocator = await replica(stalled, quick, engine_health_timeout_s=120)
    await allocator.put(1, "/w/1")
    stalled.broken_routes["/weight_info"] = "hang"
    put = asyncio.create_task(allocator.put(2, "/w/2"))
    assert (await allocator.generate(min_policy_version=2))[0].policy_version == 2
    stalled.broken_routes.clear()
    assert [(x["state"], x["version"]) for x in (await put).json()["engines"]] == [("ready", 2)] * 2


async def test_an_engine_that_dies_while_another_loads_stays_out(engine, replica):
    dying, slow = await engine(), await engine()
    allocator = await replica(dying, slow)
    await allocator.put(1, "/w/1")
    slow.broken_routes["/collective_rpc"] = "hang"
    put = asyncio.create_task(allocator.put(2, "/w/2"))
    await eventually(lambda: allocator.pool.view.state.policy.version == 2)
    await dying.stop()
    await allocator.sees("out", dying)
    slow.broken_routes.clear()
    assert [each["state"] for each in (await put).json()["engines"]] == ["out", "ready"]


async def test_a_new_leader_leaves_alone_the_engines_that_are_back(engine, replica, shared):
    quick, slow = await engine(**LONG), await engine(**LONG)
    async with Replica(quick, slow, **shared) as leader:
        heir = await replica(quick, slow, **shared)
        await leader.put(1, "/w/1")
        slow.broken_routes["/collective_rpc"] = "hang"
        put = asyncio.create_task(heir.put(2, "/w/2"))
        await eventually(lambda: heir.pool.view.state.policy.version == 2)
        running, twins = await hold(heir, quick)
    slow.broken_routes.clear()
    assert [each["version"] for each in (await put).json()["engines"]] == [2, 2]
    quick.gate.set()
    assert await running == twins and not quick.counts["aborts"]


async def test_the_first_engine_back_leaves_the_others_their_share(engine, replica, monkeypatch):
    monkeypatch.setattr("vigor_allocator.pool.dispatch._SHARES_KEPT_S", 60)
    sims = [await engine(**LONG), await engine(load_s=0.1, **LONG)]
    allocator = await replica(*sims)
    running, _ = await hold(allocator, *sims, count=40)
    await allocator.put(1, "/w/1")
    await eventually(lambda: sum(sim.running for sim in sims) == 40)
    assert min(sim.running for sim in sims) >= 15
    for sim in sims:
        sim.gate.set()
    await running


async def test_a_running_batch_gets_no_token_from_a_probe(engine, replica):
    sim = await engine(**LONG)
    allocator = await replica(sim)
    running, _ = await hold(allocator, sim)
    await allocator.put(0, "/w/probe", probe=True)
    sim.gate.set()
    assert await stays_pending(running)
    await allocator.put(1, "/w/1")
    assert model.mislabelled_tokens((await running)[0], weights_of) == 0


async def test_a_removed_engine_hands_back_what_it_has(engine, replica, dialect):
    removed, other = await engine(dialect, **LONG), await engine(**LONG)
    allocator = await replica(removed)
    running, [twin] = await hold(allocator, removed)
    await allocator.http.delete(f"/v1/engines/{engine_id(removed.url)}")
    await removed.stop()
    await allocator.http.post("/v1/engines", json={"url": other.url})
    assert said((await running)[0]) == said(twin)
    assert other.requests[0]["prompt"] == [1, 2, 0, *twin.token_ids[:5]]
