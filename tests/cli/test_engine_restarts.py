"""Engines behind a key, and their restart by a container's launcher and by `vigor train`."""

import contextlib
import signal
import subprocess
import sys
from dataclasses import replace

import httpx
import psutil
import pytest

from tests.support import stub_vllm
from tests.support.processes import Server, free_port, wait_until
from vigor_allocator.pool.engines.loaded import RESTART_LABEL
from vigor_cli.deploy.launch_files import LaunchFolder
from vigor_cli.stack import local_stack
from vigor_cli.stack.launches import engine_launch
from vigor_cli.stack.scripts.launcher import EngineProbe, ProcessSpec
from vigor_trainer.config import Config
from vigor_trainer.config.services import EngineConfig


@pytest.fixture
def engine(tmp_path):
    return {"kind": "vllm", "env": {"PYTHONPATH": stub_vllm.install(tmp_path)}}


def call(url, path, key):
    """The process id of the engine that answered, if one did."""
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url + path, headers={"authorization": f"Bearer {key}"}).json()["pid"]


def next_process(url, key, old, check=lambda: None):
    def new():
        check()
        return (pid := call(url, "/weight_info", key)) != old and pid

    return wait_until(new, "another engine", pause=0.3)


def launcher(folder, mode):
    return [sys.executable, folder.path / "launcher.py", mode, folder.path / "launch.json"]


def test_a_launcher_restarts_a_damaged_or_dead_engine_and_follows_its_file(engine, tmp_path):
    launch, folder = (
        engine_launch(EngineConfig(**engine), "m", free_port(), []),
        LaunchFolder(tmp_path / "engine"),
    )
    env = launch.env | {"VIGOR_API_KEY": "key"}
    spec = ProcessSpec(launch.command, env, engine="vllm", port=launch.port)
    folder.write([spec])
    with Server(launcher(folder, "supervise"), launch.port, ready_path="/health") as server:
        assert httpx.post(f"{server.url}/collective_rpc").status_code == 401
        for mode in ("ready", "alive"):
            subprocess.run(launcher(folder, mode), check=True, timeout=60)

        damaged = call(server.url, f"/update_weight_version?{RESTART_LABEL}", "key")
        second = next_process(server.url, "key", damaged)
        assert "a failed load may have damaged it" in server.log()

        psutil.Process(second).kill()
        third = next_process(server.url, "key", second)

        assert folder.is_running()
        folder.withdraw()
        assert not psutil.pid_exists(third)
        folder.write([replace(spec, env=env | {"VIGOR_API_KEY": "new"})])
        next_process(server.url, "new", third)


def test_a_probe_fails_for_a_frozen_or_damaged_engine(engine):
    launch = engine_launch(EngineConfig(**engine), "m", free_port(), [])
    probe, env = EngineProbe("vllm", launch.port, "key"), launch.env | {"VIGOR_API_KEY": "key"}
    with Server(launch.command, launch.port, env, "/health") as server:
        assert probe.why_restart() is None
        call(server.url, f"/update_weight_version?{RESTART_LABEL}", "key")
        assert "failed load" in probe.why_restart()
        server.signal(signal.SIGSTOP)
        assert "has not answered" in probe.why_restart(patience_s=0.2)


def test_a_launcher_ends_as_a_process_that_never_served_does(tmp_path):
    folder = LaunchFolder(tmp_path)
    folder.write([ProcessSpec(["sh", "-c", "exit 3"], {}, engine="vllm", port=free_port())])
    assert subprocess.run(launcher(folder, "supervise"), timeout=60).returncode == 3


def test_a_launcher_refuses_a_command_that_it_would_drop(tmp_path):
    folder = LaunchFolder(tmp_path)
    folder.write([ProcessSpec(["true"], {})])
    command = [*launcher(folder, "supervise"), "eval"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "takes no command" in done.stderr


def test_the_scripts_of_an_earlier_version_are_out_of_date(tmp_path):
    folder, specs = LaunchFolder(tmp_path), [ProcessSpec(["true"], {})]
    folder.write(specs)
    assert folder.holds(specs)
    folder.write_text("keyed_engine.py", "# Older.")
    assert not folder.holds(specs)


def test_the_local_stack_has_a_hidden_key_and_restarts_a_damaged_engine(
    engine, tmp_path, monkeypatch
):
    monkeypatch.delenv("VIGOR_API_KEY", raising=False)
    port = free_port()
    config = Config.model_validate(
        {
            "model": {"name": "m"},
            "data": {"train": "rows"},
            "engine": engine | {"args": [f"--port={port}"]},
            "verifier": {"url": f"http://127.0.0.1:{free_port()}"},
        }
    )
    url = f"http://127.0.0.1:{port}"
    with local_stack(config, tmp_path / "logs") as stack:
        first = next_process(url, stack.api_key, None, stack.check)
        call(url, f"/update_weight_version?{RESTART_LABEL}", stack.api_key)
        next_process(url, stack.api_key, first, stack.check)

        def allocators_answer():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{stack.allocator_url}/v1/policy", timeout=60).status_code

        assert wait_until(allocators_answer, "the allocator", pause=0.3) == 401
        visible = [log.read_text() for log in (tmp_path / "logs").iterdir()]
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                visible += child.cmdline()
        assert not any(stack.api_key in text for text in visible)
