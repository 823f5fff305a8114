import re
import subprocess
import sys
import tomllib
from functools import reduce

import pytest
import tomli_w

from tests.support.processes import ROOT
from vigor_cli.main import main
from vigor_proto import VigorError
from vigor_trainer.config import Config, load_config
from vigor_trainer.config.foreign_keys import FOREIGN_KEYS
from vigor_trainer.config.keys import fields_at
from vigor_trainer.config.loading import config_of
from vigor_trainer.store.changes import changes_since, stored_form

MINIMAL = '[model]\nname = "some/model"\n[data]\ntrain = "train.jsonl"\n'


@pytest.fixture
def load(tmp_path):
    def load(overrides="", text="", encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes((MINIMAL + text).encode(encoding))
        return load_config(tmp_path / "mine.toml", overrides.split())

    return load


def test_the_defaults_that_change_results_are_spelt_out(load):
    config = load()
    assert config.strategy.model_dump().items() >= {"name": "vigor", "rounds": 4}.items()
    assert config.advantage.model_dump() == {"name": "grpo", "ddof": 0}
    assert (config.loss.weighting, config.selector.name) == ("prompt", "shuffle")
    assert config.run.epochs == 1
    assert config.run.dir.parts[-2:] == ("runs", "mine")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(load, encoding):
    text = '[sampling]\r\nstop = ["é"]\r\n'
    assert load(text=text, encoding=encoding) == load(text=text.replace("\r", ""))


def test_overrides_take_the_type_of_their_key(load):
    config = load(
        "--run.dir 2026 --optimizer.lr 1e-5 --trainer.lora.rank=4 --strategy.rounds 2 "
        "--allocator.url http://a:1 --allocator.url http://b:2 --sampling.max-tokens 7 "
        "--batch.truncated_reward -1 --data.instruction 1.50 --logging.tensorboard true"
    )
    assert config.run.dir.name == "2026"
    assert (config.optimizer.lr, config.trainer.lora.rank, config.strategy.rounds) == (1e-5, 4, 2)
    assert config.allocator.url == ["http://a:1", "http://b:2"]
    assert (config.sampling.max_tokens, config.batch.truncated_reward) == (7, -1)
    assert (config.data.instruction, config.logging.tensorboard) == ("1.50", True)


def test_an_override_displaces_the_keys_that_it_makes_meaningless(load):
    text = "[run]\nsteps = 3\n[strategy]\nrounds = 2\n[filter]\nkeep = 4\n"
    config = load("--strategy.rollouts 6 --strategy.name uniform --run.epochs 2", text)
    assert (config.strategy.name, config.strategy.rollouts) == ("uniform", 6)
    assert (config.run.steps, config.run.epochs) == (None, 2)
    assert load("--strategy.name vigor", text).strategy.rounds == 2
    assert load("--filter.name null", text).filter is None


def test_paths_are_found_beside_the_config_and_then_here(load, tmp_path, monkeypatch):
    (tmp_path / "train.jsonl").touch()
    (tmp_path / "weights").mkdir()
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "eval.jsonl").touch()
    monkeypatch.chdir(tmp_path / "here")
    config = load("--data.eval eval.jsonl --model.name weights")
    assert config.data.train == str(tmp_path / "train.jsonl")
    assert config.data.eval == str(tmp_path / "here" / "eval.jsonl")
    assert config.model.name == str(tmp_path / "weights")


def test_a_plugin_file_is_found_beside_the_config(load, tmp_path):
    (tmp_path / "reward.py").touch()
    config = load("--verifier.plugins reward.py:mine --verifier.plugins package.rewards:theirs")
    assert config.verifier.plugins == [f"{tmp_path}/reward.py:mine", "package.rewards:theirs"]


