"""What the arguments of `train` become, with no process started."""

import copy
import json
import subprocess
import sys
import tempfile
import threading
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import vigor_rl
from vigor_rl._training import prepare
from vigor_trainer.config import load_config
from vigor_trainer.data import Example
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.rewards import reading_config, task_of

ROWS = [{"prompt": "1 + 1?", "answer": 2}, {"prompt": "2 + 2?", "answer": 4}]
BASE = {"model": "a/b", "data": ROWS, "strategy": "uniform"}


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config_of(config, rewards=None, agent=None):
        return prepare(config, rewards, agent, Path(tempfile.mkdtemp(dir=tmp_path)))

    return config_of


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def ones(prompt, completions, data):
    return [1] * len(completions)


def add(a: int, b: int) -> int:
    return a + b


class Game:
    def __init__(self, size=3):
        self.size = size

    def reset(self, seed, data): ...
    def step(self, text): ...


def test_a_dict_means_what_its_file_means(config_of):
    text = '[run]\ndir = "r"\n[model]\nname = "a/b"\n[data]\ntrain = "t.jsonl"\n[replay]'
    Path("c.toml").write_text(text)
    short = {"model": "a/b", "data": Path("t.jsonl"), "run.dir": Path("r"), "replay": {}}
    short["run"] = {"steps": None, "seed": np.int64(0)}
    for given in ("c.toml", Path("c.toml"), tomllib.loads(text), short):
        assert config_of(given) == load_config("c.toml")


