"""The deployment files, as the real tools resolve them."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.support.processes import ROOT

CHART = ROOT / "deploy/helm/vigor"
MONITORING = ROOT / "deploy/monitoring"
TWO_TURNS = """
def solve(episode):
    reply = episode.chat(episode.messages)
    episode.chat([*episode.messages, reply, {"role": "user", "content": "Sure?"}])
"""


def tool(name):
    assert "VIGOR_TEST_TOOLS" in os.environ, "run these tests with `make test-deploy`"
    installed = Path(os.environ["VIGOR_TEST_TOOLS"]) / name
    return str(installed) if installed.exists() else name


def run_tool(name, *arguments, check=True, **options):
    command = [tool(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def compose(*variants, **variables):
    files = [ROOT / "docker-compose.yml", *(ROOT / f"deploy/compose/{v}.yml" for v in variants)]
    flags = ["--env-file=/dev/null", *(f"--file={file}" for file in files)]
    done = run_tool("docker-compose", *flags, "config", "--format=json", env=variables)
    assert not done.stderr
    return json.loads(done.stdout)


def fake_gpus(folder, count, driver="580.65.06"):
    """A folder for PATH, whose `nvidia-smi` reports so many GPUs."""
    script = folder / "bin/nvidia-smi"
    script.parent.mkdir(exist_ok=True)
    script.write_text(
        f'#!/bin/sh\ncase "$1" in *index) seq 0 {count - 1};; *) echo {driver};; esac\n'
    )
    script.chmod(0o755)
    return script.parent


def launched(folder):
    """The processes of a service's launch file."""
    return json.loads((folder / "launch.json").read_text())


def chart(*flags):
    """The objects of a release named `demo`."""
    rendered = run_tool("helm", "template", "demo", CHART, *flags).stdout
    return [document for document in yaml.safe_load_all(rendered) if document]


def pods(objects):
    """Each workload's pod spec, by the name of its one container."""
    specs = [
        each["spec"]["template"]["spec"] for each in objects if "template" in each.get("spec", {})
    ]
    return {spec["containers"][0]["name"]: spec for spec in specs}


def resolve_locally(*names):
    # run.sh has mounted this file over /etc/hosts.
    with Path("/srv/hosts").open("a") as hosts:
        hosts.write(f"127.0.0.1 {' '.join(names)}\n")


def write_tiny_run(folder, model, name, steps):
    """A config and data on which a random model is right now and then."""
    rows = [{"prompt": f"Say {n % 10}, take {n}:", "answer": n % 10} for n in range(32)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / f"{name}.toml").write_text(
        f'run = {{dir = "runs/{name}", steps = {steps}}}\n'
        f'model.name = "{model}"\n'
        f'data = {{train = "{folder}/rows.jsonl", eval = "{folder}/rows.jsonl"}}\n'
        "sampling.max_tokens = 16\n"
    )
    return folder / f"{name}.toml"


def logged_steps(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [line["step"] for line in map(json.loads, lines)]
