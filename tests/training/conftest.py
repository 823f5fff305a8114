import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import vigor_server
from tests.support.training import PLUGIN, ROW_PLUGIN, Experiment, write_experiment


@pytest.fixture(scope="session")
def services(tiny_model):
    engine = vigor_server("engine", "--model", tiny_model)
    verifier = vigor_server("verifier", "--plugin", PLUGIN, "--plugin", ROW_PLUGIN, "--workers", 1)
    allocator = vigor_server("allocator", "--engine", engine.url, "--verifier", verifier.url)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        list(threads.map(stack.enter_context, (engine, verifier, allocator)))
        yield {"engine": engine, "verifier": verifier, "allocator": allocator}


@pytest.fixture
def config_file(tmp_path, tiny_model):
    return write_experiment(tmp_path, tiny_model)


@pytest.fixture
def experiment(config_file, services):
    return Experiment(config_file, services["allocator"].url)
