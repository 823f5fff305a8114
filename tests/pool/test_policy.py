"""`PUT /v1/policy`: what the engines hold after it, whatever goes wrong on the way."""

import asyncio

import pytest

from tests.support import simulated_engine
from tests.support.pools import Replica, canary_for, eventually, prompt, stays_pending
from tests.support.simulated_engine import LAUNCH_WEIGHTS, VOCAB_SIZE
from vigor_allocator.pool.types import PoolError


def versions(samples):
    return {sample.policy_version for sample in samples}


def served_by(*engines):
    return {request["weights"] for engine in engines for request in engine.requests}


def paths(engine):
    return [path for path, _ in engine.calls]


async def test_a_push_reaches_a_mixed_pool_and_no_cache_entry_outlives_it(engine, replica):
    sims = [await engine("vllm"), await engine("sglang")]
    allocator = await replica(*sims)
    assert versions(await allocator.generate(8)) == {0}
    for version in (1, 2):
        path = f"/w/{version}"
        policy = (await allocator.put(version, path, run="r", canary=canary_for(path))).json()
        assert (policy["version"], policy["path"], policy["run"]) == (version, path, "r")
        assert [(e["state"], e["version"]) for e in policy["engines"]] == [("ready", version)] * 2
        for sim in sims:
            sim.requests.clear()
        assert versions(await allocator.generate(8)) == {version}
        assert served_by(*sims) == {path} and all(sim.requests for sim in sims)
    assert not any(sim.counts["stale_cache_hits"] for sim in sims)
    assert allocator.metric("policy_version") == 2
    assert allocator.metric("policy_updates_total", result="ok") == 2


