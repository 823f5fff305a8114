import os
import signal
import tempfile
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.processes import redis_server

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the constants in whichever of our modules are imported by then. Its examples
# would change with the order of the tests and with any edit, and no setting turns that off.
mock.patch.object(providers, "_get_local_constants", providers.Constants).start()

TEARDOWN_LIMIT_S = 120


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """pytest-timeout stops its timer when a test fails, so a hung teardown would wait for ever."""

    def fail(*_):
        pytest.fail(f"the teardown hung for {TEARDOWN_LIMIT_S} s")

    previous = signal.signal(signal.SIGALRM, fail)
    # Repeated, since each later finalizer may wait for the same stuck task.
    signal.setitimer(signal.ITIMER_REAL, TEARDOWN_LIMIT_S, 10)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """For what torchrun, the engines and killed processes leave behind."""
    # Not inside pytest's folder, whose path is too long for a Unix socket, and not around it.
    tmp_path_factory.getbasetemp()
    with (
        tempfile.TemporaryDirectory(prefix="tests-", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama, with a tokenizer and a chat template."""
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
