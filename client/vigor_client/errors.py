"""What the SDK raises. All are `VigorError`s."""

from vigor_proto import Summary, VigorError
from vigor_proto.errors import Problem


class AllocatorError(VigorError):
    """The allocator refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, message: str, problem: Problem | None = None) -> None:
        super().__init__(message)
        self.problem = problem
        self.status = problem.status if problem else None


class BatchFailed(VigorError):
    """The batch ended as `failed` or `cancelled`."""

    def __init__(self, batch_id: str, summary: Summary) -> None:
        ending = "was cancelled" if summary.status == "cancelled" else "failed"
        cause = f": {summary.error}" if summary.error else ""
        super().__init__(f"batch {batch_id} {ending}{cause}")
        self.summary = summary


class BatchRestarted(VigorError):
    """The allocator lost a batch midway. Drop the groups taken so far, and stream it again."""

    def __init__(self, batch_id: str) -> None:
        super().__init__(
            f"the allocator lost batch {batch_id} after some of its groups were read; "
            "drop those groups and submit it again"
        )
