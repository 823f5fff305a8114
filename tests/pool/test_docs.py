"""The examples in docs/engines.md."""

import os
import subprocess

from tests.support.docs import examples
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine


def test_the_examples_add_an_engine_and_update_it():
    with (
        SimulatedEngine().in_thread() as engine,
        vigor_server("allocator", ready_path="/healthz") as allocator,
    ):
        env = os.environ | {"ALLOCATOR": allocator.url, "ENGINE": engine.url, "no_proxy": "*"}
        for example in examples("docs/engines.md", "sh"):
            subprocess.run(["sh", "-ec", example], env=env, check=True, timeout=120)
        assert (engine.weights, engine.label) == ("/weights/v1", "1")
