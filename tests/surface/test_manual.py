import re
import subprocess

import pytest

from tests.support.docs import PAGES, blocks, config_keys, examples
from tests.support.processes import ROOT

TASK_PAGES = [
    "datasets",
    "rewards",
    "agents",
    "training",
    "gpu",
    "compare",
    "concepts",
    "not-learning",
]


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)$", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_code_and_configs_name_exist():
    search = ["git", "grep", "-hoE", r"docs/[a-z-]+\.md(#[a-z-]+)?", "--", ":!tests/fixtures"]
    for name in set(subprocess.check_output(search, cwd=ROOT, text=True).split()):
        path, _, anchor = name.partition("#")
        assert path in PAGES
        assert not anchor or anchor in anchors(ROOT / path), name


@pytest.mark.parametrize("page", TASK_PAGES)
def test_the_config_keys_that_a_task_page_names_exist(page):
    keys, text = config_keys(), (ROOT / f"docs/{page}.md").read_text()
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = set(re.findall(rf"`((?:{sections})\.\w+)`", text))
    assert named
    assert {name for name in named if not name.endswith((".py", ".toml", ".json"))} <= keys


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in (ROOT / "README.md").read_text()] == []


def test_the_readmes_first_commands_are_targets():
    _, targets = examples("README.md", "sh")
    planned = subprocess.check_output(["bash", "-ec", targets.replace("make", "make -n")], cwd=ROOT)
    assert b"vigor train configs/quickstart.toml" in planned
    assert b"pytest" in planned


def test_the_readmes_python_is_the_example_that_its_own_page_runs():
    assert examples("README.md", "python")[0] == blocks("docs/python.md")[0].text


def test_the_architecture_page_names_files_that_exist():
    listed = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 40
    assert [name for name in named if not any(f"/{name}" in f"/{file}" for file in listed)] == []
