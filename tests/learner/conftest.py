import pytest

from tests.support.learning import load, random_groups


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


@pytest.fixture
def groups(model):
    return random_groups(model)
