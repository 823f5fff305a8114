import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import wait_until
from vigor_cli.stack import local_stack
from vigor_cli.stack.gpus import place
from vigor_cli.stack.launches import engine_launch
from vigor_cli.stack.ports import ReservedPorts
from vigor_cli.stack.processes import ChildProcesses
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.config.services import EngineConfig

GPUS = ["4", "5", "6", "7"]
PARENT = """
import time
from vigor_cli.stack.processes import ChildProcesses
ChildProcesses().start("server", ["sh", "-c", "sleep 600 & echo started; wait"], {})
time.sleep(600)
"""


@pytest.mark.parametrize("whole_group", [False, True])
def test_grandchildren_end_with_a_killed_parent(whole_group):
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as parent:
        parent.stdout.readline()
        # The child may print before the parent has named it to the reaper.
        wait_until(lambda: psutil.Process(parent.pid).status() == "sleeping", "the parent to rest")
        children = psutil.Process(parent.pid).children(recursive=True)
        (os.killpg if whole_group else os.kill)(parent.pid, signal.SIGKILL)
    assert len(children) == 3
    wait_until(lambda: not any(map(is_alive, children)), "the children to end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_reserved_port_goes_only_to_the_server_that_names_it():
    with contextlib.closing(ReservedPorts()) as ports:
        reserved = {ports.reserve() for _ in range(100)}
        # If they were only found free, about 14 of these would get one of them.
        for _ in range(2000):
            with socket.create_server(("127.0.0.1", 0)) as stranger:
                assert stranger.getsockname()[1] not in reserved
        socket.create_server(("127.0.0.1", port := min(reserved))).close()
        with pytest.raises(VigorError, match=f"port {port} is given to two servers"):
            ports.reserve(port)


def test_a_dead_child_is_quoted_from_this_run_only(tmp_path):
    log = tmp_path / "engine.log"
    log.write_text("error: an earlier run\n")
    children = ChildProcesses()
    child = children.start("engine", ["sh", "-c", "echo no such model; exit 3"], {}, log)
    child.process.wait(60)
    children.close()
    assert child.exit_message().startswith("the engine exited with status 3: no such model (")


@pytest.mark.parametrize(
    ("settings", "ranks", "visible", "engines", "trainer"),
    [
        ({"kind": "vllm", "tensor_parallel": 2}, 2, GPUS, [["6", "7"]], ["4", "5"]),
        ({"kind": "vllm", "replicas": 2, "gpus": [0, 2]}, 1, GPUS, [["4"], ["6"]], ["5", "7"]),
        ({"kind": "sglang", "colocate": True}, 1, ["0"], [["0"]], ["0"]),
        ({}, 1, ["0"], [["0"]], ["0"]),
        ({"replicas": 2}, 2, [], [[], []], []),
    ],
)
def test_gpus_are_dealt(settings, ranks, visible, engines, trainer):
    placement = place(EngineConfig(**settings), ranks, visible)
    assert (placement.engines, placement.trainer) == (engines, trainer)


def test_one_gpu_asks_for_colocation():
    with pytest.raises(VigorError, match="colocate"):
        place(EngineConfig(kind="vllm"), 1, ["0"])


@pytest.mark.parametrize(
    ("kind", "flag"), [("vllm", "--enable-sleep-mode"), ("sglang", "--enable-memory-saver")]
)
def test_a_colocated_server_can_sleep_and_the_users_arguments_win(kind, flag):
    config = EngineConfig(kind=kind, colocate=True, python="/env/python", args=["--dtype", "half"])
    launch = engine_launch(config, "model", 9000, ["3"])
    assert flag in launch.command
    assert launch.command[0] == "/env/python"
    assert launch.command[-2:] == ["--dtype", "half"]
    assert launch.env["CUDA_VISIBLE_DEVICES"] == "3"


def test_a_log_that_cannot_be_written_is_named(tmp_path):
    config = Config.model_validate({"model": {"name": "some/model"}, "data": {"train": "rows"}})
    (tmp_path / "logs").touch()
    refusal = pytest.raises(VigorError, match=r"cannot write .*logs/engine\.log")
    with refusal, local_stack(config, tmp_path / "logs"):
        pass
