"""The verifier's routes that only code tasks use."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Request
from pydantic import TypeAdapter, ValidationError

from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.tasks import InlineTests, Sha256
from vigor_service.app import api_router
from vigor_service.callers import while_connected
from vigor_service.guards import parse_json, require_sha256
from vigor_service.problems import ProblemError
from vigor_verifier.code.grader import CodeGrader
from vigor_verifier.code.run_code import RunCodeReply, RunCodeRequest, run_code
from vigor_verifier.code.suites import Suite, prepare

_TESTS: TypeAdapter[InlineTests] = TypeAdapter(InlineTests)
_JSON_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}


def code_router(grader: CodeGrader) -> APIRouter:
    router = api_router()
    # Parsing takes several times a set's size in memory.
    one_at_a_time = asyncio.Lock()

    @router.put(
        "/v1/test-sets/{sha256}", status_code=204, openapi_extra={"requestBody": _JSON_BODY}
    )
    async def put_test_set(sha256: Annotated[Sha256, Path()], request: Request) -> None:
        """Stores the `tests` of a code task, under the SHA-256 of this body's bytes."""
        body = await request.body()
        async with one_at_a_time:
            await asyncio.to_thread(require_sha256, body, sha256)
            suite = grader.store.get(sha256) or await asyncio.to_thread(_parse, body)
            if suite.size_bytes > grader.store.capacity_bytes:
                raise ProblemError(413, "the test set is larger than --test-set-cache-mb")
            grader.store.put(sha256, suite)

    @router.post("/run_code")
    async def post_run_code(body: RunCodeRequest, request: Request) -> RunCodeReply:
        """Runs one Python program, as SandboxFusion does. When busy it queues, then answers 504."""
        return await while_connected(request, run_code(grader.pool, body))

    return router


def _parse(body: bytes) -> Suite:
    try:
        return prepare(_TESTS.validate_python(parse_json(body)))
    except ValidationError as error:
        faults = field_faults(error.errors())
        raise ProblemError(422, describe_faults(faults), errors=faults) from None
