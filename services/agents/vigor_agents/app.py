"""Builds the agents service."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from vigor_agents.settings import Settings
from vigor_agents.upstream import Upstream
from vigor_proto.errors import VigorError
from vigor_service.app import create_app
from vigor_service.garbage import rare_collections


def build_app(settings: Settings) -> FastAPI:
    if not settings.trust_remote_code:
        # transformers would import torch, which takes seconds and 300 MB, and is never used here.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from vigor_agents.chat.model import load_chat_model
    from vigor_agents.claims import Claims
    from vigor_agents.gateway.routes import add_routes

    model = load_chat_model(
        settings.model,
        trust_remote_code=settings.trust_remote_code,
        chat_template=settings.chat_template,
        template_options=settings.chat_template_kwargs or {},
        response_template=settings.response_template,
    )
    if settings.tool and (cause := model.parser.why_no_tools):
        raise VigorError(
            f"{settings.model} cannot be given tools: {cause}. Choose a model that was trained to "
            "call tools, or give a chat template that has them"
        )
    registry = CollectorRegistry()
    claims = Claims(settings, model, _base_url(settings), registry)
    verifiers = Upstream(
        "verifier", settings.verifier, settings.verifier_api_key or settings.api_key
    )

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with verifiers, claims.running(app.state.is_stopping):
            with rare_collections():
                yield

    async def why_unready() -> str | None:
        return claims.why_unready

    # The gateway's routes ask for an episode's key, in place of the service's.
    keyless = settings.model_copy(update={"api_key": None})
    app = create_app(
        "agents", keyless, registry=registry, why_unready=why_unready, lifespan=lifespan
    )
    add_routes(app, claims.plays, verifiers)
    return app


def _base_url(settings: Settings) -> str:
    if settings.public_url:
        return settings.public_url.rstrip("/").removesuffix("/v1") + "/v1"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}/v1"
