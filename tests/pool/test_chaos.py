"""Restarts, faults and updates at random moments. No rollout may carry the wrong version."""

import asyncio
import itertools
import random

import pytest

from tests.support import simulated_model as model
from tests.support.pools import prompt
from tests.support.simulated_engine import LAUNCH_WEIGHTS

VERSIONS = 8


def weights_of(version):
    return f"/w/{version}" if version else LAUNCH_WEIGHTS


def expected_tokens(prompt, seed, version):
    key, weights = model.digest(prompt), weights_of(version)
    draw, rate = random.Random(f"{seed} {key} {weights}"), model.pass_rate(prompt)
    completion = model.Completion(draw, 12, 0.8, 1024, rate, key, weights, ())
    return [int(token) for token in completion.column("ids").split(",")]


@pytest.mark.parametrize("seed", [0, 1])
async def test_every_rollout_comes_from_the_version_it_names(engine, replica, shared, seed):
    chance, names = random.Random(seed), itertools.count()
    sims = [await engine(dialect, step_ms=1) for dialect in ("vllm", "vllm", "sglang")]
    replicas = [await replica(*sims, **shared) for _ in range(2)]
    seen, is_over = set(), False

    async def submit(allocator, pinned):
        while not is_over:
            name = next(names)
            session = await allocator.open(str(name), pin_policy=pinned)
            prepared = await session.prepare(prompt(1, name))
            samples = [
                sample
                for seeds in (range(2), range(2, 6))
                for sample in await asyncio.gather(*(session.start(prepared, s) for s in seeds))
            ]
            await allocator.pool.unpin(str(name))
            for index, sample in enumerate(samples):
                wanted = expected_tokens([1, name], index, sample.policy_version)
                assert list(sample.token_ids) == wanted
                assert model.mislabelled_tokens(sample, weights_of) == 0
            versions = {sample.policy_version for sample in samples}
            assert len(versions) == 1 or not pinned
            seen.update(versions)

    async def disturb():
        sim = chance.choice(sims)
        sim.faults.append(chance.choice([503, "abort", "reset", "garbage"]))
        await asyncio.sleep(chance.random() / 10)
        if chance.random() < 0.5:
            await sim.stop()
            sim.relaunch()
            await sim.start()
        await asyncio.sleep(chance.random() / 10)

    async with asyncio.timeout(300), asyncio.TaskGroup() as tasks:
        for allocator, pinned in itertools.product(replicas, (True, False)):
            tasks.create_task(submit(allocator, pinned))
        for version in range(1, VERSIONS + 1):
            await disturb()
            if chance.random() < 0.3:
                assert (await chance.choice(replicas).put(version, "/w/missing")).status_code != 200
            disturbance = tasks.create_task(disturb())
            while (await chance.choice(replicas).put(version, f"/w/{version}")).status_code != 200:
                await asyncio.sleep(0.05)
            await disturbance
        is_over = True
    assert len(seen) > 2
