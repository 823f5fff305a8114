"""One suite for both journals."""

import asyncio
import dataclasses
import struct
import uuid
from array import array

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vigor_allocator.concurrency import stop
from vigor_allocator.journal import records
from vigor_allocator.journal.memory import MemoryJournal
from vigor_allocator.journal.records import FORMAT, Header, Totals, encode
from vigor_allocator.journal.redis import RedisJournal
from vigor_allocator.journal.store import (
    BatchGone,
    Capacity,
    Commit,
    JournalFull,
    JournalUnavailable,
    LeaseLost,
    MissingTestSets,
    NewBatch,
)
from vigor_allocator.redis_client import connect
from vigor_proto.rollout import Span, Trajectory, logprob_array

ROOMY = Capacity(max_bytes=1000, max_open=3, retention_s=600, lease_s=600)


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as client:
        yield client


@pytest.fixture(params=["memory", "redis"])
def make_journal(request, redis):
    def make(**changes):
        capacity = dataclasses.replace(ROOMY, **changes)
        if request.param == "memory":
            return MemoryJournal(capacity)
        return RedisJournal(capacity, redis, uuid.uuid4().hex, "one")

    return make


@pytest.fixture
def journal(make_journal):
    return make_journal()


def new(name="b", attempt="first", size=10, reserved=0, test_sets=()):
    header = encode(Header(b"{}", 1, 0.0))
    return NewBatch(name, attempt, "digest", header, {"p:0": b"x" * size}, [*test_sets], reserved)


def commit(number, status="running", **contents):
    return Commit(number, encode(Totals(scored=number)), status, b"e", **contents)


async def owned(journal, *args, **kwargs):
    return await journal.claim((await journal.accept(new(*args, **kwargs))).id)


async def used(journal):
    return (await journal.renew_leases([])).used_bytes


async def test_memory_keeps_few_batches_that_were_read_however_much_room_it_has():
    journal = MemoryJournal(dataclasses.replace(ROOMY, max_bytes=2**32))
    for name in "abcd":
        await journal.commit(await owned(journal, name, size=40 * 2**20), commit(1, "completed"))
        if name != "a":
            await journal.mark_delivered(name, "first")
    assert [name for name in "abcd" if await journal.state(name)] == ["a", "c", "d"]


async def test_the_first_batch_with_an_id_stands(journal):
    first = await journal.accept(new())
    assert (first.status, first.attempt, first.groups) == ("queued", "first", 0)
    assert await journal.accept(new(attempt="second", size=99)) == first
    assert await journal.blobs("b", "first", ["p:0", "p:1"]) == [b"x" * 10, None]
    assert await journal.state("other") is None


async def test_a_commit_is_read_back_whole_and_in_order(journal):
    lease = await owned(journal)
    binary = bytes(range(256))
    await journal.commit(lease, commit(1, groups=[b"a", b"b"], blobs={"r:0:0": binary}))
    await journal.commit(lease, commit(2, groups=[b"c"], asks=[b"?"], deleted=["p:0", "p:9"]))
    state, groups = await journal.read("b", "first", "groups", 1, 5)
    assert groups == [b"b", b"c"]
    assert (state.status, state.groups, state.asks, state.totals.scored) == ("running", 3, 1, 2)
    assert (await journal.read("b", "first", "groups", 0, 1))[1] == [b"a"]
    assert (await journal.read("b", "first", "groups", 3, 1))[1] == []
    assert await journal.blobs("b", "first", ["r:0:0", "p:0"]) == [binary, None]
    assert await used(journal) == 256 + 6


@pytest.mark.parametrize("status", ["running", "completed"])
async def test_a_commit_sent_twice_counts_once(journal, status):
    lease = await owned(journal)
    sizes = [await journal.commit(lease, commit(1, status, groups=[b"a"])) for _ in range(2)]
    assert sizes == [12, 12]
    assert (await journal.state("b")).groups == 1


async def test_only_one_replica_holds_a_batch(journal):
    await journal.accept(new())
    assert (await journal.renew_leases([])).orphans == ["b"]
    lease = await journal.claim("b")
    assert await journal.claim("b") is None
    renewal = await journal.renew_leases([lease])
    assert (renewal.lost, renewal.orphans) == ([], [])


