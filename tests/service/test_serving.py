import json
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.processes import Server, free_port
from vigor_proto.limits import MAX_JSON_DEPTH
from vigor_service.guards import nests_too_deep

PROGRAM = """
import contextlib
from prometheus_client import CollectorRegistry
from vigor_proto import Prompt
from vigor_service.app import api_router, create_app
from vigor_service.serving import serve
from vigor_service.settings import ServerSettings

@contextlib.asynccontextmanager
async def lifespan(_):
    yield
    print("cleaned up", flush=True)

async def why_unready():
    return None

def build():
    app = create_app(
        "echo", settings, registry=CollectorRegistry(), why_unready=why_unready, lifespan=lifespan
    )
    router = api_router()

    @router.post("/echo")
    async def echo(prompt: Prompt) -> Prompt:
        return prompt

    app.include_router(router)
    return app

settings = ServerSettings()
serve(settings, build)
"""
PROMPT = {"id": "a", "text": "1 + 1", "task": {"type": "math", "answer": "2"}}
JSON = {"content-type": "application/json"}
KEY = {"authorization": "Bearer secret"}


def echo_server(**variables):
    port = free_port()
    return Server([sys.executable, "-c", PROGRAM], port, {"VIGOR_PORT": str(port), **variables})


@pytest.fixture(scope="module")
def http():
    with (
        echo_server(VIGOR_API_KEY="secret", VIGOR_MAX_BODY_MB="1") as server,
        httpx.Client(base_url=server.url, headers=KEY, timeout=120) as client,
    ):
        yield client


def problem(response, status):
    assert response.status_code == status
    assert response.headers["content-type"] == "application/problem+json"
    return response.json()["detail"]


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic secret", b"Bearer \xe9"])
def test_a_route_needs_the_key(http, header):
    response = http.post("/echo", json=PROMPT, headers={"authorization": header})
    assert "VIGOR_API_KEY" in problem(response, 401)


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"])
def test_probes_and_docs_need_no_key(http, path):
    assert http.get(path, headers={"authorization": ""}).status_code == 200


def test_a_valid_body_reaches_the_route(http):
    body = b"\xef\xbb\xbf" + json.dumps(PROMPT).encode()
    assert http.post("/echo", content=body, headers=JSON).json()["text"] == "1 + 1"


def test_a_wrong_field_is_named(http):
    assert "tekst" in problem(http.post("/echo", json=PROMPT | {"tekst": ""}), 422)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not JSON"),
        (b'{"id": NaN}', "not JSON"),
        (b'{"id": "\\ud800"}', "not JSON"),
        (b"\xff", "not JSON"),
        (b"[" * 65 + b"]" * 65, "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=["cut", "nan", "surrogate", "bytes", "deep", "very deep"],
)
def test_unreadable_bodies_are_refused(http, body, cause):
    assert cause in problem(http.post("/echo", content=body, headers=JSON), 422)


def test_a_form_post_is_refused(http):
    assert "application/json" in problem(http.post("/echo", data={"a": "b"}), 415)


@pytest.mark.parametrize("declared", [True, False])
def test_a_large_body_is_refused(http, declared):
    body = b" " * (2**20 + 1)
    response = http.post("/echo", content=body if declared else iter([body]), headers=JSON)
    assert "1 MB" in problem(response, 413)


@pytest.mark.parametrize(("key", "status"), [("secret", 413), ("wrong", 401)])
def test_a_caller_that_sends_everything_before_it_reads_gets_the_refusal(http, key, status):
    headers = JSON | {"authorization": f"Bearer {key}"}
    request = urllib.request.Request(f"{http.base_url}/echo", bytes(32 * 2**20), headers)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    with refusal.value as reply:
        assert json.load(reply)["status"] == status


def test_an_unknown_route_is_a_problem_too(http):
    assert "/nowhere" in problem(http.get("/nowhere"), 404)


@given(st.integers(1, 80), st.text('[]{}"\\a'), st.booleans())
def test_depth_ignores_brackets_in_strings(depth, text, in_objects):
    value = text
    for _ in range(depth):
        value = {text: value} if in_objects else [text, value, text]
    assert nests_too_deep(json.dumps(value).encode()) == (depth > MAX_JSON_DEPTH)


def test_sigterm_ends_the_lifespan():
    with echo_server() as server:
        server.signal(signal.SIGTERM)
        server.process.wait(timeout=60)
        assert "cleaned up" in server.log()


def refusal(**variables):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode
    return done.stderr


def test_a_public_address_needs_a_key():
    assert "--allow-anonymous" in refusal(VIGOR_HOST="0.0.0.0", VIGOR_PORT="0")


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} is already in use" in refusal(VIGOR_PORT=str(port))


@pytest.mark.parametrize(("password", "status"), [("secret", 200), ("wrong", 401)])
def test_the_key_can_be_a_urls_password(http, password, status):
    assert http.post("/echo", json=PROMPT, auth=("x", password)).status_code == status
