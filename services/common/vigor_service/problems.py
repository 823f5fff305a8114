"""Every error leaves a server as an RFC 9457 problem document."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from vigor_proto.errors import Problem, describe_faults, field_faults

MEDIA_TYPE = "application/problem+json"


class ProblemError(Exception):
    """Raise in a route to answer with a problem. `members` are added to the document."""

    def __init__(
        self, status: int, detail: str, *, retry_after_s: int | None = None, **members: Any
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.members = members
        self.headers = {} if retry_after_s is None else {"Retry-After": str(retry_after_s)}


def problem_response(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any
) -> Response:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, **members)
    # `json.dumps` escapes a lone surrogate quoted from a request; pydantic would raise on it.
    body = json.dumps(problem.model_dump(exclude_none=True))
    return Response(body, status, headers, MEDIA_TYPE)


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(ProblemError)
    async def raised(_: Request, error: ProblemError) -> Response:
        return problem_response(error.status, error.detail, error.headers, **error.members)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        detail = f"{request.method} {request.url.path[:200]}: {error.detail}"
        return problem_response(error.status_code, detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        # The first part of a location only says body, path or query.
        faults = field_faults([{**e, "loc": e["loc"][1:] or e["loc"]} for e in error.errors()[:5]])
        return problem_response(422, describe_faults(faults), errors=faults)

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return problem_response(500, f"internal error ({type(error).__name__}); see the log")