async def test_an_owner_that_wakes_after_a_takeover_can_change_nothing(make_journal):
    journal = make_journal(lease_s=0.01)
    sleeper = await owned(journal)
    await journal.commit(sleeper, commit(1))
    await asyncio.sleep(0.03)
    heir = await journal.claim("b")
    assert (heir.fence, heir.commits) == (2, 1)
    with pytest.raises(LeaseLost):
        await journal.commit(sleeper, commit(2, groups=[b"stale"]))
    await journal.fail(sleeper, "stale")
    assert (await journal.renew_leases([sleeper])).lost == ["b"]
    await journal.commit(heir, commit(2, groups=[b"fresh"]))
    with pytest.raises(LeaseLost):
        await journal.commit(sleeper, commit(2, groups=[b"stale"]))
    state, groups = await journal.read("b", "first", "groups", 0, 9)
    assert (state.status, groups) == ("running", [b"fresh"])


async def test_a_released_batch_can_be_claimed_at_once(journal):
    first = await owned(journal)
    await journal.release(first)
    assert (await journal.claim("b")).fence == 2
    await journal.release(first)
    assert await journal.claim("b") is None


async def test_a_cancelled_batch_takes_no_more_writes(journal):
    lease = await owned(journal)
    with journal.notifier.listen("owner", "b") as changed:
        await journal.cancel_all("a new run")
        assert changed.is_set()
    with pytest.raises(LeaseLost):
        await journal.commit(lease, commit(1, "completed"))
    await journal.fail(lease, "late")
    state = await journal.state("b")
    assert (state.status, state.error) == ("cancelled", "a new run")
    assert not await journal.is_open("b")
    assert await journal.claim("b") is None


async def test_an_ended_batch_cannot_be_cancelled(journal):
    await journal.fail(await owned(journal), "broken")
    await journal.cancel("b")
    state = await journal.state("b")
    assert (state.status, state.error) == ("failed", "broken")


async def test_another_attempt_is_gone(journal):
    await journal.accept(new())
    for call in (
        lambda: journal.read("b", "other", "groups", 0, 1),
        lambda: journal.blobs("b", "other", ["p:0"]),
        lambda: journal.answer("b", "other", b"1"),
        lambda: journal.mark_delivered("unknown", "first"),
    ):
        with pytest.raises(BatchGone):
            await call()


async def test_admission_counts_open_batches(journal):
    for name in "abc":
        await journal.accept(new(name))
    with pytest.raises(JournalFull, match="max-open-batches"):
        await journal.accept(new("d"))
    await journal.cancel("a")
    assert (await journal.accept(new("d"))).is_open


async def test_a_batch_waits_for_the_room_that_an_older_one_has_reserved(journal):
    first, second = [await owned(journal, name, reserved=600) for name in "ab"]
    assert [await journal.reserve(lease) for lease in (first, second, first)] == [True, False, True]
    await journal.commit(first, commit(1, "completed"))
    assert await journal.reserve(second)
    assert await used(journal) == 611


async def test_unread_rollouts_keep_no_batch_out_and_never_hold_up_an_older_one(journal):
    older, full = [await owned(journal, name, reserved=100) for name in "ab"]
    await journal.commit(full, commit(1, "completed", blobs={"r:0:0": b"x" * 1200}))
    await journal.put_test_set("tests", b"x" * 500)
    younger = await owned(journal, "c", reserved=100)
    assert [await journal.reserve(lease) for lease in (younger, older)] == [False, True]
    with pytest.raises(JournalFull, match="prompts and test sets"):
        await journal.accept(new("d", size=500))
    await journal.mark_delivered("b", "first")
    assert await journal.reserve(younger)


async def test_a_new_run_does_not_wait_for_what_the_last_one_left_unread(journal):
    left = await owned(journal, "a")
    await journal.commit(left, commit(1, "completed", blobs={"r:0:0": b"x" * 980}))
    await journal.cancel_all("a new run")
    assert await journal.reserve(await owned(journal, "b", reserved=100))


async def test_only_a_batch_that_has_been_read_makes_way(journal):
    await journal.commit(await owned(journal, "a", size=600), commit(1, "completed"))
    with pytest.raises(JournalFull):
        await journal.accept(new("b", size=600))
    await journal.mark_delivered("a", "first")
    await journal.accept(new("small"))
    assert await journal.state("a")
    await journal.accept(new("b", size=600))
    assert await journal.state("a") is None


