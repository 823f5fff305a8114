import pytest

from tests.support.programs import code_verifier


@pytest.fixture(scope="session")
def verifier(tmp_path_factory):
    scratch, env = tmp_path_factory.mktemp("scratch"), {"SERVICE_SECRET": "hunter2-in-the-service"}
    with code_verifier(scratch, "--test-set-cache-mb", 4, env=env) as running:
        yield running


@pytest.fixture
def run(verifier):
    """Runs a script through `/run_code`, and gives the reply with its `run_result` merged in."""

    def run(code, **fields):
        reply = verifier.http.post("/run_code", json={"code": code, "language": "python", **fields})
        assert reply.status_code == 200, reply.text
        return reply.json() | reply.json()["run_result"] | {"outcome": reply.json()["status"]}

    return run
