"""Prompts, sampling, routing and retries, against simulated engines on real sockets."""

import asyncio
import json

import pytest

from tests.support.pools import eventually, prompt, stays_pending
from tests.support.simulated_engine import VOCAB_SIZE
from vigor_allocator.pool.types import PoolError, Priority, PromptError, sampling_warnings
from vigor_proto import limits
from vigor_proto.batches import Sampling


def seeds(engine):
    params = [request.get("sampling_params", request) for request in engine.requests]
    return [each.get("seed", each.get("sampling_seed")) for each in params]


async def test_each_slot_has_its_own_seed_and_repeats_on_replay(engine, replica, dialect):
    sim = await engine(dialect)
    session = await (await replica(sim)).open()
    prepared = await session.prepare(prompt(1, 2, 3))
    asked = [0, 1, 2, 2**64 - 1]
    first, again = [
        await asyncio.gather(*(session.start(prepared, seed) for seed in asked)) for _ in range(2)
    ]
    assert first == again
    assert len({tuple(sample.token_ids) for sample in first}) == 4
    assert set(seeds(sim)) == {0, 1, 2, 2**63 - 1}


async def test_sampling_settings_are_sent_in_full(engine, replica, dialect):
    sim = await engine(dialect)
    sampling = {"temperature": 0.6, "stop": ["\n"], "stop_token_ids": [9]}
    session = await (await replica(sim)).open(sampling=sampling)
    await session.start(await session.prepare(prompt(1)), 0)
    await session.start(await session.prepare(prompt(1, temperature=0)), 0)
    plain, greedy = [request.get("sampling_params", request) for request in sim.requests]
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert plain.items() >= (neutral | {"frequency_penalty": 0, "n": 1}).items()
    assert {key: plain[key] for key in sampling} == sampling
    assert greedy["temperature"] == 0


def test_top_p_below_one_is_flagged():
    assert "top_p" in sampling_warnings(Sampling(top_p=0.8))[0]
    assert sampling_warnings(Sampling()) == []


async def test_text_is_tokenized_once_and_only_ids_travel(engine, replica, dialect):
    sim = await engine(dialect)
    session = await (await replica(sim)).open()
    text = await session.prepare(prompt(text="hi"))
    chat = await session.prepare(prompt(messages=[{"role": "user", "content": "hi"}]))
    await asyncio.gather(*(session.start(text, seed) for seed in range(4)))
    assert (text.token_ids.tolist(), bytes(chat.token_ids.tolist())) == ([104, 105], b"<user>hi")
    assert sim.counts["/tokenize"] == 4  # Two of them read the template's end of turn.
    assert all(r.get("prompt", r.get("input_ids")) == [104, 105] for r in sim.requests)


@pytest.mark.parametrize(("dialect", "left"), [("vllm", 14), ("sglang", 12)])
async def test_max_tokens_shrinks_to_what_the_context_leaves(engine, replica, dialect, left):
    sim = await engine(dialect, context_length=64, median_tokens=1000, sigma=0)
    session = await (await replica(sim)).open()
    sample = await session.start(await session.prepare(prompt(*[1] * 50)), 0)
    assert (len(sample.token_ids), sample.finish_reason) == (left, "length")


async def test_unusable_prompts_never_reach_an_engine(engine, replica, dialect):
    sim = await engine(dialect, context_length=64)
    allocator = await replica(sim, vocab_size=VOCAB_SIZE)
    session = await allocator.open()
    for bad, cause in [
        (prompt(*[1] * 64), "too long"),
        (prompt(1, VOCAB_SIZE), "outside the vocabulary"),
        (prompt(-1, 1), "outside the vocabulary"),
        (prompt(text=""), "no tokens"),
    ]:
        with pytest.raises(PromptError, match=cause):
            await session.prepare(bad)
    with pytest.raises(PoolError, match="stop_token_ids"):
        await allocator.open("other", sampling={"stop_token_ids": [VOCAB_SIZE]})
    assert not sim.requests and not sim.counts["fatal_requests"]