async def test_ended_batches_and_idle_test_sets_expire(make_journal):
    journal = make_journal(retention_s=0.01)
    await journal.accept(new("open"))
    await journal.put_test_set("idle", b"123")
    await journal.commit(await owned(journal, "ended"), commit(1, "completed", groups=[b"old"]))
    await asyncio.sleep(0.03)
    assert await used(journal) == 10
    assert await journal.state("ended") is None
    assert await journal.test_set("idle") is None
    await journal.accept(new("ended", attempt="second"))
    assert (await journal.read("ended", "second", "groups", 0, 9))[1] == []


async def test_a_test_set_stays_while_an_open_batch_names_it(journal):
    with pytest.raises(MissingTestSets) as raised:
        await journal.accept(new(test_sets=["t"]))
    assert raised.value.hashes == ["t"]
    await journal.put_test_set("t", b"x" * 600)
    for name in "ab":
        await journal.accept(new(name, test_sets=["t"]))
    await journal.cancel("a")
    with pytest.raises(JournalFull):
        await journal.put_test_set("u", b"y" * 600)
    assert await journal.test_set("t") == b"x" * 600
    await journal.cancel("b")
    await journal.put_test_set("u", b"y" * 600)
    assert await journal.test_set("t") is None


async def test_news_reaches_another_replica_of_the_namespace_only(redis):
    namespace = uuid.uuid4().hex
    one, two = (RedisJournal(ROOMY, redis, namespace, name) for name in ("one", "two"))
    lease = await owned(one)
    assert await RedisJournal(ROOMY, redis, "elsewhere", "one").state("b") is None
    with two.notifier.listen("readers", "b") as changed:
        relay = asyncio.create_task(two.relay_notifications())
        async with asyncio.timeout(60):
            await changed.wait()
            changed.clear()
            await one.commit(lease, commit(1, groups=[b"a"]))
            await changed.wait()
        await stop([relay])


async def test_writes_that_redis_lost_start_a_new_attempt(redis):
    journal = RedisJournal(ROOMY, redis, uuid.uuid4().hex, "one")
    lease = await owned(journal)
    await journal.commit(lease, commit(1))
    with pytest.raises(LeaseLost):
        await journal.commit(lease, commit(3))
    with pytest.raises(BatchGone):
        await journal.read("b", "first", "groups", 0, 1)
    assert (await journal.claim("b")).commits == 1


async def test_a_newer_format_is_refused_and_left_for_a_newer_replica(redis):
    journal = RedisJournal(ROOMY, redis, "newer", "one")
    await journal.accept(new())
    await redis.hset("vigor:{newer}:journal:batch:b", "format", FORMAT + 1)
    with pytest.raises(JournalUnavailable, match="upgrade vigor-rl"):
        await journal.state("b")
    assert await journal.claim("b") is None


SPANS = st.builds(
    lambda logprobs, version: Span(
        array("i", range(len(logprobs))), logprob_array(logprobs), version
    ),
    st.lists(st.floats(allow_nan=False, allow_infinity=False))
    | st.lists(st.floats(-9, 0, width=32)),
    st.none() | st.integers(0, 9),
)


@given(st.lists(SPANS, max_size=4).filter(lambda spans: any(span.is_sampled for span in spans)))
def test_a_trajectory_comes_back_exactly(spans):
    trajectory = Trajectory(spans=spans, text="é", finish_reason="length")
    assert records.decode_trajectory(records.encode_trajectory(trajectory)) == trajectory


def test_a_plain_rollout_is_stored_as_format_1_stores_it():
    """So replicas of either kind can share a journal, during a rolling upgrade."""
    span = Span(array("i", [1, 2]), logprob_array([-0.5, -1.1920928955078125e-07]), 3)
    blob = records.encode_trajectory(Trajectory(spans=[span], text="hi", finish_reason="stop"))
    tokens, logprobs = struct.pack("<2i", 1, 2), struct.pack("<2f", *span.logprobs)
    assert msgspec.msgpack.decode(blob)[:6] == [tokens, logprobs, "hi", "stop", 3, 3]
