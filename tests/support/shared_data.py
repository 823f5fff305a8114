"""Public datasets, which are not part of the repository."""

import os
from pathlib import Path

import pytest

from tests.support.processes import ROOT

DATA = Path(os.environ.get("VIGOR_TEST_DATA", ROOT.parent / "shared" / "data"))


def public_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"the public dataset {name} is absent; set VIGOR_TEST_DATA to its folder")
    return DATA / name
