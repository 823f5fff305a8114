"""The SDK against replicas that stop, freeze or lag, and engines that are away."""

import asyncio
import contextlib
import signal
import time

import pytest

from tests.support.allocators import batch_of, eventually, uniform
from tests.support.fake_verifier import FakeVerifier
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine
from vigor_allocator import redis_client
from vigor_allocator.grading import verifiers
from vigor_client import AsyncClient

LOAD = "/collective_rpc"
UPDATE = {"version": 1, "path": "/w/1", "run": "r"}


@pytest.fixture
async def replica_process(shared):
    async def start(engine, verifier):
        flags = ["--redis", shared["redis"], "--namespace", shared["namespace"], "--lease-s", 2]
        flags += ["--engine", engine.url, "--verifier", verifier.url]
        return await asyncio.to_thread(stack.enter_context, vigor_server("allocator", *flags))

    with contextlib.ExitStack() as stack:
        yield start


async def test_a_push_outlives_sigterm_to_its_replica(
    replica_process, start, shared, engine, verifier
):
    leaving, heir = await replica_process(engine, verifier), await start(**shared)
    engine.broken_routes[LOAD] = "hang"
    async with AsyncClient([leaving.url, str(heir.base_url)]) as client:
        push = asyncio.create_task(client.set_policy(UPDATE))
        await eventually(lambda: engine.counts[LOAD])
        # A caller without the SDK is told to try again too.
        plain = asyncio.create_task(heir.put(f"{leaving.url}/v1/policy", json=UPDATE))
        await heir.get(f"{leaving.url}/v1/policy")
        leaving.signal(signal.SIGTERM)
        assert (await plain).status_code == 503
        await eventually(lambda: leaving.process.poll() is not None)
        engine.broken_routes.clear()
        assert (await push).version == 1
    assert engine.weights == "/w/1"


async def test_every_call_leaves_a_frozen_replica_which_does_no_harm_when_it_wakes(
    replica_process, start, shared, engine, verifier
):
    frozen, heir = await replica_process(engine, verifier), await start(**shared)
    urls, waits = [frozen.url, str(heir.base_url)], []
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(90):
        # One client for each call, since a client that has left a replica stays away.
        pusher, reader, sleeper, asker = [
            await stack.enter_async_context(AsyncClient(urls, silence_s=3, on_wait=waits.append))
            for _ in range(4)
        ]
        engine.gate.clear()
        reading = asyncio.create_task(reader.run(batch_of(2, strategy=uniform(2))))
        await eventually(lambda: engine.running == 4)
        pushing = asyncio.create_task(pusher.set_policy({"version": 1, "path": "/w/1"}))
        await eventually(lambda: _is_pending(heir))
        frozen.signal(signal.SIGSTOP)
        engine.gate.set()
        result, policy, *_ = await asyncio.gather(
            reading, pushing, asker.engines(), sleeper.sleep_engines()
        )
        assert (result.summary.rollouts, policy.version) == (4, 1)
        await pusher.wake_engines()

        # Its socket still holds the request to sleep.
        frozen.signal(signal.SIGCONT)
        await eventually(lambda: "no longer the owner" in frozen.log())
        assert (await heir.get(f"{frozen.url}/v1/engines")).json()["engines"][0]["state"] == "ready"
        assert (await reader.run(batch_of(1, "after"))).summary.status == "completed"
    assert engine.counts["/sleep"] == 1
    for subject in ("policy version 1", "batch batch", "GET /v1/engines", "the engines to sleep"):
        assert any(f"{subject}: cannot reach the allocator at {frozen.url}" in w for w in waits)


async def _is_pending(api):
    return (await api.get("/v1/policy")).json()["pending"]


async def test_a_slow_load_spends_no_patience(api, engine):
    engine.broken_routes[LOAD] = "hang"
    async with AsyncClient(str(api.base_url), patience_s=0, silence_s=5) as client:
        push = asyncio.create_task(client.set_policy(UPDATE))
        await eventually(lambda: engine.counts[LOAD])
        await asyncio.sleep(5.5)
        engine.broken_routes.clear()
        assert (await push).version == 1
    assert engine.counts[LOAD] == 1


