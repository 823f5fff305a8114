from tests.support.docs import examples
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine


def test_the_sdk_page_runs():
    names = {}
    with (
        SimulatedEngine().in_thread() as engine,
        vigor_server("verifier", "--workers=1") as verifier,
        vigor_server("allocator", "--engine", engine.url, "--verifier", verifier.url) as allocator,
    ):
        batch, stream, _, _, training = examples("docs/sdk.md", "python")
        for example in (batch, stream, training):
            exec(example.replace("http://127.0.0.1:8700", allocator.url), names)
    assert names["groups"].summary.rollouts == 128
