"""The install steps and entry point of each image that has no torch."""

import httpx
import pytest

from tests.support.environments import install_image
from tests.support.processes import ROOT, Server, free_port

pytestmark = pytest.mark.timeout(1500)


def title_of(server):
    return httpx.get(f"{server.url}/openapi.json", timeout=120).json()["info"]["title"]


@pytest.mark.parametrize(("image", "probe"), [("allocator", "/healthz"), ("verifier", "/readyz")])
def test_a_service_starts_without_torch(environment, image, probe):
    program, arguments = install_image(environment, image)
    assert not environment.has("torch")
    if image == "allocator":
        environment.run(f"{program} prepare verifier --config {ROOT}/configs/gsm8k.toml --out out")
    port = free_port()
    with Server([program, *arguments], port, {"VIGOR_PORT": str(port)}, probe) as server:
        assert title_of(server) == f"vigor {image}"


def test_the_agents_image_serves_an_agent_without_torch(environment, tiny_model):
    program, arguments = install_image(environment, "agents")
    assert environment.has("openai") and not environment.has("torch")
    port = free_port()
    flags = ["--model", tiny_model, "--command", "true", "--workers", 1]
    # It is healthy while it waits for an allocator.
    flags += ["--allocator", f"http://127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
    with Server(
        [program, *arguments, *flags], port, {"VIGOR_PORT": str(port)}, "/healthz"
    ) as server:
        assert title_of(server) == "vigor agents"
