"""`vigor export`, and what `vigor eval` scores at each stage of a run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import only_error, vigor
from tests.support.processes import ROOT
from tests.support.training import steps, weights
from vigor_cli.commands import eval as eval_command
from vigor_cli.main import main
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store.folder import RunFolder

LORA = ["--trainer.lora.rank=2", "--optimizer.lr=0.03"]


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def same(one, other):
    return bool(one) and one.keys() == other.keys() and all(one[k].equal(other[k]) for k in one)


def unfinished(run):
    run.save(run.record().model_copy(update={"finished_step": None}))


def test_any_checkpoint_becomes_the_model_that_a_run_ending_there_saves(experiment, tmp_path):
    run = experiment.train("run", "--data.eval=null")
    shorter = experiment.train("shorter", "--data.eval=null", "--run.steps=2")
    for name, flags, expected in (("newest", [], run), ("older", ["--step=2"], shorter)):
        output = tmp_path / "new folder" / name
        assert main(["export", str(run.path), *flags, "--output", str(output)]) == 0
        assert same(tensors(output), weights(expected))
    assert not same(weights(run), weights(shorter))
    assert AutoTokenizer.from_pretrained(output).chat_template
    assert AutoModelForCausalLM.from_pretrained(output).num_parameters()


def test_a_lora_run_saves_and_exports_its_adapter(experiment, tmp_path, tiny_model):
    run = experiment.train("run", "--data.eval=null", "--run.steps=2", *LORA)
    assert main(["export", str(run.path), f"--output={tmp_path}/both"]) == 0
    assert main(["export", str(run.path), f"--output={tmp_path}/alone", "--adapter-only"]) == 0
    assert same(tensors(tmp_path / "both"), weights(run))
    for adapter in (tmp_path / "both/adapter", tmp_path / "alone"):
        assert same(tensors(adapter), tensors(run.adapter))

    peft = pytest.importorskip("peft")
    load, tokens = AutoModelForCausalLM.from_pretrained, torch.tensor([[5, 6, 7]])
    adapted = peft.PeftModel.from_pretrained(load(tiny_model), tmp_path / "alone")(tokens).logits
    assert torch.allclose(adapted, load(tmp_path / "both")(tokens).logits, atol=1e-4)
    assert not torch.allclose(adapted, load(tiny_model)(tokens).logits, atol=1e-2)


def test_a_checkpoint_of_format_1_is_exported(tmp_path):
    stored = RunFolder(ROOT / "tests/fixtures/run_format_1")
    command = ["export", str(stored.path), f"--model.name={stored.model}"]
    for step, is_final in ((2, False), (3, True)):
        assert main([*command, f"--step={step}", f"--output={tmp_path}/{step}"]) == 0
        assert same(tensors(tmp_path / str(step)), weights(stored)) == is_final


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{tmp} --output {tmp}/out", "is not a run folder"),
        ("{run} --step 1 --output {tmp}/out", "the steps that have one are 2, 3"),
        ("{run} --output {run}/model", "is not empty"),
        ("{run} --output {run}/run.json", "is not empty"),
        ("{run} --adapter-only --output {tmp}/out", "has no adapter"),
        ("{run} --model.name {tmp} --output {tmp}/out", "model.name"),
    ],
)
def test_a_mistaken_export_gives_one_message_and_writes_nothing(
    tmp_path, capsys, arguments, message
):
    run = shutil.copytree(ROOT / "tests/fixtures/run_format_1", tmp_path / "run")
    before = sorted(tmp_path.rglob("*"))
    assert main(["export", *arguments.format(tmp=tmp_path, run=run).split()]) == 1
    assert message in only_error(capsys.readouterr().err)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.fixture
def served(experiment, monkeypatch):
    """Runs `vigor eval` up to the engines' start, and gives the weights that they would serve."""

    def evaluate(*flags):
        found = {}

        def launch(config, *_, **__):
            folders = (config.model.name, config.model.adapter)
            found["weights"] = [folder and tensors(ROOT / folder) for folder in folders]
            return 0

        monkeypatch.setattr(eval_command, "launch", launch)
        run = experiment.folder("run").path
        assert main(["eval", str(experiment.config), f"--run.dir={run}", *flags]) == 0
        return found["weights"]

    return evaluate


def test_eval_takes_the_latest_weights_and_says_which(experiment, served, tiny_model, capsys):
    assert same(served()[0], tensors(tiny_model))
    assert "the untrained model" in capsys.readouterr().out
    run = experiment.train("run", "--run.steps=2")
    earlier = weights(run)
    assert same(served()[0], earlier)
    assert "final model, of step 2" in capsys.readouterr().out

    # Lengthened and then stopped, so that model/ is older than the newest checkpoint.
    stale = shutil.copytree(run.model, run.path.with_name("stale"))
    latest = weights(experiment.train("run"))
    shutil.copytree(stale, run.model, dirs_exist_ok=True)
    unfinished(run)
    assert same(served()[0], latest)
    assert "checkpoint of step 4" in capsys.readouterr().out
    assert same(served("--step=2")[0], earlier)
    assert same(served(f"--model={tiny_model}")[0], tensors(tiny_model))
    assert not list((run.path / "logs/eval").iterdir())


def test_eval_serves_a_lora_run_as_its_base_and_its_adapter(experiment, served, tiny_model):
    run = experiment.train("run", "--run.steps=2", *LORA)
    adapter = tensors(run.adapter)
    found = [served(), served(f"--model={run.adapter}")]
    shutil.rmtree(run.adapter)  # As release 0.1.0 left its runs.
    for base, on_top in [*found, served()]:
        assert same(base, tensors(tiny_model)) and same(on_top, adapter)


def test_eval_of_an_unfinished_lora_run_repeats_the_runs_own_scores(experiment):
    settings = ["--eval.samples=4", "--optimizer.lr=0.1"]
    run = experiment.train("run", LORA[0], *settings)
    unfinished(run)
    result = vigor("eval", experiment.config, f"--run.dir={run.path}", *settings, "--json")
    assert result.returncode == 0, result.stderr
    scores = {key: steps(run)[-1][key] for key in ("eval_reward", "eval_error", "eval")}
    assert json.loads(result.stdout) == {"model": str(run.checkpoints.folder(4)), **scores}
    assert scores["eval_reward"] != run.metrics.read()[0]["eval_reward"]


def test_a_run_cannot_change_the_adapter_that_it_started_from(experiment):
    first = experiment.train("first", "--data.eval=null", "--run.steps=1", *LORA)
    other = shutil.copytree(first.adapter, first.path / "other")
    run = experiment.train(
        "run", "--data.eval=null", "--run.steps=1", f"--model.name={first.adapter}"
    )
    config = load_config(experiment.config, experiment.arguments("run", f"--model.name={other}"))
    with pytest.raises(VigorError, match=r"cannot be resumed, because model\.adapter was"):
        run.is_finished(config)