def test_a_file_finds_its_data_beside_it_and_takes_a_function(config_of, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/t.jsonl").touch()
    text = '[model]\nname = "a/b"\n[data]\ntrain = "t.jsonl"\n[rewards."my part"]\nweight = 0.5'
    (tmp_path / "sub/c.toml").write_text(text)
    config = config_of("sub/c.toml", {"my part": ones})
    assert (config.data.train, config.run.dir) == (f"{tmp_path}/sub/t.jsonl", tmp_path / "runs/c")
    assert config.rewards["my part"].weight == 0.5
    assert Path(config.rewards["my part"].function.rpartition(":")[0]).is_file()


def test_rows_come_in_every_usual_container(config_of):
    import datasets
    import pandas
    import pyarrow

    columns = {"prompt": ["1 + 1?", "2 + 2?"], "answer": list(np.array([2, 4]))}
    tables = datasets.Dataset.from_list(ROWS), pandas.DataFrame(ROWS), pyarrow.table(columns)
    for rows in (ROWS, tuple(ROWS), columns, *tables):
        config = config_of(BASE | {"data": {"train": rows, "eval": rows}})
        assert rows_in(config.data.train) == rows_in(config.data.eval) == ROWS
        assert config_of(BASE | {"data": rows}).data.train == config_of(BASE).data.train
    assert rows_in(config_of(BASE | {"data": iter(ROWS)}).data.train) == ROWS


def test_rows_are_told_from_sources(config_of):
    with_paths = [{"path": "a.py", "prompt": "Mend it.", "note": None}]
    assert rows_in(config_of(BASE | {"data": with_paths}).data.train) == with_paths
    mix = [
        {"rows": ROWS, "name": "sums", "weight": 3},
        {"path": Path("b.csv")},
        ROWS[:1],
        "c d.csv",
    ]
    data = config_of(BASE | {"data": {"train": mix, "eval": {"x": ROWS, "y": Path("y")}}}).data
    assert [(source.name, source.weight) for source in data.train_sources] == [
        ("sums", 3),
        ("b", 1),
        ("train-3", 1),
        ("c d", 1),
    ]
    assert rows_in(data.eval_sets["x"].path) == ROWS


def test_the_callers_config_is_not_changed(config_of):
    config = BASE | {"data": {"train": ROWS}, "rewards": {"x": {"weight": 2}}, "run": {}}
    config |= {"agent": {"tools": [add]}}
    before = copy.deepcopy(config)
    config_of(config, {"x": ones})
    assert config == before


def test_the_default_folder_changes_only_with_what_is_learned(config_of):
    def folder(changes={}, rewards=None):  # noqa: B006
        return config_of(BASE | changes, rewards).run.dir

    assert folder() == folder(
        {"run.steps": 9, "trainer.micro_batch_tokens": 8, "engine.replicas": 2}
    )
    others = [folder({"data": ROWS[:1]}), folder({"run.seed": 1}), folder({"optimizer.lr": 0.1})]
    others += [folder(rewards={"x": lambda p, c, d, n=n: [n] * len(c)}) for n in (1, 2)]
    assert len({folder(), *others}) == 6


@pytest.mark.parametrize(
    ("rewards", "names"),
    [(ones, ["ones"]), ([partial(ones)], ["ones"]), (lambda p, c, d: [], ["correct"])],
)
def test_a_function_without_a_name_gets_one(config_of, rewards, names):
    assert list(config_of(BASE, rewards).rewards) == names


def test_a_function_that_the_task_names_counts_once(config_of):
    data = {"train": ROWS, "task": {"type": "custom", "name": "mine"}}
    config = config_of(BASE | {"data": data}, {"mine": ones})
    assert not config.rewards
    assert [plugin.rpartition(":")[2] for plugin in config.verifier.plugins] == ["mine"]


@pytest.mark.parametrize(
    ("agent", "kind"),
    [
        (lambda episode: 1, "function"),
        ([add, "python"], "tools"),
        ({"tools": add}, "tools"),
        *[(each, "environment") for each in (Game, Game(5), partial(Game, 5), lambda: Game(5))],
    ],
)
def test_an_agent_replaces_the_configs(config_of, agent, kind):
    config = config_of(BASE | {"agent": {"command": ["true"], "max_turns": 2}}, agent=agent)
    assert (config.agent.loops, config.agent.max_turns) == ([kind], 2)


def uses(value):
    def helper():
        return value

    return lambda prompt, completions, data: helper()


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        ({"optimiser.lr": 1}, {}, "the config: optimiser: unknown key; did you mean optimizer"),
        ({"data": []}, {}, "data.train has no rows"),
        ({"data": 7}, {}, "a path or a list of rows"),
        ({"data": ["Write a poem.", "What is 1.5 + 2?"]}, {}, "a row is a dict"),
        ({"data": [ROWS[0], ("1 + 1?", 2)]}, {}, "row 2: a row is a dict"),
        ({"data": [{"prompt": b"bytes"}]}, {}, "row 1 cannot be written as JSON"),
        ({"data": {"prompt": ["a", "b"], "answer": [1]}}, {}, r"lengths \[1, 2\]"),
        ({"data": {"train": {"train": ROWS, "test": ROWS}}}, {}, "one list of rows"),
        ({"data": [{"rows": ROWS, "wieght": 2}]}, {}, "did you mean weight"),
        ({}, {"rewards": {"x": lambda completions, **more: []}}, r"must take \(prompt, comp"),
        ({}, {"rewards": {"x": 0.5}}, "rewards.x"),
        ({}, {"rewards": [ones, ones]}, "a name of its own"),
        ({}, {"rewards": {"x": uses(threading.local())}}, "x .* uses `helper`, which uses `value`"),
        ({"verifier.url": "http://127.0.0.1:9"}, {"rewards": ones}, "already runs"),
        ({}, {"agent": lambda a, b: 1}, "one argument, the episode"),
        ({}, {"agent": [ones]}, "needs a type for `prompt`"),
        ({}, {"agent": [add, add]}, "a name of its own"),
        ({}, {"agent": threading.Event}, "no method `reset`"),
        ({}, {"agent": 7}, "give a function"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(config_of, config, arguments, cause):
    with pytest.raises(vigor_rl.VigorError, match=cause):
        vigor_rl.train(BASE | config, **arguments)
    assert not Path("runs").exists()


def test_serve_names_an_unknown_setting():
    with pytest.raises(vigor_rl.VigorError, match=r"replica is unknown.*replicas"):
        vigor_rl.serve("a/b", replica=2)


def test_the_import_is_light_and_a_missing_extra_is_named():
    program = """if True:
        import sys, vigor_rl
        assert not {"pydantic", "numpy", "torch"} & sys.modules.keys()
        sys.modules["cloudpickle"] = None
        vigor_rl.train({})"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert done.stderr.endswith(b"the package 'cloudpickle': pip install 'vigor-rl[all]'\n")


def test_a_source_with_no_task_is_scored_by_the_parts_alone(config_of):
    poems = {"rows": [{"prompt": "Write a poem."}], "name": "poems", "task": {"type": "none"}}
    given = BASE | {"data": [poems, ROWS]}
    config = config_of(given, {"x": ones})
    parts = []
    for source in config.data.train_sources:
        reader = SourceReader(source.path, reading_config(config, source.config))
        _, _, problem = next(reader.problems())
        parts.append(list(task_of(config, Example("a", b"", problem.task, source.name)).parts))
    assert parts == [["x"], ["correct", "x"]]
    with pytest.raises(vigor_rl.VigorError, match=r"poems is `none`, so it needs \[rewards"):
        config_of(given | {"rewards.x.sources": ["train-2"]}, {"x": ones})
