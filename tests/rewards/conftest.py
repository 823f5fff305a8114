import pytest

from tests.support.mock_judge import mock_judge
from tests.support.verifiers import running_verifier

PLUGINS = ("async_fragile", "meeting", "endings")


@pytest.fixture(scope="session")
def shared_judge():
    with mock_judge() as running:
        yield running


@pytest.fixture
def judge(shared_judge):
    shared_judge.reset()
    return shared_judge


@pytest.fixture(scope="session")
def verifier(shared_judge):
    flags = [*shared_judge.flags, "--judge-api-key", "sk-secret", "--judge-concurrency", 100]
    flags += [f"--plugin=tests.support.reward_plugins:{name}" for name in PLUGINS]
    with running_verifier(*flags) as running:
        yield running
