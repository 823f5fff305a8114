"""The chart's containers as local processes: two trainer nodes against two allocator replicas."""

import base64
import contextlib
import os
import re
import subprocess
from pathlib import Path

import httpx

from tests.support.deployment import chart, logged_steps, pods, resolve_locally, write_tiny_run
from tests.support.processes import Server, vigor_server
from vigor_allocator.settings import Settings as AllocatorSettings
from vigor_verifier.settings import Settings as VerifierSettings


def launch_of(objects, name, node=0):
    """A container's command and variables, filled in as the kubelet would."""
    (secret,) = [each["data"] for each in objects if each["kind"] == "Secret"]
    container = pods(objects)[name]["containers"][0]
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


def test_every_variable_is_one_that_its_service_reads():
    objects = chart()
    for name, settings in (("allocator", AllocatorSettings), ("verifier", VerifierSettings)):
        ours = {key for key in launch_of(objects, name)[1] if key.startswith("VIGOR_")}
        assert ours <= {f"VIGOR_{field.upper()}" for field in settings.model_fields}


def test_two_nodes_train_against_two_replicas(tiny_model, tmp_path):
    config = write_tiny_run(tmp_path, tiny_model, "nodes", steps=4)
    objects = chart(
        f"--set-file=trainer.config={config}",
        "--set=trainer.nodes=2,verifier.workers=1",
        "--set=trainer.args={--allocator.url=http://demo-allocator:8710}",
    )
    (job,) = [each["metadata"]["name"] for each in objects if each["kind"] == "Job"]
    services = [each["metadata"]["name"] for each in objects if each["kind"] == "Service"]
    resolve_locally(*services, f"{job}-0.{pods(objects)['trainer']['subdomain']}")
    (files,) = [each["data"] for each in objects if each["kind"] == "ConfigMap"]
    Path("/srv/shared").mkdir()
    Path("/srv/config").mkdir()
    Path("/srv/config/train.toml").write_text(files["train.toml"])

    def server(name, port, *flags, ready_path="/readyz"):
        command, env = launch_of(objects, name)
        return Server([*command, *flags], port, env, ready_path)

    with contextlib.ExitStack() as stack:
        stack.enter_context(server("redis", 6379, "--dir", tmp_path, ready_path=None))
        stack.enter_context(server("verifier", 8701))
        stack.enter_context(vigor_server("engine", "--model", tiny_model, port=8000))
        stack.enter_context(server("allocator", 8700))
        second = stack.enter_context(server("allocator", 8710, "--port=8710"))
        agents = []
        for node in range(2):
            command, env = launch_of(objects, "trainer", node)
            agents.append(subprocess.Popen(command, env=os.environ | env, cwd="/srv/shared"))
            stack.callback(agents[-1].terminate)
        assert [agent.wait(400) for agent in agents] == [0, 0]
        key = {"authorization": f"Bearer {env['VIGOR_API_KEY']}"}
        assert httpx.get(f"{second.url}/v1/policy", headers=key).json()["version"] == 4
    assert logged_steps(Path("/srv/shared/runs/nodes")) == [0, 1, 2, 3, 4]
