"""The trainer waits out its services for as long as a batch would, and says so."""

import time
from types import SimpleNamespace

from tests.support.processes import free_port
from tests.support.training import steps
from vigor_client import Client, _retries
from vigor_client._io import BlockingIo
from vigor_trainer.loop.pushes import Pushes


def test_an_engine_that_is_away_for_ten_minutes_at_a_push(
    experiment, services, monkeypatch, capsys
):
    start, skipped_s = Pushes.start, 0

    def replace_engine(url):
        with Client(experiment.url) as client:
            client.remove_engine(client.engines()[0].id)
            client.add_engine(url)

    def start_without_an_engine(self, version):
        if version == 1:
            replace_engine(f"http://127.0.0.1:{free_port()}")
            monkeypatch.setattr(BlockingIo, "sleep", skip_a_minute)
        start(self, version)

    async def skip_a_minute(*_):
        nonlocal skipped_s
        if (skipped_s := skipped_s + 60) == 600:
            replace_engine(services["engine"].url)
            monkeypatch.undo()

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped_s)
    monkeypatch.setattr(_retries, "time", clock)
    monkeypatch.setattr(Pushes, "start", start_without_an_engine)
    try:
        assert len(steps(experiment.train("run", "--run.steps=2"))) == 2
    finally:
        if skipped_s < 600:
            replace_engine(services["engine"].url)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "waited" in line]
    assert 2 < len(warnings) < 6
    assert "for policy version 1" in warnings[-1] and "no engine can serve" in warnings[-1]
