import shlex
import shutil
import tomllib
from importlib.metadata import EntryPoint

import pytest

from tests.support.docs import example, examples
from tests.support.plans import scripted
from tests.support.processes import ROOT
from vigor_cli.main import main
from vigor_core import Planner, Recipe, Rules
from vigor_core.advantages import ADVANTAGES, Grpo
from vigor_core.filters import FILTERS
from vigor_core.registry import ENTRY_POINT_GROUP
from vigor_core.revisits import REUSES, TEMPERATURES
from vigor_core.selectors import SELECTORS
from vigor_core.strategies import BUILT_IN
from vigor_proto import Method
from vigor_proto.batches import Allocation


@pytest.mark.parametrize("kinds", [BUILT_IN, SELECTORS, ADVANTAGES, FILTERS, TEMPERATURES, REUSES])
def test_every_method_has_a_row(kinds):
    page = (
        ROOT / "docs" / ("objective.md" if kinds is ADVANTAGES else "strategies.md")
    ).read_text()
    assert [name for name in kinds if f"| `{name}` " not in page] == []


def test_the_library_example_runs():
    namespace = {}
    exec(examples("docs/strategies.md", "python")[0], namespace)
    assert len(namespace["groups"]) == 16
    exec(examples("docs/strategies.md", "python")[1], namespace)
    assert namespace["has_ratio"] == [True] * 128


def test_the_plugin_example_gives_flat_groups_a_second_chance():
    namespace = {"__name__": "my_package"}
    exec(examples("docs/strategies.md", "python")[2], namespace)
    project = tomllib.loads(examples("docs/strategies.md", "toml")[1])["project"]
    ((name, target),) = project["entry-points"][ENTRY_POINT_GROUP].items()
    kind = namespace[EntryPoint(name, target, ENTRY_POINT_GROUP).attr]
    assert kind.name == name
    planner, reward = Planner(Rules(kind(), Grpo()), "ab"), scripted([[1], [0]])
    while needed := planner.advance().needed:
        for prompt, index, _ in needed:
            planner.record(prompt, index, reward(prompt, index))
    assert planner.done
    assert [planner.size(0), planner.size(1)] == [4, 8]


def test_the_config_example_is_valid():
    sections = tomllib.loads(examples("docs/strategies.md", "toml")[0])
    recipe = Recipe.of(
        Allocation(strategy=sections["strategy"]), 16, selector=Method(**sections["selector"])
    )
    assert recipe.rules.cost(16).largest_group == 8


def test_the_simulate_examples_run_on_a_run_of_the_demo(tmp_path, capsys):
    shutil.copy(ROOT / "tests/fixtures/simulate/demo-vigor.jsonl", tmp_path / "history.jsonl")
    shutil.copy(ROOT / "configs/quickstart.toml", tmp_path / "config.toml")
    for line in example("docs/compare.md", "vigor simulate").splitlines():
        arguments = shlex.split(line.replace("runs/quickstart", str(tmp_path)))[1:]
        assert main([*arguments, "--repeats=3", "--steps=3"]) == 0
    shown = capsys.readouterr().out
    assert "recorded" in shown and "wide" in shown
