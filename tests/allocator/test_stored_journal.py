"""Every later version must finish a batch that an earlier one left half done.

After raising `FORMAT`, run this file once with `VIGOR_TEST_RECORD=1` to add its fixture.
"""

import base64
import json
import os
import time
from types import SimpleNamespace

import pytest

from tests.support.allocators import allocator, batch_of, eventually, uniform
from tests.support.processes import ROOT
from vigor_allocator.journal.records import FORMAT
from vigor_allocator.pool.shared.state import engine_id
from vigor_allocator.redis_client import connect
from vigor_client import AsyncClient

FOLDER = ROOT / "tests/fixtures/journals"


def prefix(shared):
    return f"vigor:{{{shared['namespace']}}}:journal:"


def half_external_batch():
    batch = batch_of(5, sampling={"max_tokens": 16})
    batch["prompts"][0] |= {"task": {"type": "external"}, "metadata": {"row": 7}}
    batch["prompts"][1] |= {"token_ids": None, "text": "hi"}
    batch["prompts"][2] |= {"token_ids": [-1]}
    return batch


async def dump(shared):
    """As commands, which any version of Redis takes. Binary values are in base64."""
    commands = []
    async with connect(shared["redis"]) as redis:
        for key in sorted(await redis.keys(prefix(shared) + "*")):
            name = key.decode().removeprefix(prefix(shared))
            match await redis.type(key):
                case b"hash":
                    rows = [("HSET", *pair) for pair in (await redis.hgetall(key)).items()]
                case b"stream":
                    rows = [
                        ("XADD", at, b"v", entry[b"v"]) for at, entry in await redis.xrange(key)
                    ]
                case b"zset":
                    rows = [("ZADD", b"0", member) for member in await redis.zrange(key, 0, -1)]
            for verb, *words, value in rows:
                text = [word.decode() for word in words]
                commands.append([verb, name, *text, base64.b64encode(value).decode()])
    return commands


async def record(flags, shared, engine, verifier):
    async with allocator(**flags, **shared, lookahead=False) as api:
        await api.submit(batch := half_external_batch())
        await api.until(lambda progress: progress["rollouts"] == 6)
        verifier.gate.clear()
        rewards = [{"prompt_id": "p0", "index": index, "reward": index} for index in range(2)]
        await api.post("/v1/batches/batch/rewards", json={"rewards": rewards})
        await eventually(lambda: verifier.received == 10)
        groups = []
        async for line in (lines := api.lines()):
            groups += [line] if line["type"] == "group" else []
            if len(groups) == 3:
                await lines.aclose()
        engine.gate.clear()
        await api.submit(batch_of(1, "interrupted", strategy=uniform(1), pin_policy=False))
        await eventually(lambda: engine.running)
        await api.delete(f"/v1/engines/{engine_id(engine.url)}")
        await eventually(lambda: api.metric("interruptions_total"))
    stored = {"at": time.time(), "batch": batch, "groups": groups, "redis": await dump(shared)}
    (FOLDER / f"format-{FORMAT}.json").write_text(json.dumps(stored) + "\n")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
async def test_a_stored_batch_is_read_and_finished(
    version, start, flags, shared, engine, verifier, monkeypatch
):
    if os.environ.get("VIGOR_TEST_RECORD") and version == FORMAT:
        await record(flags, shared, engine, verifier)
        pytest.skip("recorded")
    stored = json.loads((FOLDER / f"format-{version}.json").read_text())
    async with connect(shared["redis"]) as redis:
        for verb, name, *words, value in stored["redis"]:
            key = prefix(shared) + name
            await redis.execute_command(verb, key, *words, base64.b64decode(value))
    # Its deadline has passed since.
    monkeypatch.setattr(
        "vigor_allocator.run.owner.time",
        SimpleNamespace(time=lambda: stored["at"], monotonic=time.monotonic),
    )

    api = await start(**shared, lookahead=False)
    async with AsyncClient(str(api.base_url)) as client:
        result = await client.run(stored["batch"], lambda asked: [r.index % 2 for r in asked])
    groups, _ = await api.read()
    for old, new in zip(stored["groups"], groups[:3], strict=True):
        assert {key: new[key] for key in old if key != "rollouts"}.items() <= old.items()
        for before, after in zip(old["rollouts"], new["rollouts"], strict=True):
            assert before.items() <= after.items()
    assert len(result.groups[0].rollouts) == 30
    assert result.summary.rollouts == 40
    if version >= 2:
        [rollout] = (await api.read("interrupted"))[0][0]["rollouts"]
        assert [1, 2, *rollout["token_ids"][:5]] in [each["prompt"] for each in engine.requests]
    assert len(engine.requests) == 8 + 16 + (version >= 2)
