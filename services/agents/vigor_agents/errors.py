"""Errors that an agent is told of, and those that must never become its reward."""

import errno
import socket

from vigor_proto.errors import VigorError

_OUTAGE_ERRNOS = (
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
    errno.EMFILE,
    errno.ENFILE,
    socket.EAI_AGAIN,
)


class Refusal(VigorError):
    """Its status is a 4xx that the client libraries do not retry."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def is_outage(error: BaseException) -> bool:
    """Client libraries and task groups wrap the error that they met in errors of their own."""
    errors = [error]
    for each in errors:
        if isinstance(each, ConnectionError) or getattr(each, "errno", None) in _OUTAGE_ERRNOS:
            return True
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        inner = (each.__cause__ or each.__context__, *members)
        errors.extend(cause for cause in inner if cause is not None and cause not in errors)
    return False
