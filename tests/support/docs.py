"""The examples in the README and the manual."""

import re
from dataclasses import dataclass

from tests.support.processes import ROOT

_BLOCK = re.compile(r"^(?:<!-- needs: (.+?) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    needs: str
    language: str
    text: str


def blocks(page):
    """Every fenced block of a page, such as `docs/rest.md`."""
    return [Block(*found) for found in _BLOCK.findall((ROOT / page).read_text())]


def examples(page, language):
    """The text of a page's blocks in one language that need nothing special to run."""
    found = [b.text for b in blocks(page) if b.language == language and not b.needs]
    assert found, f"{page} has no {language} example"
    return found
