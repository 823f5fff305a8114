"""Loads that must not be sent, and engines after a load or a broadcast has failed."""

import asyncio
import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.pools import canary_for, eventually
from vigor_allocator.pool.types import PoolError

TENSORS = {
    "model.embed_tokens.weight": (8, 4),
    "model.layers.0.mlp.up_proj.weight": (6, 4),
    "model.layers.1.mlp.up_proj.weight": (6, 4),
}
UP = "model.layers.1.mlp.up_proj.weight"


def write(folder, tensors=TENSORS, **config):
    folder.mkdir()
    config = {"hidden_size": 4, "num_hidden_layers": 2, **config}
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {name: np.zeros(shape, "float32") for name, shape in tensors.items() if shape}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def altered(file, change):
    def make(folder):
        path = write(folder) / file
        path.write_bytes(change(path.read_bytes() if path.exists() else b""))

    return make


def index(**files):
    return altered("model.safetensors.index.json", lambda _: json.dumps(files).encode())


UNFIT = [
    (lambda x: write(x, hidden_size=8), "its hidden_size is 8, not 4"),
    (lambda x: write(x, text_config={"num_hidden_layers": 3}), "num_hidden_layers is 3, not 2"),
    (lambda x: write(x, TENSORS | {UP: (7, 4)}), f"{UP} has the shape [7, 4], and the engine's"),
    (lambda x: write(x, TENSORS | {UP: None}), f"it lacks the tensor {UP}"),
    (altered("model.safetensors", lambda data: data[:-1]), "where its header says"),
    (altered("model.safetensors", lambda _: b""), "not a whole safetensors file"),
    (altered("model.safetensors", lambda _: b"version https://git-lfs"), "not a whole"),
    (altered("model.safetensors", lambda _: struct.pack("<Q", 2) + b"[]"), "not a whole"),
    (index(weight_map={UP: "model-2.safetensors"}), "lacks model-2.safetensors"),
    (index(weight_map={"other": "model.safetensors"}), "files lack other"),
    (index(), "index.json is damaged"),
]


def states(allocator, sims):
    return sorted(allocator.member(sim).state for sim in sims)


async def test_a_folder_that_does_not_fit_reaches_no_engine(engine, replica, tmp_path):
    launch = str(write(tmp_path / "launch"))
    sims = [await engine(dialect, weights=launch) for dialect in ("vllm", "sglang")]
    allocator = await replica(*sims)
    for number, (make, cause) in enumerate(UNFIT):
        make(folder := tmp_path / str(number))
        refusal = await allocator.put(1, str(folder))
        assert refusal.status_code == 422 and cause in refusal.json()["detail"]
        assert states(allocator, sims) == ["ready"] * 2 and not any(sim.calls for sim in sims)


async def test_what_checkpoints_may_leave_out_or_rename_is_sent(engine, replica, tmp_path):
    extra = ("model.layers.2.draft.weight", "visual.blocks.0.fc.weight", "model.layers.0.inv_freq")
    launch = write(tmp_path / "launch", TENSORS | dict.fromkeys(extra, (2,)))
    allocator = await replica(sim := await engine(weights=str(launch)))
    renamed = {f"language_{name}": shape for name, shape in TENSORS.items()}
    for version, tensors in enumerate([TENSORS | {"lm_head.weight": (8, 4)}, renamed], start=1):
        folder = str(write(tmp_path / str(version), tensors))
        assert ((await allocator.put(version, folder)).status_code, sim.weights) == (200, folder)


async def test_without_the_launch_folder_the_last_version_shows_the_shapes(
    engine, replica, tmp_path
):
    allocator = await replica(await engine("sglang"))
    assert (await allocator.put(1, str(write(tmp_path / "1")))).status_code == 200
    refusal = await allocator.put(2, str(write(tmp_path / "2", TENSORS | {UP: (7, 4)})))
    assert "has the shape [7, 4]" in refusal.json()["detail"]


async def test_an_engine_on_a_quantized_checkpoint_gets_no_plain_one(engine, replica, tmp_path):
    launch = write(tmp_path / "launch", quantization_config={"quant_method": "fp8"})
    allocator = await replica(await engine(weights=str(launch)))
    assert "quantized" in (await allocator.put(1, str(write(tmp_path / "1")))).json()["detail"]


async def test_a_folder_out_of_sight_costs_one_engine_at_most(engine, replica, dialect):
    sims = [await engine(dialect, load_s=0.3) for _ in range(3)]
    allocator = await replica(*sims)
    refusal = await allocator.put(1, "/w/misshapen")
    assert refusal.status_code == 422
    assert {"vllm": "restarted", "sglang": "wrong shape"}[dialect] in refusal.json()["detail"]
    assert states(allocator, sims) == ["out", "ready", "ready"]


