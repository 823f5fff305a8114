"""The verifier's HTTP API."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry

from vigor_proto.verify import VerifyReply, VerifyRequest
from vigor_service.app import api_router, create_app
from vigor_verifier.admission import Admission
from vigor_verifier.code.routes import code_router
from vigor_verifier.drop_ins import drop_in_router
from vigor_verifier.settings import Settings
from vigor_verifier.verifier import Verifier


def build_app(settings: Settings) -> FastAPI:
    registry = CollectorRegistry()
    verifier = Verifier(settings, registry)
    admission = Admission(verifier, settings.max_pending, registry)
    app = create_app(
        "verifier",
        settings,
        registry=registry,
        why_unready=verifier.why_unready,
        lifespan=lambda _: verifier.running(),
    )
    router = api_router("/v1")

    @router.post("/verify", response_model=VerifyReply)
    async def verify(body: VerifyRequest, request: Request) -> Response:
        """A verdict for each completion of each item, in the order given."""
        reply = VerifyReply(results=await admission.verify(request, body.items))
        return Response(reply.model_dump_json(), media_type="application/json")

    for routes in (router, code_router(verifier.code), drop_in_router(admission)):
        app.include_router(routes)
    return app
