"""The walk-through of each task page, followed in an empty folder.

To keep them quick, the model is a tiny one, the trainer runs in this process, and the pages that
need no services of their own share some.
"""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.docs import walk_through
from tests.support.processes import vigor_server
from tests.support.training import steps
from vigor_cli.main import main
from vigor_cli.stack.local import LocalStack
from vigor_trainer.config.agent import STARTED_AGENT
from vigor_trainer.store.folder import RunFolder

TAKE_A_CONFIG = {"train", "eval", "compare"}


@pytest.fixture
def follow(tmp_path, tiny_model, monkeypatch):
    """Saves each file and runs each command. `flags` are added to those that take a config."""

    def run_the_trainer_here(stack, command, env, *_):
        variables = {"VIGOR_API_KEY": stack.api_key, STARTED_AGENT: stack._agent_name, **env}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | variables | {"RANK": "0", "WORLD_SIZE": "1"})
            try:
                return main(command[command.index("vigor_cli") + 1 :])
            finally:
                signal.signal(signal.SIGTERM, on_sigterm)

    def run(command, flags):
        match shlex.split(command, comments=True):
            case ["cd", folder]:
                os.chdir(folder)
            case ["vigor", name, *arguments]:
                added = [f"--model.name={tiny_model}", *flags] if name in TAKE_A_CONFIG else []
                assert main([name, *arguments, *added]) == 0, command
            case _:
                pytest.fail(f"cannot follow {command!r}")

    def follow(blocks, *flags):
        for block in blocks:
            if block.file_name:
                Path(block.file_name).write_text(block.text)
            elif block.text.startswith("vigor "):
                for command in block.text.replace("\\\n", "").replace("&&", "\n").splitlines():
                    run(command, flags)
            else:
                subprocess.run(["bash", "-ec", block.text], check=True, timeout=120)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LocalStack, "run", run_the_trainer_here)
    return follow


@pytest.fixture
def shared(services):
    return f"--allocator.url={services['allocator'].url}"


def test_train_on_your_data(follow, shared):
    follow(walk_through("docs/datasets.md"), shared)
    run = RunFolder(Path("runs/train"))
    assert [(line["rollouts"], line["error_groups"]) for line in steps(run)] == [(16, 0)] * 2
    assert "eval_reward" in steps(run)[-1]
    assert run.report.exists() and run.model.exists()


def test_write_a_reward(follow, tiny_model):
    with vigor_server("engine", "--model", tiny_model) as engine:
        follow(
            walk_through("docs/rewards.md"), f"--engine.url={engine.url}", "--verifier.workers=1"
        )
    for line in steps(RunFolder(Path("runs/train"))):
        assert line["rewards"].keys() == {"correct", "brevity"}
        assert line["reward"] == pytest.approx(0.1 * line["rewards"]["brevity"], abs=1e-4)
        assert line["reward"] < 0


def test_train_an_agent(follow, shared):
    smaller = ["--run.steps=1", "--batch.prompts=2", "--data.eval=seeds:2", "--agent.workers=1"]
    follow(walk_through("docs/agents.md"), shared, *smaller)
    [line] = steps(RunFolder(Path("runs/game")))
    assert (line["turns"], line["ends"]) == (2, {"done": 12})


def test_run_resume_and_export(follow, shared, capsys):
    follow(walk_through("docs/training.md"), shared, "--batch.prompts=4", "--eval.max_prompts=4")
    assert [line["step"] for line in steps(RunFolder(Path("runs/first")))] == [1, 2]
    assert "runs/first after step 1" in capsys.readouterr().out
    assert Path("step-1/config.json").exists()


def test_come_from_trl_or_verl(follow, shared):
    follow(walk_through("docs/from-trl-or-verl.md"), shared)
    assert [line["group_sizes"] for line in steps(RunFolder(Path("runs/grpo")))] == [{"8": 8}] * 2


def test_compare_methods(follow, shared):
    smaller = ["--seeds=1", "--run.rollouts=32", "--batch.prompts=4", "--eval.max_prompts=4"]
    follow(walk_through("docs/compare.md"), shared, *smaller)
    folder = Path("runs/first-compare")
    assert json.loads((folder / "results.json").read_text())
    assert steps(RunFolder(folder / "grpo/seed-0"))[0]["group_sizes"] == {"8": 4}
    assert steps(RunFolder(folder / "starter/seed-0"))[0]["group_sizes"] == {"2": 2, "4": 1, "6": 1}