async def test_a_declared_version_flushes_the_cache_and_loads_nothing(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    await allocator.generate()
    sim.weights = "the caller's"
    assert (await allocator.put(4, canary=canary_for("the caller's"))).status_code == 200
    assert versions(await allocator.generate()) == {4}
    assert (sim.weights, sim.label, sim.counts["stale_cache_hits"]) == ("the caller's", "4", 0)


async def test_versions_only_rise_within_a_run(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    await allocator.put(5, "/w/5", run="a")
    allocator.batches.cancellations.clear()
    sim.calls.clear()
    for version, path, run in [(4, "/w/4", "a"), (4, "/w/4", None), (5, "/w/other", "a")]:
        refusal = await allocator.put(version, path, run=run)
        assert refusal.status_code == 409 and "name a new `run`" in refusal.json()["detail"]
    assert (await allocator.put(5, "/w/5", run="a")).status_code == 200
    assert not sim.calls and not allocator.batches.cancellations
    assert (await allocator.put(2, "/w/2", run="b")).json()["version"] == 2
    assert len(allocator.batches.cancellations) == 1 and sim.weights == "/w/2"


@pytest.mark.parametrize("before", [None, "/w/1"])
@pytest.mark.parametrize("count", [1, 5])
async def test_a_bad_path_never_costs_the_pool(engine, replica, dialect, before, count):
    sims = [await engine(dialect) for _ in range(count)]
    allocator = await replica(*sims)
    if before:
        await allocator.put(1, before)
    refusal = await allocator.put(2, "/w/missing")
    assert refusal.status_code == 422 and "/w/missing" in refusal.json()["detail"]
    assert all(allocator.member(sim).state == "ready" for sim in sims)
    assert versions(await allocator.generate(10)) == {1 if before else 0}
    assert served_by(*sims) == {before or LAUNCH_WEIGHTS}
    assert not any(sim.counts["fatal_requests"] for sim in sims)


async def test_with_nothing_to_roll_back_to_a_bad_path_costs_one_vllm_at_most(engine, replica):
    sims = [await engine() for _ in range(3)]
    allocator = await replica(*sims)
    await allocator.put(1)
    assert (await allocator.put(2, "/w/missing")).status_code == 422
    assert sorted(allocator.member(sim).state for sim in sims) == ["out", "ready", "ready"]
    assert (await allocator.put(2, "/w/2")).status_code == 200
    assert {allocator.member(sim).state for sim in sims} == {"ready"}


@pytest.mark.parametrize("fault", ["garbles", "refuses"])
async def test_an_engine_that_fails_a_push_stays_out_with_the_reason(engine, replica, fault):
    bad, good = await engine(), await engine()
    allocator = await replica(bad, good)
    bad.garbles_loads = fault == "garbles"
    bad.broken_routes = {"/collective_rpc": 500} if fault == "refuses" else {}
    policy = (await allocator.put(1, "/w/1", canary=canary_for("/w/1"))).json()
    assert [each["state"] for each in policy["engines"]] == ["out", "ready"]
    assert ("canary" if fault == "garbles" else "broken route") in policy["engines"][0]["reason"]
    await allocator.generate(8)
    assert not bad.requests


async def test_a_wrong_canary_leaves_the_old_policy_serving(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    refusal = await allocator.put(1, "/w/1", canary=canary_for("/w/another"))
    assert refusal.status_code == 422 and "canary" in refusal.json()["detail"]
    assert versions(await allocator.generate()) == {0} and served_by(sim) == {LAUNCH_WEIGHTS}


async def test_a_rollback_that_goes_wrong_is_noticed_too(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    sim.garbles_loads = True
    assert (await allocator.put(1, "/w/1", canary=canary_for("/w/1"))).status_code == 422
    opening = asyncio.create_task(allocator.open())
    assert await stays_pending(opening)
    assert allocator.member(sim).state == "out"
    sim.relaunch()
    await asyncio.wait_for(opening, 60)


async def test_a_canary_outside_the_vocabulary_never_reaches_an_engine(engine, replica):
    sim = await engine("sglang")
    allocator = await replica(sim, vocab_size=VOCAB_SIZE)
    refusal = await allocator.put(1, canary={"token_ids": [1, VOCAB_SIZE], "logprobs": [-1]})
    assert refusal.status_code == 422 and "canary.token_ids" in refusal.json()["detail"]
    assert await allocator.generate() and not sim.counts["fatal_requests"]


async def test_a_restart_between_health_checks_gets_no_request(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    await allocator.put(3, "/w/3")
    await allocator.generate()
    sim.relaunch()
    assert versions(await allocator.generate(8)) == {3}
    assert served_by(sim) == {"/w/3"}


@pytest.mark.parametrize("kind", ["vllm", "sglang", "sglang whose replies name no version"])
async def test_a_reply_from_a_restarted_engine_never_counts(engine, replica, kind, monkeypatch):
    dialect, _, is_terse = kind.partition(" ")
    if is_terse:
        write = simulated_engine._sglang_reply
        monkeypatch.setattr(
            simulated_engine, "_sglang_reply", lambda *x: write(*x).replace("weight_version", "_")
        )
    sim = await engine(dialect)
    allocator = await replica(sim)
    await allocator.put(3, "/w/3")
    expected = await allocator.generate(8)
    # With a request open, nothing is asked of the engine before the next ones are sent.
    sim.faults.append("hang")
    session = await allocator.open("open", pin_policy=False)
    session.start(await session.prepare(prompt(9)), 0)
    await eventually(lambda: sim.running)
    sim.relaunch()
    assert await allocator.generate(8) == expected
    session.close()


async def test_without_a_path_a_restarted_engine_waits_for_the_next_put(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    await allocator.put(3)
    sim.relaunch()
    batch = asyncio.create_task(allocator.generate())
    await eventually(lambda: "next PUT" in (allocator.member(sim).reason or ""))
    assert not sim.requests
    # The batch has a pin, and cannot end before this update does.
    assert (await allocator.put(4)).status_code == 200
    assert versions(await batch) == {4}
    sim.relaunch()
    assert (await allocator.put(4)).status_code == 200
    assert versions(await allocator.generate()) == {4}


async def test_a_pinned_batch_fails_rather_than_mix_versions(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    await allocator.put(3)
    session = await allocator.open()
    prepared = await session.prepare(prompt(1))
    await session.start(prepared, 0)
    sim.relaunch()
    await allocator.put(4)
    with pytest.raises(PoolError, match="pinned to policy version 3"):
        await session.start(prepared, 1)
    with pytest.raises(PoolError, match="pinned to policy version 3"):
        await allocator.open(version=3)


async def test_a_put_waits_for_a_started_batch_and_for_no_other(engine, replica):
    allocator = await replica(await engine())
    started = await allocator.open("started")
    ahead = asyncio.create_task(allocator.generate(min_policy_version=1))
    put = asyncio.create_task(allocator.put(1, "/w/1"))
    await eventually(lambda: allocator.pool.view.state.operation)
    late = asyncio.create_task(allocator.generate())
    assert await stays_pending(put, ahead, late)
    pending = (await allocator.http.get("/v1/policy")).json()["pending"]
    assert pending == {"version": 1, "phase": "waiting"}
    assert (await started.start(await started.prepare(prompt(1)), 0)).policy_version == 0
    await allocator.pool.unpin("started")
    assert (await put).status_code == 200
    assert versions(await ahead + await late) == {1}


async def test_the_pin_of_a_batch_that_has_ended_is_swept(engine, replica):
    allocator = await replica(await engine())
    await allocator.open("abandoned")
    allocator.batches.ended.add("abandoned")
    assert (await allocator.put(1)).status_code == 200


async def test_a_new_run_does_not_wait_behind_the_old_runs_put(engine, replica):
    allocator = await replica(await engine())
    await allocator.put(7, "/a/7", run="a")
    await allocator.open()
    old = asyncio.create_task(allocator.put(8, "/a/8", run="a"))
    await eventually(lambda: allocator.pool.view.state.operation)
    assert (await allocator.put(5, "/b/5", run="b")).json()["version"] == 5
    assert (await old).status_code == 409


async def test_the_first_run_cancels_batches_that_started_on_the_launch_weights(engine, replica):
    allocator = await replica(await engine())
    await allocator.open()
    assert (await allocator.put(0, "/w/0", run="r")).status_code == 200
    assert len(allocator.batches.cancellations) == 1


async def test_a_put_does_not_wait_for_a_batch_whose_version_no_engine_has(engine, replica):
    updated, missed = await engine(), await engine()
    allocator = await replica(updated, missed)
    updated.label = "4"
    await allocator.put(4)
    await allocator.open()
    await updated.stop()
    await allocator.sees("out", updated, missed)
    assert (await allocator.put(5, "/w/5")).status_code == 200


async def test_concurrent_puts_take_turns(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    replies = await asyncio.gather(*(allocator.put(v, f"/w/{v}") for v in (1, 1, 2)))
    assert [reply.status_code for reply in replies] == [200] * 3
    assert (sim.weights, paths(sim).count("/collective_rpc")) == ("/w/2", 2)


async def test_a_put_with_no_engine_answering_can_be_retried(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    await sim.stop()
    refusal = await allocator.put(1, "/w/1")
    assert refusal.status_code == 503 and sim.url in refusal.json()["detail"]
    await sim.start()
    assert (await allocator.put(1, "/w/1")).status_code == 200


async def test_an_allocator_with_no_record_takes_up_the_engines_version(engine, replica):
    current, restarted = await engine(), await engine("sglang")
    current.label = "7"
    allocator = await replica(restarted, current, ready=False)
    assert versions(await allocator.generate(4, min_policy_version=7)) == {7}
    assert not restarted.requests
    assert (await allocator.put(8, "/w/8", run="the same")).status_code == 200
    assert not allocator.batches.cancellations


async def test_engines_sleep_until_woken_or_updated(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    for wake in (lambda: allocator.http.post("/v1/engines/wake"), lambda: allocator.put(1, "/w/1")):
        for _ in range(2):
            listed = (await allocator.http.post("/v1/engines/sleep")).json()["engines"]
            assert listed[0]["state"] == "asleep" and sim.is_asleep
        batch = asyncio.create_task(allocator.generate())
        assert await stays_pending(batch)
        assert (await wake()).status_code == 200
        await batch
    assert (await allocator.http.post("/v1/engines/wake")).status_code == 200
    assert not sim.counts["fatal_requests"] and not sim.counts["needless_wakes"]


async def test_weights_lost_in_sleep_are_loaded_again(engine, replica):
    sim = await engine("sglang")
    sim.forgets_asleep = True
    allocator = await replica(sim)
    await allocator.put(1, "/w/1")
    await allocator.http.post("/v1/engines/sleep")
    await allocator.http.post("/v1/engines/wake")
    await allocator.generate()
    assert served_by(sim) == {"/w/1"}


async def test_weights_lost_in_sleep_are_noticed_when_the_next_push_fails(engine, replica):
    sim = await engine("sglang")
    sim.forgets_asleep = True
    allocator = await replica(sim)
    await allocator.put(1, "/w/1")
    await allocator.http.post("/v1/engines/sleep")
    # SGLang keeps what it has after a bad path, which by now is not version 1.
    assert (await allocator.put(2, "/w/missing", canary=canary_for("/w/2"))).status_code == 422
    assert versions(await allocator.generate()) == {1} and served_by(sim) == {"/w/1"}


async def test_an_engine_that_cannot_sleep_goes_on_serving(engine, replica):
    able, unable = await engine(), await engine()
    unable.broken_routes["/sleep"] = 404
    allocator = await replica(able, unable)
    assert (await allocator.http.post("/v1/engines/sleep")).status_code == 409
    await allocator.generate(4)
    assert able.requests and unable.requests


async def test_a_broadcast_follows_each_engines_own_sequence(engine, replica):
    vllm, second, sglang = await engine(), await engine(), await engine("sglang")
    allocator = await replica(vllm, second, sglang)
    ids = [each["id"] for each in (await allocator.http.get("/v1/engines")).json()["engines"]]
    tensor = {"name": "w", "dtype": "bfloat16", "shape": [2, 3]}

    async def send(version, suffix, members=(ids[:2], ids[2:])):
        for sim in (vllm, second, sglang):
            sim.calls.clear()
        groups = [
            {"name": f"{index}{suffix}", "address": "127.0.0.1", "port": 1 + index, "engines": each}
            for index, each in enumerate(members)
        ]
        broadcast = {"groups": groups, "buckets": [[tensor], [tensor]]}
        return await allocator.put(version, broadcast=broadcast, canary=canary_for("broadcast"))

    assert [each["group"] for each in (await send(1, "a")).json()["engines"]] == ["0a", "0a", "1a"]
    assert paths(vllm) == [
        "/pause", "/init_weight_transfer_engine", "/update_weight_version", "/start_weight_update",
        "/update_weights", "/update_weights", "/finish_weight_update", "/reset_prefix_cache",
        "/resume",
    ]  # fmt: skip
    joined = second.calls[1][1]["init_info"]
    assert (joined["rank_offset"], joined["world_size"]) == (2, 3)
    assert [body.get("weight_version") for _, body in sglang.calls][3:5] == [None, "1"]
    assert (await send(1, "a")).status_code == 200 and not vllm.calls
    await send(2, "a")
    assert "/init_weights_update_group" not in paths(sglang)
    assert (await send(3, "b", [["unknown"]])).status_code == 409
    engines = (await send(3, "b", [ids[:1], ids[2:]])).json()["engines"]
    assert paths(sglang)[1:3] == ["/destroy_weights_update_group", "/init_weights_update_group"]
    assert [each["state"] for each in engines] == ["ready", "out", "ready"]
    assert versions(await allocator.generate(4)) == {3}


async def test_an_engine_that_freezes_during_a_push_does_not_hold_it_up(engine, replica):
    frozen, good = await engine(), await engine()
    allocator = await replica(frozen, good, engine_health_timeout_s=2)
    frozen.broken_routes = dict.fromkeys(["/collective_rpc", "/v1/models"], "hang")
    policy = (await allocator.put(1, "/w/1")).json()
    assert [each["state"] for each in policy["engines"]] == ["out", "ready"]
    frozen.broken_routes = {}
    await allocator.sees("ready", frozen)
    assert frozen.weights == "/w/1"


@pytest.mark.parametrize(("device", "status"), [("cpu", 200), ("cuda", 409)])
async def test_sglang_is_not_asked_for_memory_that_it_cannot_free(engine, replica, device, status):
    sim = await engine("sglang")
    sim.server_info = {"device": device, "enable_memory_saver": False}
    allocator = await replica(sim)
    reply = await allocator.http.post("/v1/engines/sleep")
    assert reply.status_code == status
    assert ("--enable-memory-saver" in reply.text) == (device == "cuda")
    await allocator.http.post("/v1/engines/wake")
    assert await allocator.generate()
    assert not any("memory" in path for path in paths(sim))


async def test_a_caller_that_sets_labels_needs_no_control_route_and_misses_show(engine, replica):
    updated, missed = await engine(), await engine()
    routes = ["/pause", "/resume", "/reset_prefix_cache", "/update_weight_version"]
    updated.broken_routes = dict.fromkeys(routes, 404)
    allocator = await replica(updated, missed)
    updated.label = "4"
    for _ in range(2):
        engines = (await allocator.put(4)).json()["engines"]
        assert [each["state"] for each in engines] == ["ready", "out"]
    assert versions(await allocator.generate(4)) == {4} and not missed.requests


@pytest.mark.parametrize(
    ("lacking", "status"), [(["/pause"], 200), (["/pause", "/reset_prefix_cache"], 422)]
)
async def test_a_load_needs_some_way_to_flush_the_cache(engine, replica, lacking, status):
    sim = await engine()
    sim.broken_routes = dict.fromkeys(lacking, 404)
    assert (await (await replica(sim)).put(1, "/w/1")).status_code == status


async def test_a_live_allocator_takes_up_no_version_without_a_put(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    sim.label = "1"
    await eventually(lambda: "next PUT" in (allocator.member(sim).reason or ""))
    assert (await allocator.http.get("/v1/policy")).json()["version"] == 0


@pytest.mark.parametrize(("gaps", "status"), [([0.4, 0, 0], 200), ([0.4, -0.4, 0.4], 422)])
async def test_a_canary_can_bound_the_mean_gap_more_tightly(engine, replica, gaps, status):
    canary = canary_for("/w/1") | {"tolerance": 1, "mean_tolerance": 0.2}
    canary["logprobs"] = [value + gap for value, gap in zip(canary["logprobs"], gaps, strict=True)]
    allocator = await replica(await engine())
    assert (await allocator.put(1, "/w/1", canary=canary)).status_code == status


async def test_an_engine_that_repeats_its_scores_has_ignored_the_load(engine, replica, dialect):
    deaf, good = await engine(dialect), await engine(dialect)
    allocator = await replica(deaf, good)
    lax = canary_for("/w/1") | {"tolerance": 100}
    await allocator.put(1, "/w/1", canary=lax)
    deaf.ignores_loads = True
    policy = (await allocator.put(2, "/w/2", canary=lax | {"must_change": True})).json()
    assert [each["state"] for each in policy["engines"]] == ["out", "ready"]
    assert "ignored the load" in policy["engines"][0]["reason"]
    loads = len(deaf.calls)
    await eventually(lambda: len(deaf.calls) > loads and deaf.label == "unverified")
    assert allocator.member(deaf).state == "out"
    # The same version again, as after a restart, must give the same scores.
    deaf.ignores_loads = False
    good.relaunch()
    await eventually(lambda: good.label == "2")
    await allocator.sees("ready", deaf, good)


async def test_a_probe_serves_no_batch_even_after_the_allocator_restarts(engine, replica):
    sim = await engine()
    async with Replica(sim) as allocator:
        probed = await allocator.put(0, "/w/probe", probe=True, canary=canary_for("/w/probe"))
        assert probed.json()["engines"][0]["canary_gap"] == 0
        opening = asyncio.create_task(allocator.open())
        assert await stays_pending(opening) and "probe" in allocator.pool.why_stalled()
        opening.cancel()
    allocator = await replica(sim, ready=False)
    await allocator.sees("out", sim)
    await allocator.put(0, "/w/0", run="true")
    assert await allocator.generate() and served_by(sim) == {"/w/0"}


async def test_weights_that_can_be_reloaded_are_not_kept_in_sleep(engine, replica):
    sims = [await engine(), await engine(), await engine("sglang")]
    allocator = await replica(*sims)
    await allocator.put(1, "/w/1", canary=canary_for("/w/1"))
    await allocator.http.post("/v1/engines/sleep")
    assert [sim.weights for sim in sims] == ["discarded", "discarded", "/w/1"]
    await allocator.http.post("/v1/engines/wake")
    assert [sim.weights for sim in sims] == ["/w/1"] * 3

    # With nothing to lose, they load together. A bad path still leaves the old policy.
    await allocator.http.post("/v1/engines/sleep")
    sims[0].broken_routes["/collective_rpc"] = "hang"
    put = asyncio.create_task(allocator.put(2, "/w/missing"))
    await eventually(lambda: sims[1].weights is None)
    sims[0].broken_routes.clear()
    assert (await put).status_code == 422
    await allocator.sees("ready", *sims)
    assert versions(await allocator.generate(6)) == {1}
    assert all(served_by(sim) == {"/w/1"} and not sim.counts["fatal_requests"] for sim in sims)
