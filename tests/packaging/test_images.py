"""Each Dockerfile's install steps and entry point, replayed without Docker."""

import json
import re
import shutil

import httpx
import pytest

from tests.support.processes import ROOT, Server, free_port

pytestmark = pytest.mark.timeout(1500)


def install(environment, image):
    """The image's entry point and default arguments."""
    context = environment.folder / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    dockerfile = (ROOT / f"deploy/{image}.Dockerfile").read_text().replace("\\\n", "")
    # A second stage needs another image.
    dockerfile = "".join(re.split(r"^FROM ", dockerfile, flags=re.M)[:2])
    assert re.search(r"^USER [1-9]", dockerfile, re.M)
    for step in re.findall(r"^RUN .*?(pip install .*)$", dockerfile, re.M):
        environment.run(step.replace("/src", str(context)))
    shutil.rmtree(context)
    (program,), arguments = map(
        json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.*)$", dockerfile, re.M)
    )
    return environment.bin / program, arguments


@pytest.mark.parametrize(("image", "probe"), [("allocator", "/healthz"), ("verifier", "/readyz")])
def test_a_service_starts_without_torch(environment, image, probe):
    program, arguments = install(environment, image)
    assert not environment.has("torch")
    if image == "allocator":
        environment.run(f"{program} prepare verifier --config {ROOT}/configs/gsm8k.toml --out out")
    port = free_port()
    with Server([program, *arguments], port, {"VIGOR_PORT": str(port)}, probe) as server:
        assert httpx.get(f"{server.url}/openapi.json").json()["info"]["title"] == f"vigor {image}"


def test_the_agents_image_serves_an_agent_without_torch(environment, tiny_model):
    program, arguments = install(environment, "agents")
    assert environment.has("openai") and not environment.has("torch")
    port = free_port()
    flags = ["--model", tiny_model, "--command", "true", "--workers", 1]
    # It is healthy while it waits for an allocator.
    flags += ["--allocator", f"http://127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
    with Server(
        [program, *arguments, *flags], port, {"VIGOR_PORT": str(port)}, "/healthz"
    ) as server:
        assert httpx.get(f"{server.url}/openapi.json").json()["info"]["title"] == "vigor agents"


def test_the_trainer_image_serves_a_model_and_has_the_trainer(environment, tiny_model):
    program, arguments = install(environment, "trainer")
    assert "train" in environment.run(f"{program} {' '.join(arguments)}")
    environment.run(
        "torchrun --module vigor_cli train --help; python -c 'import vigor_trainer.loop.start'"
    )
    port = free_port()
    command = [program, "serve", "engine", "--model", tiny_model, "--port", port]
    with Server(command, port, environment.variables) as server:
        assert httpx.get(f"{server.url}/v1/models").json()["data"]