@pytest.mark.parametrize("where", ["launch", "hub", "policy"])
async def test_the_vocabulary_size_comes_from_a_config(
    engine, replica, tmp_path, monkeypatch, where
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--org--m/snapshots/abc"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 100}}))
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text("abc")
    launch = {"launch": str(folder), "hub": "org/m", "policy": "/elsewhere"}[where]
    allocator = await replica(await engine("sglang", weights=launch))
    if where == "policy":
        await allocator.put(1, str(folder))
    with pytest.raises(PromptError, match="vocabulary of 100"):
        await (await allocator.open()).prepare(prompt(100))


async def test_an_unknown_vocabulary_size_is_warned_of(engine, replica, caplog):
    await (await replica(await engine())).open()
    assert "--vocab-size" in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("abort", "aborted"),
        ("garbage", "malformed"),
        ("null_logprob", "malformed"),
        ("nan_logprob", "malformed"),
        ("short_logprobs", "malformed"),
        ("reset", "unreachable"),
        (503, "error"),
        (429, "error"),
    ],
)
async def test_a_spoilt_reply_is_counted_and_tried_again(engine, replica, dialect, fault, cause):
    sim = await engine(dialect)
    allocator = await replica(sim)
    clean = await allocator.generate()
    sim.faults.append(fault)
    assert await allocator.generate() == clean
    assert allocator.metric("engine_failures_total", cause=cause) == 1


