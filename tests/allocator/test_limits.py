"""Bad input, a full allocator, and readers who do not keep up."""

import asyncio
import json
import socket

import pytest

from tests.support.allocators import Caller, allocator, batch_of, eventually, uniform
from tests.support.scripted_batch import ScriptedPool, numbered_batch, run_scripted
from tests.support.simulated_engine import SimulatedEngine
from vigor_allocator.journal.memory import MemoryJournal
from vigor_allocator.journal.sizing import SizeCheck
from vigor_allocator.journal.store import TooLarge
from vigor_proto.batches import BatchSettings
from vigor_proto.limits import MAX_JSON_DEPTH, MAX_PROMPTS

JSON = {"content-type": "application/json"}


def with_second_prompt(**changes):
    batch = batch_of(2)
    batch["prompts"][1] |= changes
    return json.dumps(batch)


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


BAD_BODIES = {
    "": "not JSON",
    '{"prompts": [': "not JSON",
    "[]": "dictionary",
    "{}": "prompts: Field required",
    '{"prompts": 3}': "prompts: ",
    '{"prompts": []}': "prompts: ",
    '{"prompts": [' + "[" * 100_000 + "]" * 100_000 + "]}": "nests deeper",
    json.dumps({"prompts": [0] * (MAX_PROMPTS + 1)}): f"limit of {MAX_PROMPTS}",
    json.dumps(batch_of(1, "a/b")): "id: ",
    json.dumps(batch_of(1, sed=1)): "sed: ",
    json.dumps(batch_of(1, strategy={"name": "vigour"})): "strategy.name: ",
    json.dumps(batch_of(1, strategy={"name": "vigor", "rounds": 0})): "strategy.rounds: ",
    json.dumps(batch_of(300, strategy=uniform(4096))): "send fewer prompts",
    with_second_prompt(id="p0"): "'p0' is used 2 times",
    with_second_prompt(text="both"): "prompts.1: give exactly one",
    with_second_prompt(task="essay"): "prompts.1.task: ",
    with_second_prompt(temperature=float("nan")): "not JSON",
    with_second_prompt(id="\ud800"): "not JSON",
    with_second_prompt(metadata={"deep": nested(MAX_JSON_DEPTH - 3)}): "nests deeper",
}


async def test_a_bad_body_gets_a_problem_that_names_the_cause(api):
    for body, cause in BAD_BODIES.items():
        reply = await api.post("/v1/batches", content=body, headers=JSON)
        assert reply.headers["content-type"] == "application/problem+json"
        assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text
    assert (await api.post("/v1/batches", content=with_second_prompt())).status_code == 415
    deepest = with_second_prompt(metadata={"deep": nested(MAX_JSON_DEPTH - 4)})
    assert (await api.post("/v1/batches", content=deepest, headers=JSON)).status_code == 202


async def test_an_unknown_batch_is_404_and_another_attempt_410(either):
    for method, route in [("GET", ""), ("DELETE", ""), ("GET", "/groups")]:
        assert (await either.request(method, f"/v1/batches/a%20b%00{route}")).status_code == 404
    attempt = (await either.submit(batch_of(1)))["attempt"]
    for query in ({"attempt": "earlier"}, {"attempt": attempt, "after": 2}):
        assert (await either.get("/v1/batches/batch/groups", params=query)).status_code == 410


async def test_a_full_allocator_says_when_to_come_back(start):
    api = await start(max_open_batches=1, max_streams=1)
    waiting = batch_of(1, min_policy_version=9)
    await api.submit(waiting)
    refusal = await api.post("/v1/batches", json=batch_of(1, "second"))
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert (await api.post("/v1/batches", json=waiting)).status_code == 200

    async with api.stream("GET", "/v1/batches/batch/groups") as stream:
        lines = stream.aiter_lines()
        assert await anext(lines) == '{"type":"ping"}'
        assert (await api.get("/v1/batches/batch/groups")).status_code == 429
        await lines.aclose()

    async def has_no_stream():
        return await api.metric("streams") == 0

    await eventually(has_no_stream)
    await api.delete("/v1/batches/batch")
    assert (await api.run(batch_of(1, "second")))[1]["status"] == "completed"


async def test_batches_that_were_read_make_way_and_one_too_large_is_refused(start):
    api = await start(max_journal_mb=1)
    for number in range(3):
        batch = batch_of(1, f"b{number}", strategy=uniform(1))
        batch["prompts"][0]["metadata"] = {"padding": "x" * 400_000}
        assert (await api.run(batch))[1]["status"] == "completed"
    assert (await api.get("/v1/batches/b0")).status_code == 404
    batch["prompts"][0]["metadata"] = {"padding": "x" * 2**20}
    assert (await api.post("/v1/batches", json=batch)).status_code == 413


