"""The configs that the manual shows outside its walk-throughs, and its table of metrics."""

import re
import shlex
import tomllib

import pytest

from tests.support.docs import example, examples
from tests.support.processes import ROOT
from vigor_cli.stack.gpus import place
from vigor_trainer.config import Config, load_config


@pytest.mark.parametrize(
    "text",
    [
        *examples("docs/datasets.md", "toml"),
        *examples("docs/training.md", "toml"),
        *examples("docs/models.md", "toml"),
        *examples("docs/metrics.md", "toml"),
    ],
    ids=lambda text: text.partition("\n")[0],
)
def test_a_documented_section_is_valid(text):
    sections = {"model": {"name": "any"}, **tomllib.loads(text)}
    sections["data"] = {"train": "any.jsonl", **sections.get("data", {})}
    assert Config.model_validate(sections).data.train_sources


@pytest.fixture
def gpu_config(tmp_path):
    """The GPU page's config, with the flags that one of the page's commands gives it."""
    (file := tmp_path / "gpu.toml").write_text(example("docs/gpu.md", "# gpu.toml"))

    def load(piece):
        words = shlex.split(example("docs/gpu.md", piece).replace("\\\n", "").splitlines()[-1])
        return load_config(file, words[words.index("gpu.toml") + 1 :])

    return load


@pytest.mark.parametrize(
    ("piece", "gpus", "engines", "trainer"),
    [
        ("vigor doctor", "0", "0", "0"),
        ("--trainer.processes 8", "01234567", "01234567", "01234567"),
        ("--trainer.processes 2", "01234567", "234567", "01"),
    ],
)
def test_the_gpu_page_divides_the_gpus_as_it_says(gpu_config, piece, gpus, engines, trainer):
    config = gpu_config(piece)
    placed = place(config.engine, config.trainer.processes, list(gpus))
    assert (placed.engines, placed.trainer) == ([[gpu] for gpu in engines], list(trainer))


def test_the_gpu_pages_trainer_on_several_nodes_starts_no_service(gpu_config):
    config = gpu_config("torchrun")
    assert (config.starts_engines, config.engine.colocate) == (False, False)


def test_every_metric_of_a_run_is_documented(experiment):
    overrides = ["--run.steps=1", "--strategy.audit=1", "--replay.updates=1"]
    lines = experiment.train("run", *overrides).metrics.read()
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/metrics.md").read_text()))
    assert {*lines[1], *lines[1]["time"]} <= documented
