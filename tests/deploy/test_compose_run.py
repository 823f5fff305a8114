"""The CPU variant as local processes, with the commands, variables and checks of its files."""

import contextlib
import graphlib
import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.deployment import (
    MONITORING,
    TWO_TURNS,
    compose,
    logged_steps,
    resolve_locally,
    tool,
    write_tiny_run,
)
from tests.support.processes import ROOT, wait_until

ENTRY_POINTS = {"prometheus": [tool("prometheus")], "redis": []}


class Project(contextlib.ExitStack):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def services(self, config):
        variables = {"VIGOR_DATA": str(self.data), "VIGOR_CONFIG": config}
        return compose("cpu", "monitoring", **variables)["services"]

    def start(self, name, service):
        for volume in service.get("volumes", []):
            target = Path(volume["target"])
            if target.parent == Path("/srv") and not target.exists():
                target.symlink_to(volume["source"]) if volume["type"] == "bind" else target.mkdir()
        # Volumes outside /srv are the working directories of Redis and Prometheus.
        folder = self.data if name in ENTRY_POINTS else "/srv"
        words = [word.replace("=/prometheus", "=metrics") for word in service["command"] or []]
        with (self.data / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                (service["entrypoint"] or ENTRY_POINTS.get(name, ["vigor"])) + words,
                env={"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
                | service.get("environment", {}),
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait, 60)
        self.callback(process.kill)
        return process

    def up(self, name, service):
        process = self.start(name, service)
        if "healthcheck" not in service:
            assert process.wait(300) == 0, self.log(name)
            return
        form, *words = service["healthcheck"]["test"]
        check = ["sh", "-c", words[0].replace("$$", "$")] if form == "CMD-SHELL" else words

        def is_healthy():
            assert process.poll() is None, self.log(name)
            return subprocess.run(check, capture_output=True, timeout=60).returncode == 0

        wait_until(is_healthy, f"{name} to be healthy", timeout=300, pause=0.5)

    def log(self, name):
        return (self.data / f"{name}.log").read_text()


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    with Project(tmp_path_factory.mktemp("data")) as project:
        (project.data / "agent.py").write_text(TWO_TURNS)
        with write_tiny_run(project.data, tiny_model, "short", steps=2).open("a") as config:
            config.write('agent = {function = "agent.py:solve", workers = 1}\nbatch.prompts = 4\n')
            # Here the containers share their ports.
            config.write("logging.metrics_port = 8713\n")
        with write_tiny_run(project.data, tiny_model, "long", steps=10_000).open("a") as config:
            config.write("engine.context_length = 96\n")
        services = project.services("data/short.toml")
        resolve_locally(*services)
        needs = {name: service.get("depends_on", {}) for name, service in services.items()}
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name != "grafana":
                project.up(name, services[name])
        yield project


def test_the_trainer_completes_its_steps(project):
    assert logged_steps(Path("/srv/runs/short")) == [0, 1, 2]
    assert Path("/srv/runs/short/model/config.json").exists()
    assert '"turns": 2.0' in Path("/srv/runs/short/metrics.jsonl").read_text()
    assert "cannot apply" not in project.log("trainer")


def test_every_service_has_a_secret_that_nobody_set(project):
    for url in ("allocator:8700/v1/policy", "verifier:8701/v1/verify", "engine:8000/weight_info"):
        assert httpx.get(f"http://{url}").status_code == 401
    assert "NOAUTH" in subprocess.run(["redis-cli", "ping"], capture_output=True, text=True).stdout
    secrets = [Path("/srv/launch", f).read_text() for f in ("allocator/api-key", "redis/password")]
    visible = [
        project.log(name) for name in project.services("data/short.toml") if name != "grafana"
    ]
    visible += [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert not any(secret in text for secret in secrets for text in visible)


def test_the_next_run_gets_its_own_engine_and_fills_the_dashboard(project):
    services = project.services("data/long.toml")
    project.up("setup", services["setup"])
    # With no agent, that service runs nothing, and the trainer must not wait for it.
    assert subprocess.run(services["agents"]["healthcheck"]["test"][1:], timeout=60).returncode == 0
    trainer = project.start("trainer", services["trainer"])
    dashboard = json.loads((MONITORING / "grafana/dashboards/vigor.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    silent = {target["expr"].replace("$__rate_interval", "1m") for target in targets}

    def all_answer():
        assert trainer.poll() is None, project.log("trainer")
        silent.difference_update([query for query in silent if has_data(query)])
        return not silent

    with httpx.Client(base_url="http://prometheus:9090/api/v1", timeout=60) as prometheus:

        def has_data(query):
            series = prometheus.get("/query", params={"query": query}).json()["data"]["result"]
            return any(each["value"][1] != "NaN" for each in series)

        try:
            wait_until(all_answer, "data", timeout=240, pause=2)
        finally:
            print("without data:", silent)
        names = set(prometheus.get("/label/__name__/values").json()["data"])
    key = {"authorization": f"Bearer {Path('/srv/launch/allocator/api-key').read_text()}"}
    (engine,) = httpx.get("http://allocator:8700/v1/engines", headers=key).json()["engines"]
    assert engine["context_length"] == 96
    alerts = (ROOT / "deploy/monitoring/alerts.yml").read_text()
    assert set(re.findall(r"vigor_\w+", alerts)) <= names
