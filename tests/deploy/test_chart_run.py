"""The chart's containers as local processes: two trainer nodes against two allocator replicas."""

import base64
import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.deployment import (
    TWO_TURNS,
    chart,
    launched,
    logged_steps,
    pods,
    resolve_locally,
    write_tiny_run,
)
from tests.support.processes import ROOT, Server, vigor_server
from vigor_agents.settings import Settings as AgentsSettings
from vigor_allocator.settings import Settings as AllocatorSettings
from vigor_verifier.settings import Settings as VerifierSettings


def launch_of(objects, name, node=0, among="containers"):
    """A container's command and variables, filled in as the kubelet would."""
    (secret,) = [each["data"] for each in objects if each["kind"] == "Secret"]
    container = pods(objects)[name][among][0]
    env = {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if "secretKeyRef" in source:
            encoded = secret.get(source["secretKeyRef"]["key"], "")
            env[variable["name"]] = base64.b64decode(encoded).decode()
        else:
            env[variable["name"]] = str(node) if "fieldRef" in source else variable["value"]
    words = container.get("command", [] if name == "redis" else ["vigor"]) + container["args"]
    return [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words], env


@pytest.fixture(autouse=True)
def no_launch_files():
    yield
    shutil.rmtree("/srv/launch", ignore_errors=True)


def prepare(objects, name):
    """Mounts the config, and runs a pod's init container."""
    (files,) = [each["data"] for each in objects if each["kind"] == "ConfigMap"]
    for folder in ("/srv/shared", "/srv/config"):
        Path(folder).mkdir(exist_ok=True)
    for file, text in files.items():
        Path("/srv/config", file).write_text(text)
    command, env = launch_of(objects, name, among="initContainers")
    subprocess.run(command, env=os.environ | env, cwd="/srv/shared", check=True, timeout=120)


def test_the_engines_command_line_follows_the_config(tiny_model, tmp_path):
    config = write_tiny_run(tmp_path, tiny_model, "run", steps=1)
    with config.open("a") as file:
        file.write(
            "model.trust_remote_code = true\ntrainer.lora.rank = 20\n"
            'engine = {context_length = 9000, dtype = "float16", args = ["--seed=7"]}\n'
        )
    overrides = "--set=trainer.args={--engine.memory_fraction=0.7}"
    prepare(chart(f"--set-file=trainer.config={config}", overrides), "engine")
    (engine,) = launched(Path("/srv/launch/engine"))
    for flags in (
        "--host 0.0.0.0 --port 8000 --dtype float16 --max-model-len 9000",
        "--gpu-memory-utilization 0.7",
        "--max-lora-rank 32",
        "--trust-remote-code --seed=7",
    ):
        assert flags in " ".join(engine["command"])


def test_every_variable_is_one_that_its_service_reads():
    objects = chart("--set=trainer.args={--agent.tools=python}")
    every = {"allocator": AllocatorSettings, "verifier": VerifierSettings, "agents": AgentsSettings}
    for name, settings in every.items():
        ours = {key for key in launch_of(objects, name)[1] if key.startswith("VIGOR_")}
        assert ours <= {f"VIGOR_{field.upper()}" for field in settings.model_fields}


def test_two_nodes_train_an_agent_against_two_replicas(tiny_model, tmp_path):
    config = write_tiny_run(tmp_path, tiny_model, "nodes", steps=4)
    config.write_text(
        config.read_text().replace("data = {", 'data = {task = {type = "custom", name = "noise"}, ')
        + 'verifier.plugins = ["reward.py:noise"]\ntrainer.device = "cpu"\n'
        + 'agent = {function = "agent.py:solve", workers = 1}\nlogging.metrics_port = 8713\n'
        + "batch.prompts = 4\n"
    )
    (tmp_path / "agent.py").write_text(TWO_TURNS)
    objects = chart(
        f"--set-file=trainer.files.agent\\.py={tmp_path}/agent.py",
        f"--set-file=trainer.files.reward\\.py={ROOT}/tests/support/noise_reward.py",
        f"--set-file=trainer.config={config}",
        "--set=trainer.nodes=2,verifier.workers=1",
        "--set=trainer.args={--allocator.url=http://demo-allocator:8710}",
    )
    (job,) = [each["metadata"]["name"] for each in objects if each["kind"] == "Job"]
    services = [each["metadata"]["name"] for each in objects if each["kind"] == "Service"]
    resolve_locally(*services, f"{job}-0.{pods(objects)['trainer']['subdomain']}")
    prepare(objects, "verifier")
    prepare(objects, "allocator")
    prepare(objects, "agents")

    def server(name, port, *flags, ready_path="/readyz"):
        command, env = launch_of(objects, name)
        return Server([*command, *flags], port, env, ready_path)

    with contextlib.ExitStack() as stack:
        stack.enter_context(server("redis", 6379, "--dir", tmp_path, ready_path=None))
        stack.enter_context(server("verifier", 8701))
        stack.enter_context(vigor_server("engine", "--model", tiny_model, port=8000))
        stack.enter_context(server("allocator", 8700))
        second = stack.enter_context(server("allocator", 8710, "--port=8710"))
        stack.enter_context(server("agents", 8703))
        nodes = []
        for node in range(2):
            command, env = launch_of(objects, "trainer", node)
            nodes.append(subprocess.Popen(command, env=os.environ | env, cwd="/srv/shared"))
            stack.callback(nodes[-1].terminate)
        assert [node.wait(400) for node in nodes] == [0, 0]
        key = {"authorization": f"Bearer {env['VIGOR_API_KEY']}"}
        assert httpx.get(f"{second.url}/v1/policy", headers=key).json()["version"] == 4
    assert logged_steps(Path("/srv/shared/runs/nodes")) == [0, 1, 2, 3, 4]
    assert '"turns": 2.0' in Path("/srv/shared/runs/nodes/metrics.jsonl").read_text()
