"""Engines that go away in a run that broadcasts its weights, and so leaves them no folder."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.allocators import allocator, batch_of, eventually
from tests.support.simulated_engine import SimulatedEngine
from vigor_client import AsyncClient, BatchFailed
from vigor_proto import Engine, PolicyUpdate, VigorError
from vigor_trainer import connection
from vigor_trainer.connection import Watch
from vigor_trainer.publish import broadcast
from vigor_trainer.publish.broadcast import Broadcaster


@pytest.mark.parametrize("patience_s", [600, 3600])
def test_a_broadcast_waits_for_an_engine_as_long_as_it_is_told(monkeypatch, patience_s):
    sleeps = []
    clock = SimpleNamespace(monotonic=lambda: 60 * len(sleeps), sleep=sleeps.append)
    monkeypatch.setattr(broadcast, "time", clock)
    engine = Engine(id="a", url="http://a", state="out", workers=1, takes_broadcast=False)
    client = SimpleNamespace(
        engines=lambda: [engine] if clock.monotonic() > 1800 else [],
        set_policy=lambda update: update.version,
    )

    def push():
        return Broadcaster(client, None, patience_s).push(PolicyUpdate(version=7), [], lambda: "/7")

    if patience_s > 1800:
        assert push() == 7
    else:
        with pytest.raises(VigorError, match="no engine has answered for 600 s"):
            push()


async def test_a_run_stops_once_no_engine_can_get_its_weights_back(monkeypatch):
    monkeypatch.setattr(connection, "_WATCH_EVERY_S", 0.1)
    warnings = []
    async with SimulatedEngine() as engine, allocator(engine=[engine.url]) as api:
        url = str(api.base_url)
        await api.put("/v1/policy", json={"version": 1, "run": "r"})
        engine.relaunch()
        async with AsyncClient(url) as client, asyncio.timeout(60):

            def stream(name, **settings):
                batch = batch_of(1, name, task={"type": "external"}, **settings)
                return client.run(batch, rewards=lambda asked: [1.0] * len(asked))

            with closing(Watch([url], warnings.append)) as watch:
                # As in `vigor eval`: the run that owns the engines may still push.
                watch.batch_id, visitor = "visitor", asyncio.create_task(stream("visitor"))
                await eventually(lambda: sum("no rollout is" in each for each in warnings) > 2)
                assert not visitor.done()
                visitor.cancel()
                watch.batch_id = "step"
                with pytest.raises(BatchFailed, match="cancelled"):
                    await stream("step", run="r")
    assert any("every engine has lost policy version 1" in each for each in warnings)
