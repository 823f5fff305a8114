"""`vigor train`, `eval` and `doctor` as real processes."""

import contextlib
import json
import re
import shutil
import socket
import sys

import pytest

from tests.support.commands import only_error, running, vigor, wait_for_step, wait_until_gone
from tests.support.processes import VIGOR, free_port
from tests.support.training import largest_difference, prompt_ids, steps
from vigor_cli.main import main
from vigor_trainer.config import load_config
from vigor_trainer.doctor.checklist import Checklist
from vigor_trainer.doctor.examination import examine
from vigor_trainer.store.folder import RunFolder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--optimizer.rl 1", "optimizer.rl: unknown key"),
        ("--data.train nope.jsonl", "data.train: there is no"),
        ("--data.eval nope.jsonl", "data.eval (eval): there is no"),
        ("--model.name /no/such/folder", "model.name: '/no/such/folder' is not a folder"),
        ("--allocator.url http://127.0.0.1:{free} --run.wait_s 0.1", "allocator.url: nothing"),
        ("--verifier.url http://127.0.0.1:{free} --run.wait_s 0.1", "verifier.url: nothing"),
        ("--engine.args=--port={busy}", "is already in use"),
    ],
)
def test_a_mistake_gives_one_message_at_once(config_file, capsys, overrides, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        overrides = overrides.format(free=free_port(), busy=busy.getsockname()[1]).split()
        status = main(
            ["train", str(config_file), f"--run.dir={config_file.parent}/run", *overrides]
        )
    assert status == 1
    assert message in only_error(capsys.readouterr().err)


def test_an_unknown_model_gives_one_message(config_file):
    result = vigor("train", config_file, "--model.name=nobody/nothing", HF_HUB_OFFLINE="1")
    assert result.returncode == 1
    assert "'nobody/nothing' is not a folder" in only_error(result.stderr)


def test_the_main_job_names_a_service_that_dies_and_then_resumes(config_file, capsys):
    run = RunFolder(config_file.parent / "run")
    arguments = ["train", str(config_file), f"--run.dir={run.path}", "--checkpoint.every=100000"]
    with running([*VIGOR, *arguments, "--run.steps=100000"]) as first:
        family = wait_for_step(first, run, 3)
        assert main(arguments) == 1
        assert "another trainer" in only_error(capsys.readouterr().err)
        next(child for child in family if "engine" in child.cmdline()).kill()
        assert first.wait(timeout=120) == 1
        assert "the engine was killed" in only_error(first.stderr.read())
    wait_until_gone(family)

    assert run.checkpoints.steps() == [steps(run)[-1]["step"]]
    last = run.checkpoints.steps()[-1] + 2
    second = vigor(*arguments, f"--run.steps={last}")
    assert (second.returncode, second.stderr) == (0, "")
    assert [line["step"] for line in run.metrics.read()] == list(range(last + 1))
    assert not (run.path / "weights").exists()

    assert main(["train", str(run.path / "config.toml")]) == 0
    assert "has finished" in capsys.readouterr().out

    output = run.path / "completions.jsonl"
    scored = vigor("eval", run.path / "config.toml", "--json", "--output", output)
    assert json.loads(scored.stdout) == {
        "model": str(run.model),
        **{key: steps(run)[-1][key] for key in ("eval_reward", "eval_error", "eval")},
    }
    assert len(output.read_text().splitlines()) == 16


# Adam would otherwise blow up the rounding of a gradient near zero, which differs with the ranks.
STEADY = "--optimizer.eps=1e-4"


def test_a_killed_run_on_two_ranks_leaves_no_process_and_resumes_on_one(experiment):
    run = experiment.folder("run")
    endless = experiment.arguments("run", STEADY, "--run.steps=100000", "--trainer.processes=2")
    with running([*VIGOR, "train", experiment.config, *endless]) as process:
        family = wait_for_step(process, run, 3)
        process.kill()
        wait_until_gone(family)
    length = f"--run.steps={run.checkpoints.steps()[-1] + 2}"
    experiment.train("run", STEADY, length)
    straight = experiment.train("straight", STEADY, length)
    assert prompt_ids(run) == prompt_ids(straight)
    assert largest_difference(run, straight) < 1e-5


def test_two_torchrun_nodes_continue_a_run_of_one_process(experiment):
    run = experiment.train("run", STEADY, "--run.steps=2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    train = ["-m", "vigor_cli", "train", experiment.config, *experiment.arguments("run", STEADY)]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(running([*torchrun, f"--node-rank={n}", *train])) for n in (0, 1)
        ]
        assert [node.wait(timeout=500) for node in nodes] == [0, 0], nodes[0].stderr.read()
    assert [line["step"] for line in steps(run)] == [1, 2, 3, 4]
    assert largest_difference(run, experiment.train("straight", STEADY)) < 1e-5


def test_the_doctor_passes_a_sound_set_up(experiment):
    rows = [{"prompt": "f?", "tests": {"style": "assert", "cases": ["assert f()"]}}]
    experiment.config.with_name("eval.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = vigor("doctor", experiment.config, *experiment.arguments("run", "--data.task=null"))
    assert result.returncode == 0, result.stdout + result.stderr
    passed = {line.split()[1] for line in result.stdout.splitlines() if line.startswith("ok")}
    assert passed >= {"data", "services", "push", "tokenizers", "verifier", "logprobs", "sandbox"}
    assert re.search(r"ok +memory +the largest pass, of [\d,]+ tokens, peaked at \d", result.stdout)
    assert experiment.folder("run").record() is None


def test_the_doctor_lists_every_quick_failure_with_its_fix(config_file, capsys):
    broken = ["--data.train=nope.jsonl", "--model.name=/nope", f"--run.dir={config_file}/run"]
    assert main(["doctor", str(config_file), *broken]) == 1
    lines = capsys.readouterr().out.splitlines()
    failed = [number for number, line in enumerate(lines) if line.startswith("FAIL")]
    assert [lines[number].split()[1] for number in failed] == ["files", "model", "run"]
    assert all("Fix: " in lines[number + 1] for number in failed)


def test_the_doctor_finds_another_tokenizer_and_a_missing_reward(experiment, tiny_model, capsys):
    model = shutil.copytree(tiny_model, experiment.config.parent / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    overrides = experiment.arguments("run", f"--model.name={model}", "--data.task.name=absent")
    with experiment.folder("run").claimed():
        examine(load_config(experiment.config, overrides), [experiment.url], Checklist())
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("FAIL")] == [
        "tokenizers",
        "verifier",
    ]
