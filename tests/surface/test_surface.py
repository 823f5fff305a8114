import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from tools.generate import generated_files
from tools.public_surface import public_surface

PINNED = ROOT / "tests/fixtures/public_surface.txt"


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_every_key_and_flag_has_its_meaning():
    rows = (ROOT / "docs/configuration.md").read_text().splitlines()
    assert [row for row in rows if row.endswith("|  |")] == [], "give the field a docstring"


def test_the_public_surface_is_the_pinned_one():
    """A released line may gain names, and never loses one.

    After an addition: python -m tools.public_surface > tests/fixtures/public_surface.txt
    """
    assert public_surface() == PINNED.read_text().splitlines()


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("vigor_cli.main", "pydantic"),
        ("vigor_client", "numpy"),
        ("vigor_integrations", "pydantic"),
        ("vigor_allocator.app", "torch"),
        ("vigor_verifier.app", "torch"),
        ("vigor_cli.commands.train", "pydantic"),
        ("vigor_cli.training", "torch"),
    ],
)
def test_light_parts_import_nothing_heavy(module, heavy):
    program = f"import sys, {module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
