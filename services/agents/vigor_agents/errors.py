"""Errors that an agent is told of, and those that must never become its reward."""

from vigor_proto.errors import VigorError


class Refusal(VigorError):
    """Its status is a 4xx that the client libraries do not retry."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def is_outage(error: BaseException) -> bool:
    """Client libraries wrap the `ConnectionError` that they met in errors of their own."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return any(isinstance(each, ConnectionError) for each in seen)
