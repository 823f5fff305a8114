"""The examples in the README and the manual.

tests/surface/test_examples.py reads the tests' calls of `examples`, `example` and `walk_through` to
see that no example is left out, so give them literal arguments.
"""

import re
from dataclasses import dataclass

from tests.support.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
_HEADING_OR_BLOCK = re.compile(
    r"^## ([^\n]*)$|^(?:<!-- needs: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S
)


@dataclass(frozen=True)
class Block:
    section: str
    needs: str
    language: str
    text: str

    @property
    def file_name(self):
        """A block that the reader is to save names its file in a comment on its first line."""
        named = re.match(r"# ([\w-]+\.(?:py|toml))\n", self.text)
        return named and named[1]


def blocks(page):
    """Every fenced block of a page, such as `docs/rest.md`."""
    found, section = [], ""
    for heading, *block in _HEADING_OR_BLOCK.findall((ROOT / page).read_text()):
        section = heading or section
        if not heading:
            found.append(Block(section, *block))
    return found


def examples(page, language):
    """The text of a page's blocks in one language that need nothing special to run."""
    found = [b.text for b in blocks(page) if b.language == language and not b.needs]
    assert found, f"{page} has no {language} example"
    return found


def example(page, piece):
    """The text of the one block of a page that contains `piece`."""
    found = [b.text for b in blocks(page) if piece in b.text]
    assert len(found) == 1, f"{page} has {len(found)} examples with {piece!r}"
    return found[0]


def walk_through(page):
    """The blocks of a page's section "Walk-through", in order."""
    found = [b for b in blocks(page) if b.section == "Walk-through"]
    assert found, f"{page} has no walk-through"
    return found


def config_keys():
    """Every key of a run's config as the manual writes it, such as `rewards.NAME.weight`."""
    from tools.configuration_page import config_tables

    return {
        f"{title[1:].partition(']')[0]}.{key}"
        for title, model in config_tables()
        for key in (model.model_fields if model else ["name"])
    }
