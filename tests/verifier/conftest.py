import pytest

from tests.support.verifiers import running_verifier


@pytest.fixture(scope="session")
def verifier():
    plugins = ["--plugin", "examples/countdown_reward.py:countdown"]
    with running_verifier("--max-pending", 2000, *plugins) as running:
        yield running
