"""The pool's document in Redis, which two releases share during a rolling upgrade."""

import json

import pytest

from tests.support.pools import Replica, canary_for
from tests.support.processes import ROOT
from vigor_allocator.pool.shared import document

RELEASED = json.loads((ROOT / "tests/fixtures/pool_format_1.json").read_text())
CHECK = {"token_ids": [1, 2], "logprobs": [-1.0], "tolerance": 0.25, "mean_tolerance": None}


def contains(written, stored):
    if isinstance(stored, dict):
        return all(key in written and contains(written[key], stored[key]) for key in stored)
    return written == stored


def with_engine(**fields):
    ((id, engine),) = RELEASED["members"].items()
    return RELEASED | {"members": {id: engine | fields}}


def stored_format(allocator):
    return json.loads(allocator.pool.view._document)["format"]


@pytest.mark.parametrize(
    "stored",
    [
        RELEASED,
        with_engine(label=None),
        with_engine(state="asleep", before_sleep=CHECK, group="g") | {"asleep": True},
        with_engine(state="joining", info=None, holds=None, label=None, version=None),
        with_engine(state="out", obstacle="weights", reason="why", holds=None, version=None),
        with_engine(state="updating")
        | {
            "pins": ["batch"],
            "dismissed": ["http://gone"],
            "operation": {
                "kind": "update",
                "id": "next",
                "phase": "loading",
                "weights": RELEASED["policy"] | {"id": "next", "version": 6},
                "broadcast": None,
                "cancels_batches": False,
            },
        },
    ],
    ids=["ready", "unlabelled", "asleep", "joining", "out", "updating"],
)
def test_what_the_first_release_stored_is_written_back_for_it_to_read(stored):
    state = document.decode(json.dumps(stored).encode())
    written = document.encode(state)
    assert contains(json.loads(written), stored)
    assert document.decode(written) == state
    (engine,), (stored_engine,) = state.engines.values(), stored["members"].values()
    assert engine.holds(state.policy) == bool(stored_engine["holds"])


async def test_a_stored_pool_serves_at_once_and_keeps_its_format_while_it_can(
    engine, replica, shared
):
    sim = await engine()
    sim.weights, sim.label = "/w/5", "5"
    allocator = Replica(**shared)
    stored = json.dumps(with_engine(url=sim.url)).encode()
    assert await allocator.pool.view._store.swap("", "stored", 1, stored, None)
    async with allocator:
        assert (await allocator.generate())[0].policy_version == 5 and not sim.calls
        for version, (fields, format) in enumerate(
            [({}, 1), ({"probe": True}, 2), ({}, 1), ({"adapter": "/a"}, 2)], start=6
        ):
            canary = canary_for("/w + /a" if "adapter" in fields else "/w")
            reply = await allocator.put(version, "/w", run="stored", canary=canary, **fields)
            assert (reply.status_code, stored_format(allocator)) == (200, format)
