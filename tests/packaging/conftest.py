"""Installs into clean environments, outside the checkout. `make test-install` runs these."""

import shutil

import pytest

from tests.support.environments import Environment


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")