@pytest.fixture
async def long_winded():
    async with SimulatedEngine(median_tokens=8000, sigma=0, keeps_requests=False) as engine:
        yield {"engine": [engine.url]}


def one_large_group():
    return batch_of(1, strategy=uniform(120), sampling={"max_tokens": 8000})


def long_rollouts(count, name="batch", max_tokens=1000):
    """Each takes about 13 KB of the journal."""
    return batch_of(count, name, strategy=uniform(1), sampling={"max_tokens": max_tokens})


async def test_a_batch_that_cannot_fit_is_refused_before_most_of_its_work(start, long_winded):
    api = await start(max_journal_mb=1, engine_concurrency=4, **long_winded)
    hopeless = batch_of(16, strategy=uniform(4096))
    assert (await api.post("/v1/batches", json=hopeless)).status_code == 413

    [warning] = (await api.submit(long_rollouts(100)))["warnings"]
    assert "--max-journal-mb 2" in warning
    assert "by its first" in (await api.read())[1]["error"]
    assert (await api.progress())["rollouts"] <= 10


async def test_a_batch_whose_worst_case_alone_is_too_large_runs(start):
    api = await start(max_journal_mb=1)
    assert (await api.run(long_rollouts(200, max_tokens=30_000)))[1]["status"] == "completed"


async def test_a_batch_that_seemed_to_fit_may_overdraw_the_journal_by_half():
    check = SizeCheck(max_bytes=10_000)
    await check.expect(BatchSettings(strategy=uniform(1)), prompts=100, has_episodes=False)
    for size in [90] * 30 + [170] * 70:
        check.add_rollout(size)
    check.require_room_for(15_000)
    with pytest.raises(TooLarge):
        check.require_room_for(15_001)


async def test_batches_in_flight_wait_their_turn_in_a_full_journal(start, long_winded):
    api = await start(max_journal_mb=1, **long_winded)
    for name in "ab":
        await api.submit(long_rollouts(45, name))
        await api.until(lambda progress: progress["status"] == "completed", name)
    await api.submit(long_rollouts(45, "c"))
    await api.until(lambda progress: "older batches" in str(progress["waiting_for"]), "c")
    await api.delete("/v1/batches/a")
    assert [len((await api.read(name))[0]) for name in "cb"] == [45, 45]


async def test_batches_that_wait_for_a_later_version_keep_no_other_out(start):
    """A trainer pushes that version only after an evaluation, which it may submit later."""
    api = await start(max_journal_mb=1)
    for step in range(9):
        await api.submit(long_rollouts(20, f"step{step}") | {"min_policy_version": 1})
    await api.submit(long_rollouts(20, "evaluation"))
    progress = await api.until(lambda x: x["groups"] or x["waiting_for"], "evaluation")
    assert "older batches" not in str(progress["waiting_for"])
    assert (await api.read("evaluation"))[1]["status"] == "completed"


async def test_a_slow_reader_is_not_read_ahead_of(start, long_winded, monkeypatch):
    api = await start(**long_winded)
    await api.submit(one_large_group())
    await api.until(lambda progress: progress["status"] == "completed")
    fetched, blobs = [], MemoryJournal.blobs

    async def counting(self, batch_id, attempt, names):
        fetched.extend(names)
        return await blobs(self, batch_id, attempt, names)

    monkeypatch.setattr(MemoryJournal, "blobs", counting)
    with socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        idle.connect(("127.0.0.1", api.base_url.port))
        idle.sendall(b"GET /v1/batches/batch/groups HTTP/1.1\r\nHost: test\r\n\r\n")
        await eventually(lambda: fetched)
        [group], _ = await api.read()
    assert [len(rollout["logprobs"]) for rollout in group["rollouts"]] == [8000] * 120
    # The other reader took all 121. The idle one got no more than the kernel's buffers hold.
    assert len(fetched) - 121 < 60


def test_a_large_group_is_encoded_in_small_steps():
    pool = ScriptedPool(lambda *_: (1, 20_000, 1.0))
    run = run_scripted(numbered_batch(1, strategy=uniform(40)), pool)
    assert sum(run.chunk_sizes) > 10 * max(run.chunk_sizes)


async def test_a_shutdown_ends_open_streams_without_a_summary_or_a_traceback(flags, caplog):
    async with allocator(**flags) as api:
        await api.submit(batch_of(1, min_policy_version=9))
        reader = Caller(str(api.base_url))
        reading = asyncio.create_task(reader.get("/v1/batches/batch/groups"))
        await eventually(lambda: api.metric("streams"))
    assert set((await reading).text.split()) <= {'{"type":"ping"}'}
    assert not any(record.exc_info for record in caplog.records)
    await reader.aclose()
