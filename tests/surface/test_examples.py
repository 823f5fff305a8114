"""Every example of the manual is taken by a test, and those that cannot run here still parse."""

import ast
import re
import shlex
import subprocess
import tomllib
from importlib import import_module

import pytest

from tests.support import docs
from tests.support.docs import PAGES, blocks
from tests.support.processes import ROOT
from vigor_cli.commands.serve import parse_settings
from vigor_cli.main import main

RUNNABLE = {"sh", "python", "toml", "yaml"}
READERS = {"examples", "example", "walk_through"}


def taken_by(source):
    """The page and text of each example that a test's source takes."""
    if not any(f"{reader}(" in source for reader in READERS):
        return
    for parent in ast.walk(ast.parse(source)):
        for call in ast.iter_child_nodes(parent):
            if not (isinstance(call, ast.Call) and getattr(call.func, "id", "") in READERS):
                continue
            if not call.args or not all(isinstance(each, ast.Constant) for each in call.args):
                continue
            page, *rest = (each.value for each in call.args)
            found = getattr(docs, call.func.id)(page, *rest)
            if call.func.id == "example":
                texts = [found]
            elif call.func.id == "walk_through":
                texts = [block.text for block in found]
            else:
                texts = used_of(found, parent)
            yield from ((page, text) for text in texts)


def used_of(texts, parent):
    """Those of a list of examples that the code around it is sure to use."""
    match parent:
        case ast.Subscript(slice=ast.Constant(value=index)):
            return [texts[index]]
        case ast.Assign(targets=[ast.Tuple(elts=names) | ast.List(elts=names)]):
            skipped = {i for i, name in enumerate(names) if getattr(name, "id", "") == "_"}
            return [text for index, text in enumerate(texts) if index not in skipped]
        case ast.For() | ast.comprehension(ifs=[]) | ast.Starred() | ast.Call():
            return texts
    return []


@pytest.fixture(scope="module")
def taken():
    files = (ROOT / "tests").rglob("test_*.py")
    return {each for file in files for each in taken_by(file.read_text())}


@pytest.mark.parametrize(
    ("use", "count"),
    [
        ("for text in {}: ...", 2),
        ("first, second = {}", 2),
        ("_, second = {}", 1),
        ("{}[0]", 1),
        ("{}[1:]", 0),
        ("[text for text in {} if 'x' in text]", 0),
        ("unused = {}", 0),
    ],
)
def test_only_examples_that_a_test_uses_count(use, count):
    assert len(set(taken_by(use.format("examples('README.md', 'sh')")))) == count


@pytest.mark.parametrize("page", PAGES)
def test_each_example_has_a_test_or_says_what_it_needs(page, taken):
    assert {block.needs for block in blocks(page)} <= {"", "gpu", "docker", "kubernetes"}
    assert {block.language for block in blocks(page)} <= {*RUNNABLE, "json", "text", ""}
    assert len(re.findall(r"(?m)^\s*```", (ROOT / page).read_text())) == 2 * len(blocks(page))
    runnable = [b.text for b in blocks(page) if b.language in RUNNABLE and not b.needs]
    assert [text for text in runnable if (page, text) not in taken] == []


@pytest.mark.parametrize("page", PAGES)
def test_each_example_parses(page, monkeypatch):
    monkeypatch.setenv("VIGOR_API_KEY", "a-secret")
    for block in blocks(page):
        if block.language == "toml":
            tomllib.loads(block.text)
        elif block.language == "python":
            ast.parse(block.text)
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True, timeout=120)
            for arguments in vigor_commands(block.text):
                assert_accepted(arguments, monkeypatch)


def vigor_commands(script):
    calls = re.findall(
        r"(?m)(?:^|&& |/bin/|-m )vigor(?:_cli)? ([^&>|\n]+)", script.replace("\\\n", "")
    )
    return [shlex.split(call, comments=True) for call in calls]


def assert_accepted(arguments, monkeypatch):
    """The command's flags, and the config keys among them, exist. Nothing is run."""
    parsed = []
    monkeypatch.setattr(import_module(f"vigor_cli.commands.{arguments[0]}"), "run", parsed.append)
    assert main(arguments) == 0
    if arguments[0] == "serve":
        parse_settings(parsed[0].service, parsed[0].flags)
    flags = [each for each in getattr(parsed[0], "overrides", []) if each.startswith("--")]
    keys = {re.sub(r"^rewards\.\w+", "rewards.NAME", f[2:].partition("=")[0]) for f in flags}
    assert keys <= docs.config_keys()
