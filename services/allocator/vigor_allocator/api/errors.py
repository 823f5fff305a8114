"""What the journal's and the strategies' errors mean in HTTP."""

from fastapi import FastAPI, Request, Response

from vigor_allocator.journal.store import (
    BatchGone,
    JournalFull,
    JournalUnavailable,
    MissingTestSets,
    TooLarge,
)
from vigor_core import SettingsError
from vigor_service.problems import problem_response

_RETRY_SOON = {"Retry-After": "1"}


def install_handlers(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        match error:
            case SettingsError():
                return problem_response(422, str(error), errors=error.faults)
            case MissingTestSets():
                return problem_response(409, str(error), missing_test_sets=error.hashes)
            case BatchGone():
                return problem_response(410, str(error))
            case TooLarge():
                return problem_response(413, str(error))
            case JournalFull():
                return problem_response(429, str(error), _RETRY_SOON)
        return problem_response(503, str(error), _RETRY_SOON)

    for kind in (SettingsError, MissingTestSets, BatchGone, TooLarge, JournalFull):
        app.add_exception_handler(kind, answer)
    app.add_exception_handler(JournalUnavailable, answer)
