"""The examples and flags in docs/engines.md."""

import os
import subprocess

from tests.support.docs import examples
from tests.support.processes import ROOT, vigor_server
from tests.support.simulated_engine import SimulatedEngine
from vigor_allocator.pool.settings import PoolSettings
from vigor_service.settings import ServerSettings


def test_the_examples_add_an_engine_and_update_it():
    with (
        SimulatedEngine().in_thread() as engine,
        vigor_server("allocator", ready_path="/healthz") as allocator,
    ):
        env = os.environ | {"ALLOCATOR": allocator.url, "ENGINE": engine.url, "no_proxy": "*"}
        for example in examples("docs/engines.md", "sh"):
            subprocess.run(["sh", "-ec", example], env=env, check=True, timeout=120)
        assert (engine.weights, engine.label) == ("/weights/v1", "1")


def test_every_flag_is_documented():
    page = (ROOT / "docs/engines.md").read_text()
    for name in PoolSettings.model_fields.keys() - ServerSettings.model_fields.keys():
        assert f"`--{name.replace('_', '-')}" in page
