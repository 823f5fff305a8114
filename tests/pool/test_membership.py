"""How engines join and leave the pool."""

import asyncio
import socket

import pytest

from tests.support.pools import eventually
from vigor_allocator.pool.reconcile import discovery, health
from vigor_allocator.pool.types import PoolError


async def test_an_engine_is_detected_and_gets_the_policy_before_any_work(engine, replica, dialect):
    allocator = await replica(await engine())
    await allocator.put(3, "/w/3")
    new = await engine(dialect)
    added = await allocator.http.post("/v1/engines", json={"url": new.url + "/v1/"})
    assert added.status_code == 201
    await allocator.sees("ready", new)
    await allocator.generate(8)
    listed = (await allocator.http.get("/v1/engines")).json()["engines"][1]
    assert (listed["id"], listed["url"]) == (added.json()["id"], new.url)
    assert (listed["kind"], listed["context_length"]) == (dialect, new.context_length)
    assert {request["weights"] for request in new.requests} == {"/w/3"}


async def test_a_deleted_engines_requests_go_to_the_others(engine, replica):
    leaving, staying = await engine(), await engine()
    allocator = await replica(leaving, staying)
    leaving.gate.clear()
    batch = asyncio.create_task(allocator.generate(8))
    await eventually(lambda: leaving.running)
    id = (await allocator.http.get("/v1/engines")).json()["engines"][0]["id"]
    assert (await allocator.http.delete(f"/v1/engines/{id}")).status_code == 204
    assert len(await batch) == 8
    await eventually(lambda: not leaving.running)
    assert (await allocator.http.delete(f"/v1/engines/{id}")).status_code == 404


@pytest.mark.parametrize("url", ["engine:8000", "ftp://a", "http://", "http://a:x", "http://u:p@a"])
async def test_what_is_not_a_url_is_refused(replica, url):
    refusal = await (await replica()).http.post("/v1/engines", json={"url": url})
    assert refusal.status_code == 422 and refusal.json()["detail"].startswith("url:")


@pytest.mark.parametrize(
    ("unlike", "cause"),
    [({"name": "other", "weights": "/other"}, "'other'"), ({"context_length": 64}, "context")],
)
async def test_a_pool_of_unlike_models_is_refused(engine, replica, unlike, cause):
    first, other = await engine(), await engine("sglang", **unlike)
    refusal = await (await replica(first)).http.post("/v1/engines", json={"url": other.url})
    assert refusal.status_code == 409 and cause in refusal.json()["detail"]

    flagged = await replica(first, other, ready=False)
    engines = (await flagged.put(1, "/w/1")).json()["engines"]
    assert sorted(each["state"] for each in engines) == ["out", "ready"]


async def test_an_engine_may_start_after_the_allocator_and_return_after_a_blip(engine, replica):
    sim = await engine()
    await sim.stop()
    allocator = await replica(sim, ready=False)
    await eventually(lambda: "no answer" in allocator.pool.why_unready())
    await sim.start()
    await allocator.put(1)
    await sim.stop()
    await allocator.sees("out", sim)
    assert (await allocator.http.get("/v1/engines")).json()["engines"][0]["workers"] is None
    await sim.start()
    assert (await allocator.generate())[0].policy_version == 1
    assert allocator.pool.why_unready() is None


async def test_an_engine_that_keeps_failing_to_load_is_tried_less_and_less(engine, replica):
    sim = await engine()
    allocator = await replica(sim)
    await allocator.put(1, "/w/1")
    sim.broken_routes["/collective_rpc"] = 429
    sim.relaunch()
    loop, times = asyncio.get_running_loop(), []
    for loads in range(2, 9):
        await eventually(lambda loads=loads: sim.counts["/collective_rpc"] >= loads)
        times.append(loop.time())
    assert times[-1] - times[0] > 1
    assert "broken route" in allocator.pool.why_unready()


async def test_an_engine_that_a_put_brought_back_is_not_held_to_its_old_failures(
    engine, replica, monkeypatch
):
    monkeypatch.setattr(health, "backoff_s", lambda failures, _: 3600 * (failures > 1))
    sim = await engine()
    allocator = await replica(sim)
    await allocator.put(1)
    sim.relaunch()
    await eventually(lambda: "next PUT" in (allocator.member(sim).reason or ""))
    await allocator.put(2, "/w/2")
    sim.relaunch()
    assert (await allocator.generate())[0].policy_version == 2


async def test_vllm_without_its_control_routes_serves_only_launch_weights(engine, replica):
    sim = await engine()
    sim.broken_routes = dict.fromkeys(["/weight_info", "/is_paused", "/pause"], 404)
    allocator = await replica(sim)
    assert await allocator.generate()
    assert "VLLM_SERVER_DEV_MODE" in (await allocator.put(1, "/w/1")).json()["detail"]
    assert await allocator.generate()


async def test_engines_get_their_own_key_or_else_the_allocators_if_they_ask(engine, replica):
    sim = await engine(api_key="secret")
    assert await (await replica(sim, engine_api_key="secret")).generate()
    assert await (await replica(sim, api_key="secret")).generate()
    with pytest.raises(PoolError, match="401"):
        await (await replica(sim, ready=False, engine_api_key="wrong")).generate()


async def test_a_name_that_resolves_to_many_is_followed(engine, replica, monkeypatch):
    first = await engine(host="127.0.0.2")
    second = await engine(host="127.0.0.3", port=first.port)
    listed, resolve = [first], socket.getaddrinfo

    def fake(host, *args, **options):
        hosts = [sim.host for sim in listed] if host == "engines.test" else [host]
        return [entry for each in hosts for entry in resolve(each, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", fake)
    monkeypatch.setattr(discovery, "_EVERY_S", 0.05)
    monkeypatch.setattr(discovery, "_GRACE_S", 0.2)
    allocator = await replica(engine_dns=[f"http://engines.test:{first.port}"])
    await allocator.sees("ready", first)
    listed[:] = [second]
    await allocator.sees("ready", second)
    await eventually(lambda: allocator.member(first) is None)
    assert await allocator.generate() and not first.requests
