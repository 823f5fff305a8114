"""Schemathesis: no request, valid or not, gets a 5xx or an answer outside the OpenAPI document."""

import os

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.support.fake_verifier import fake_verifier_process
from tests.support.processes import vigor_server
from tests.support.simulated_engine import TASK, SimulatedEngine

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]
EXAMPLES = int(os.environ.get("VIGOR_TEST_FUZZ_EXAMPLES", 15))
# It would have the allocator connect to whatever address was made up.
NEVER_FUZZED = "POST /v1/engines"
TAKE_PROMPTS = ("POST /v1/batches", "POST /v1/plan")
STRATEGIES = ["vigor", "uniform", "dapo", "reinforce_ada", "xrpo", "vip", "knapsack"]


@pytest.fixture(scope="module")
def server(redis_url):
    with SimulatedEngine().in_thread() as engine, fake_verifier_process() as verifier:
        flags = ["--engine", engine.url, "--verifier", verifier.url, "--vocab-size", 50_000]
        with vigor_server("allocator", *flags, "--redis", redis_url, "--namespace", "fuzz") as api:
            yield api


def test_no_route_answers_with_a_server_error(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    # Those that can take the engines out of service come last, since `/readyz` then says 503.
    operations.sort(key=lambda operation: operation.path.startswith(("/v1/engines", "/v1/policy")))
    accepted = []
    for operation in operations:
        if operation.label == NEVER_FUZZED:
            continue
        fuzz(operation, GenerationMode.POSITIVE, server, accepted)
        if operation.body or operation.query:
            fuzz(operation, GenerationMode.NEGATIVE, server, accepted)
    assert accepted
    assert "Traceback" not in server.log()


def fuzz(operation, mode, server, accepted):
    @settings(
        max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(operation.as_strategy(generation_mode=mode), st.sampled_from([None, *STRATEGIES]))
    def one(case, strategy):
        if strategy and mode == GenerationMode.POSITIVE and operation.label in TAKE_PROMPTS:
            make_plausible(case.body, strategy)
        if mode == GenerationMode.POSITIVE and operation.label == "POST /v1/episodes/claim":
            case.body["wait_s"] = 0
        reply = case.call_and_validate(checks=CHECKS, timeout=120)
        if operation.label == "PUT /v1/lease" and reply.status_code == 204:
            # Or the next run's request would wait for this lease to lapse.
            run = {"run": case.body["run"]}
            httpx.delete(f"{server.url}/v1/lease", params=run, trust_env=False).raise_for_status()
        if reply.status_code == 202:
            accepted.append(name := reply.json()["id"])
            httpx.delete(f"{server.url}/v1/batches/{name}", trust_env=False).raise_for_status()

    one()


def make_plausible(body, strategy):
    """The schema cannot say all that a request needs, so few made-up ones would be accepted."""
    body |= {"strategy": {"name": strategy}, "advantage": {"name": "grpo"}, "filter": None}
    for number, prompt in enumerate(body["prompts"]):
        prompt["id"] = f"{number}{prompt['id'][:200]}"
        if "task" in prompt:
            task = prompt["task"]
            if "type" not in task or ("tests" in task and "style" not in task["tests"]):
                prompt["task"] = TASK
            forms = [(name, prompt.pop(name, None)) for name in ("token_ids", "messages", "text")]
            prompt.update([next((form for form in forms if form[1] is not None), ("text", "hi"))])
