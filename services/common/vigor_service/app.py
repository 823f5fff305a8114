"""Builds a FastAPI app with the routes and guards that every server has."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from vigor_proto.errors import Problem
from vigor_service import problems
from vigor_service.endings import AnswerAtShutdown, DiscardRefusedBody
from vigor_service.guards import JsonRoute, LimitBody, RequireKey
from vigor_service.settings import ServerSettings


def api_router(prefix: str = "") -> APIRouter:
    """A router whose routes read JSON within the limits, and document their errors."""
    content = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    error = {"description": "A problem document", "model": Problem, "content": content}
    return APIRouter(prefix=prefix, route_class=JsonRoute, responses={"4XX": error, "5XX": error})


def create_app(
    name: str,
    settings: ServerSettings,
    *,
    registry: CollectorRegistry,
    why_unready: Callable[[], Awaitable[str | None]],
    lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]] | None = None,
) -> FastAPI:
    """Starts nothing: processes and connections belong in `lifespan`."""
    app = FastAPI(
        title=f"vigor {name}", version=version("vigor-rl"), lifespan=lifespan, redoc_url=None
    )
    problems.install_handlers(app)
    app.add_middleware(LimitBody, megabytes=settings.max_body_mb)
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key.get_secret_value())
    app.add_middleware(DiscardRefusedBody)
    app.add_middleware(AnswerAtShutdown)
    ProcessCollector(registry=registry)
    probes = api_router()

    @probes.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @probes.get("/readyz")
    async def readyz() -> dict[str, str]:
        """The server can take work. If not, a 503 says why."""
        if reason := await why_unready():
            raise problems.ProblemError(503, reason)
        return {"status": "ready"}

    @probes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(probes)
    return app