async def test_a_permanent_refusal_fails_at_once_with_the_engines_message(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    sim.faults.extend([400, 403, 403])
    with pytest.raises(PromptError, match="injected 400"):
        await allocator.generate()
    with pytest.raises(PoolError, match="injected 403"):
        await allocator.generate()
    assert len(sim.faults) == 1


@pytest.mark.parametrize("status", [403, 500])
async def test_a_failing_engine_is_backed_off_and_its_work_goes_elsewhere(engine, replica, status):
    bad, good = await engine(), await engine()
    allocator = await replica(bad, good, engine_concurrency=2)
    bad.broken_routes["/v1/completions"] = status
    assert len(await allocator.generate(200)) == 200
    assert bad.counts["/v1/completions"] < 20
    listed = (await allocator.http.get("/v1/engines")).json()["engines"]
    assert "broken route" in listed[0]["reason"]
    del bad.broken_routes["/v1/completions"]
    async with asyncio.timeout(60):
        while not bad.requests:
            await allocator.generate(4)
            await asyncio.sleep(0.05)


async def test_an_engine_that_dies_or_falls_silent_mid_batch_loses_no_rollout(engine, replica):
    dying, silent, good = await engine(), await engine("sglang"), await engine()
    allocator = await replica(dying, silent, good, engine_health_timeout_s=1)
    dying.gate.clear()
    silent.gate.clear()
    batch = asyncio.create_task(allocator.generate(30))
    await eventually(lambda: dying.running and silent.running)
    await dying.stop()
    silent.broken_routes["/model_info"] = "hang"
    assert len(await batch) == 30
    await allocator.sees("out", dying, silent)
    assert "did not answer" in allocator.member(silent).reason


async def test_cancelling_closing_and_timing_out_free_the_engine(engine, replica, dialect):
    sim = await engine(dialect)
    allocator = await replica(sim)
    session = await allocator.open()
    prepared = await session.prepare(prompt(1))
    sim.gate.clear()
    jobs = [session.start(prepared, seed) for seed in range(5)]
    await eventually(lambda: sim.running == 5)
    jobs[0].cancel()
    await eventually(lambda: sim.running == 4)
    session.close()
    await eventually(lambda: sim.running == 0)
    await asyncio.wait(jobs)
    assert all(job.cancelled() for job in jobs)

    sim.gate.set()
    sim.faults.append("hang")
    impatient = await replica(sim, engine_request_timeout_s=0.5)
    await impatient.generate()
    await eventually(lambda: sim.running == 0)
    assert impatient.metric("engine_failures_total", cause="timeout") >= 1


async def test_an_engine_sees_as_many_requests_as_are_allowed_and_no_more(engine, replica):
    sim = await engine()
    allocator = await replica(sim, engine_concurrency=300)
    sim.gate.clear()
    batch = asyncio.create_task(allocator.generate(350))
    await eventually(lambda: sim.running == 300)
    assert allocator.metric("queue_length", priority="needed") == 50
    assert allocator.metric("engine_running", engine=sim.url) == 300
    sim.gate.set()
    await batch
    assert sim.most_running == 300
    assert sim.counts["/weight_info"] < 100


async def test_idle_connections_are_dropped_before_any_server_drops_them(engine, replica):
    allocator = await replica(await engine())
    engines_close_after_s = 5
    kept_for_s = allocator.pool.connections.kept.connector._keepalive_timeout
    assert kept_for_s < min(engines_close_after_s, limits.SERVER_KEEP_ALIVE_S)


async def test_the_oldest_batch_goes_first_and_its_needed_work_before_its_guesses(engine, replica):
    sim = await engine()
    allocator = await replica(sim, engine_concurrency=1)
    old, new = await allocator.open("old"), await allocator.open("new")
    prepared = await old.prepare(prompt(1))
    jobs = [
        new.start(prepared, 4, Priority()),
        old.start(prepared, 2, Priority()),
        new.start(prepared, 3),
        old.start(prepared, 0),
        old.start(prepared, 1, promoted := Priority()),
    ]
    withdrawn = old.start(prepared, 9, unstarted := Priority(needed=True))
    await asyncio.sleep(0)
    promoted.promote()
    assert not unstarted.started and withdrawn.cancel()
    await asyncio.gather(*jobs)
    assert seeds(sim) == [0, 1, 2, 3, 4]


async def test_a_prompts_rounds_stay_with_its_prefix_unless_that_unbalances(engine, replica):
    sims = [await engine() for _ in range(3)]
    session = await (await replica(*sims)).open()
    prompts = [await session.prepare(prompt(1, index)) for index in range(12)]
    for rollouts in (2, 4):
        await asyncio.gather(*(session.start(p, s) for p in prompts for s in range(rollouts)))
    assert [sim.counts["prefills"] for sim in sims] == [4, 4, 4]
    await asyncio.gather(*(session.start(prompts[0], seed) for seed in range(90)))
    assert all(len(sim.requests) >= 24 + 20 for sim in sims)


async def test_logprobs_that_leave_out_the_temperature_are_refused(engine, replica):
    sim = await engine()
    sim.logprobs_mode = "raw_logprobs"
    allocator = await replica(sim)
    assert await allocator.generate(sampling={"temperature": 1})
    with pytest.raises(PoolError, match="--logprobs-mode processed_logprobs"):
        await allocator.generate(sampling={"temperature": 0.6})


async def test_one_engines_rejection_does_not_cost_a_prompt_that_another_serves(engine, replica):
    picky, good = await engine("sglang"), await engine()
    picky.broken_routes = {"/generate": 400, "/tokenize": 404, "/v1/loads": 403}
    allocator = await replica(picky, good)
    assert len(await allocator.generate(20)) == 20
    session = await allocator.open()
    for _ in range(10):
        assert (await session.prepare(prompt(text="hi"))).token_ids.tolist() == [104, 105]
    good.broken_routes = {"/v1/completions": 400, "/tokenize": 400}
    prepared = await session.prepare(prompt(1))
    jobs = asyncio.gather(*(session.start(prepared, s) for s in range(200)), return_exceptions=True)
    assert {type(result) for result in await asyncio.wait_for(jobs, 60)} == {PromptError}
    with pytest.raises(PromptError, match="cannot be tokenized"):
        await session.prepare(prompt(text="hi"))


async def test_a_bad_prompt_does_not_wait_for_the_opinion_of_a_broken_engine(engine, replica):
    rejecting, broken = await engine(), await engine()
    rejecting.broken_routes["/v1/completions"], broken.broken_routes["/v1/completions"] = 400, 500
    with pytest.raises(PromptError, match="400"):
        await (await replica(rejecting, broken)).generate()


async def test_a_job_that_waits_for_one_engine_does_not_hold_up_the_others(engine, replica):
    sims = [await engine(), await engine()]
    session = await (await replica(*sims, engine_concurrency=1)).open()
    for sim in sims:
        sim.gate.clear()
    prepared = await session.prepare(prompt(1))
    session.start(prepared, 0)
    await eventually(lambda: any(sim.running for sim in sims))
    full, picky = sorted(sims, key=lambda sim: -sim.running)
    picky.gate.set()
    picky.faults.append(400)
    rejected = session.start(prepared, 1)
    await eventually(lambda: not picky.faults)
    assert await stays_pending(rejected)
    await asyncio.wait_for(session.start(prepared, 2), 30)
    full.gate.set()
    await rejected
    assert seeds(full) == [0, 1]


async def test_a_cancellation_at_any_turn_of_the_loop_gives_the_place_back(engine, replica):
    allocator = await replica(await engine(), engine_concurrency=1)
    session = await allocator.open()
    prepared = await session.prepare(prompt(1))
    for turns in range(40):
        job = session.start(prepared, turns)
        for _ in range(turns):
            await asyncio.sleep(0)
        job.cancel()
        await asyncio.wait_for(session.start(prepared, 99), 30)
    [link] = allocator.pool.dispatcher.links.values()
    assert not link.open and not link.generating and not allocator.pool.dispatcher.queue.lanes()