@pytest.mark.parametrize(
    ("overrides", "text", "message"),
    [
        ("", "[optimizer]\nlearning_rate = 1", "learning_rate: unknown key; .* is optimizer.lr"),
        ("--batch.per_device_train_batch_size 8", "", "counts tokens; batch.prompts sets the"),
        ("--sampling.top_k 20", "", "top_k: unknown key; .* so leave it out$"),
        ("--strategy.name grpo", "", 'Plain GRPO is "uniform"$'),
        ("--strategy.name rloo", "", 'did you mean advantage.name = "rloo"'),
        ("--strategy.rollouts 8", "", 'such as strategy.name = "uniform"$'),
        ("--loss.name grpo", "", 'GRPO\'s loss is "clipped"'),
        ("--trainer.lora.r 8", "", "did you mean trainer.lora.rank?"),
        ("--trainer.lora.lora_alpha 8", "", "did you mean trainer.lora.alpha?"),
        ("--trainer.lora.lora_dropout 0.1", "", "dropout is always off, so leave it out$"),
        ("--optimizer.adam_beta2 0.99", "", "adam_beta2: unknown key; .* is optimizer.betas"),
        ("--trainer.lora true", "", r"must be a section, \[trainer.lora\]"),
        ("--data.task.formt boxed", "", "did you mean data.task.format?"),
        ("--data.columns.q x", "", "data.columns.q: the name must be 'prompt'"),
        ("--engine.gpus 0,1", "", 'engine.gpus: each item must be a whole number, not "0,1"'),
        ("", "[optimizer]\nbetas = [0.9]", "optimizer.betas: the list is too short"),
        ("", "[sampling]\nmax_token = 1", "did you mean sampling.max_tokens?"),
        ("", "[optimiser]\nlr = 1", "did you mean optimizer?"),
        ("", "[trainer]\nlr = 1", "did you mean optimizer.lr?"),
        ("--trainer.lora.rnak 4", "", "did you mean trainer.lora.rank?"),
        ("--strategy.round 2", "", "strategy.round: vigor has no such setting"),
        ("--strategy.name vigour", "", "unknown strategy 'vigour'"),
        ("", "[run\n", "not valid TOML.*line 5"),
        ("", "x = " + "[" * 5000, "not valid TOML"),
        ("", "#" * 2**20, "is over 1 MB"),
        ("--run.steps", "", "--run.steps needs a value"),
        ("--run.steps --run.seed 1", "", "--run.steps needs a value"),
        ("--steps 3", "", "write --section.key VALUE"),
        ("--run.steps 0", "", "run.steps: .*greater than or equal to 1"),
        ("--optimizer.lr nan", "", "optimizer.lr: .*finite"),
        ("--model.name null", "", "model.name: this is required"),
        ("", "[run]\nsteps = 1\nepochs = 1", "steps and epochs each say when to stop"),
        ("--batch.mini_batch_prompts 17", "", "exceeds prompts"),
        ("--sampling.temperature 0", "", "rollouts identical"),
        ("--strategy.name uniform --strategy.rollouts 1", "", "nothing to be compared with"),
        ("--eval.temperature 0 --eval.samples 4", "", "all samples are the same"),
        ("--engine.colocate true --trainer.max_staleness 1", "", "engines sleep"),
        ("--strategy.name dapo --advantage.name rl_zvp", "", "which dapo drops"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_in_one_line(load, overrides, text, message):
    with pytest.raises(VigorError, match=message) as raised:
        load(overrides, text)
    assert "\n" not in str(raised.value)


def test_every_key_of_trl_and_verl_points_to_ours(tmp_path):
    for theirs, ours in FOREIGN_KEYS.items():
        sections = {"model": {"name": "m"}, "data": {"train": "rows.jsonl"}}
        *tables, last = theirs.split(".")
        reduce(lambda table, name: table.setdefault(name, {}), tables, sections)[last] = 1
        with pytest.raises(VigorError, match=re.escape(ours)):
            config_of(sections, tmp_path, "run.toml")


def test_the_help_of_train_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    rows = re.split(r"\n  (?=\w)", capsys.readouterr().out)
    shown = {row.split()[0]: set(re.findall(r"\w+", row)) for row in rows}
    for section in Config.model_fields.keys() - {"rewards"}:
        assert fields_at([section]).keys() - {"lora"} <= shown[section]
    assert "rank" in shown["trainer.lora"] and "rubric" in shown["rewards.NAME"]


def test_a_file_that_cannot_be_read_is_named(load, tmp_path):
    with pytest.raises(VigorError, match=r"absent\.toml: No such file"):
        load_config(tmp_path / "absent.toml")
    with pytest.raises(VigorError, match="not UTF-8"):
        load(text="# é", encoding="latin-1")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.toml")), ids=lambda p: p.stem)
def test_each_shipped_config_loads_and_survives_being_saved(path, tmp_path):
    config = load_config(path)
    (tmp_path / "saved.toml").write_text(tomli_w.dumps(stored_form(config)))
    assert load_config(tmp_path / "saved.toml") == config


def test_the_papers_configs_have_its_batch_sizes():
    configs = map(load_config, ROOT.glob("configs/paper/*.toml"))
    assert {c.model.name: (c.batch.prompts, c.batch.mini_batch_prompts) for c in configs} == {
        "Qwen/Qwen2.5-1.5B": (160, 32),
        "Qwen/Qwen2.5-3B": (160, 32),
        "Qwen/Qwen2.5-7B": (640, 64),
        "microsoft/Phi-4-mini-instruct": (640, 64),
        "Qwen/Qwen3-8B": (64, 8),
    }


def test_the_quickstarts_held_out_sums_are_not_trained_on_in_either_order():
    def sums(name):
        lines = (ROOT / "configs/quickstart" / name).read_text().splitlines()
        return {frozenset(re.findall(r"\d+", line)[:2]) for line in lines}

    assert len(sums("eval.jsonl")) == 100
    assert not sums("eval.jsonl") & sums("train.jsonl")


def test_secrets_are_not_saved(load):
    config = load(
        "--allocator.redis redis://:hunter2@db:6379/0 --engine.env.HF_TOKEN hunter2 "
        "--engine.env.MAX_TOKENS many",
        '[verifier]\nargs = ["--api-key", "hunter2", "--engine-api-key=hunter2"]',
    )
    saved = tomli_w.dumps(stored_form(config))
    assert "hunter2" not in saved
    assert tomllib.loads(saved)["engine"]["env"] == {"MAX_TOKENS": "many"}
    assert not changes_since(stored_form(config), config)


def test_secrets_are_not_saved_wherever_they_stand():
    sentinel = "redis+sentinel://:hunter2@db/main?sentinel_password=hunter@2&sentinel_username=me"
    judge = {"url": "https://judge/v1?key=hunter2", "model": "m"}
    sections = {
        "model": {"name": "any"},
        "data": {"train": "rows.jsonl"},
        "allocator": {"redis": sentinel},
        "engine": {"env": {"HTTPS_PROXY": "http://me:hunter2@proxy"}},
        "judge": judge | {"options": {"api_key": "hunter2", "eos_token": "."}},
        "agent": {"command": ["env", "SEARCH_KEY=hunter2", "play", "pad_token=x"]},
    }
    saved = stored_form(config := Config.model_validate(sections))
    assert "hunter" not in tomli_w.dumps(saved)
    assert saved["allocator"]["redis"] == "redis+sentinel://db/main?sentinel_username=me"
    assert saved["judge"]["url"] == "https://judge/v1"
    assert saved["judge"]["options"] == {"eos_token": "."}
    assert saved["agent"]["command"] == ["env", "SEARCH_KEY=", "play", "pad_token=x"]
    assert not changes_since(saved, config)
    assert not changes_since(sections, config)  # As an earlier release may have stored them.


def test_the_launcher_imports_no_torch():
    code = "import sys, vigor_cli.training; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