async def test_a_failure_between_two_polls_is_the_answer_to_the_next(api, engine):
    async def poll():
        headers = {"Prefer": "wait=0", "Idempotency-Key": "k"}
        return await api.put("/v1/policy", json=UPDATE | {"path": "/missing"}, headers=headers)

    async def has_ended():
        return not await _is_pending(api)

    assert (reply := await poll()).status_code == 202 and reply.json()["waiting_for"]
    await eventually(has_ended)
    assert (await poll()).status_code == 422


@pytest.mark.parametrize("outage", ["stopped", "replaced"])
async def test_a_push_waits_for_an_engine_that_is_away(api, engine, outage):
    waits = []
    async with (
        AsyncClient(str(api.base_url), silence_s=3, on_wait=waits.append) as client,
        SimulatedEngine(api_key="unknown") as misfit,
    ):
        await client.set_policy(UPDATE)
        if outage == "stopped":
            await client.add_engine(misfit.url)
            await engine.stop()
        else:
            await client.remove_engine((await client.engines())[0].id)
        push = asyncio.create_task(client.set_policy(UPDATE | {"version": 2, "path": "/w/2"}))
        await eventually(lambda: waits or push.done())
        engine.relaunch()
        await (engine.start() if outage == "stopped" else client.add_engine(engine.url))
        assert (await push).version == 2
    assert "for policy version 2" in waits[0] and "no engine can serve the policy" in waits[0]


async def test_an_engine_that_joins_in_mid_batch_takes_the_queue(start, engine):
    api = await start(engine_concurrency=2)
    engine.gate.clear()
    await api.submit(batch_of(4, strategy=uniform(2)))
    await eventually(lambda: engine.running == 2)
    async with SimulatedEngine() as late:
        await api.post("/v1/engines", json={"url": late.url})
        await eventually(lambda: len(late.requests) == 6)
        engine.gate.set()
        assert (await api.read())[1]["rollouts"] == 8


async def test_a_busy_replica_blames_nobody_and_loses_nothing(
    replica_process, start, shared, monkeypatch, caplog
):
    monkeypatch.setattr(verifiers, "_HEALTH_TIMEOUT_S", 2)
    monkeypatch.setattr(redis_client, "TIMEOUT_S", 2)
    with SimulatedEngine().in_thread() as engine:
        verifier = FakeVerifier()

        async def on_engines_thread(call):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, engine.loop))

        await on_engines_thread(verifier.__aenter__())
        peers = {"engine": [engine.url], "verifier": [verifier.url]}
        busy = await start(**shared, **peers, lease_s=2, engine_health_timeout_s=2)
        await eventually(lambda: _is_ready(busy))
        other = await replica_process(engine, verifier)
        verifier.gate.clear()
        await busy.submit(batch_of(2, "grading", strategy=uniform(2)))
        await eventually(lambda: verifier.received == 4)
        engine.gate.clear()
        await busy.submit(batch_of(2, "generating", strategy=uniform(2)))
        await eventually(lambda: engine.running == 4)

        engine.loop.call_soon_threadsafe(engine.gate.set)
        for _ in range(8):
            time.sleep(1.1)  # A turn of the allocator's event loop.
            await asyncio.sleep(0)
        engine.loop.call_soon_threadsafe(verifier.gate.set)
        for name in ("grading", "generating"):
            assert (await busy.read(name))[1]["rollouts"] == 4
        await on_engines_thread(verifier.__aexit__())
    assert (len(engine.requests), verifier.received) == (8, 8)
    assert "took over" not in other.log()
    blame = [r.message for r in caplog.records if "Redis:" not in r.message]
    assert len(blame) == 1 and "needs more CPU" in blame[0], blame


async def _is_ready(api):
    return (await api.get("/readyz")).is_success