@pytest.mark.parametrize(("path", "shards"), [("/w/misshapen", 1), ("/w/missing", 2)])
async def test_vllm_is_not_trusted_after_a_failed_load_until_it_restarts(
    engine, replica, path, shards
):
    sim = await engine()
    sim.shards = shards
    allocator = await replica(sim)
    await allocator.put(1, "/w/1")
    assert (await allocator.put(2, path)).status_code == 422
    # Nor by an allocator with no record of the failure.
    for each in (allocator, await replica(sim, ready=False)):
        for update in ({"path": "/w/2"}, {}):
            refusal = await each.put(2, **update)
            assert refusal.status_code == 503 and "restarted" in refusal.json()["detail"]
    await each.__aexit__()
    assert (sim.label, sim.counts["/collective_rpc"]) == ("restart-needed", 2)
    sim.relaunch()
    assert (await allocator.generate())[0].policy_version == 1
    assert sim.requests[0]["weights"] == "/w/1"


async def broadcast(allocator, version, *names):
    ids = [each["id"] for each in (await allocator.http.get("/v1/engines")).json()["engines"]]
    group = {"name": "-".join(names), "address": "127.0.0.1", "port": 1, "engines": ids}
    buckets = [[{"name": name, "dtype": "float32", "shape": [1]}] for name in names]
    fields = {"broadcast": {"groups": [group], "buckets": buckets}}
    return await allocator.put(version, canary=canary_for("broadcast"), **fields)


async def test_a_broadcast_that_fails_halfway_blocks_no_other(engine, replica, dialect):
    allocator = await replica(sim := await engine(dialect))
    assert (await broadcast(allocator, 1, "a", "lost", "b")).status_code == 422
    assert not sim.has_open_update
    assert (await broadcast(allocator, 1, "a", "b")).status_code == 200


@pytest.mark.parametrize(("dialect", "shards"), [("sglang", 1), ("vllm", 1), ("vllm", 2)])
async def test_a_broadcast_whose_allocator_died_blocks_no_other(engine, replica, dialect, shards):
    sim = await engine(dialect)
    sim.shards = shards
    bucket = "/update_weights" if dialect == "vllm" else "/update_weights_from_distributed"
    sim.broken_routes[bucket] = "hang"
    dying = await replica(sim)
    sending = asyncio.create_task(broadcast(dying, 1, "a"))
    await eventually(lambda: sim.counts[bucket])
    await dying.__aexit__()
    sending.cancel()
    await sim.stop()
    sim.broken_routes.clear()
    allocator = await replica(await sim.start(), ready=False)
    await allocator.sees("out", sim)
    assert (await broadcast(allocator, 1, "a", "b")).status_code == 200


async def test_sglang_with_data_parallelism_is_kept_out_of_broadcasts(engine, replica):
    sim = await engine("sglang")
    sim.server_info["dp_size"] = 2
    allocator = await replica(sim)
    (listed,) = (await allocator.http.get("/v1/engines")).json()["engines"]
    assert not listed["takes_broadcast"]
    assert (await broadcast(allocator, 1, "a")).status_code == 409 and not sim.calls


async def test_sglang_is_left_alone_while_it_warms_up(engine, replica):
    sim = await engine("sglang")
    sim.is_warming_up = True
    allocator = await replica(sim, ready=False)
    await eventually(lambda: allocator.member(sim) and allocator.member(sim).reason)
    assert (await allocator.put(1, "/w/1")).status_code == 503
    assert allocator.member(sim).state == "joining" and not sim.calls
    sim.is_warming_up = False
    await allocator.sees("ready", sim)


@pytest.mark.parametrize("route", ["/release_memory_occupation", "/resume_memory_occupation"])
async def test_a_new_leader_does_not_sleep_or_wake_sglang_twice(engine, replica, shared, route):
    sim = await engine("sglang")
    first = await replica(sim, **shared)
    second = await replica(sim, **shared)
    # The engine does the work, and its leader dies before it has the answer.
    sim.withheld_routes.add(route)

    async def sleep_and_wake():
        return [(await second.http.post(f"/v1/engines/{x}")).status_code for x in ("sleep", "wake")]

    working = asyncio.create_task(sleep_and_wake())
    await eventually(lambda: route in (path for path, _ in sim.calls))
    await first.__aexit__()
    sim.withheld_routes.clear()
    assert (await working, sim.counts["crashes"]) == ([200, 200], 0)
    assert await second.generate()


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"temperature": 2.5}, "0.01 to 2, not 2.5"),
        ({"temperature": 0.001}, "0.01 to 2, not 0.001"),
        ({"stop": list("abcde")}, "VLLM_MAX_STOP_STRINGS=5"),
    ],
)
async def test_sampling_beyond_vllm_fails_the_batch_or_goes_elsewhere(
    engine, replica, sampling, cause
):
    vllm, sglang = await engine(), await engine("sglang")
    allocator = await replica(vllm)
    with pytest.raises(PoolError, match=cause):
        await allocator.generate(sampling=sampling)
    await allocator.http.post("/v1/engines", json={"url": sglang.url})
    await allocator.sees("ready", sglang)
    assert await allocator.generate(4, sampling=sampling) and not vllm.requests


async def test_a_cache_smaller_than_sglangs_context_counts_as_its_context(engine, replica):
    sim = await engine("sglang")
    sim.server_info["max_req_input_len"] = 100 - 6
    allocator = await replica(sim)
    await allocator.generate()
    assert sim.requests[0]["sampling_params"]["max_new_tokens"] == 100 - 2 - 3
    assert (await allocator.http.get("/v1/engines")).json()["engines"][0]["context_length"] == 100
