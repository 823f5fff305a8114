"""Between HTTP and the verifier: refuses work when full, and drops it when its caller leaves."""

from collections.abc import Sequence

from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Gauge

from vigor_proto.tasks import CodeTask, single_tasks
from vigor_proto.verify import Verdict, VerifyItem
from vigor_service.callers import CallerLeft, while_connected
from vigor_service.problems import ProblemError
from vigor_verifier.verifier import Verifier


class Admission:
    def __init__(self, verifier: Verifier, max_pending: int, registry: CollectorRegistry) -> None:
        self._verifier = verifier
        self._max_pending = max_pending
        self._pending = 0
        Gauge(
            "vigor_verifier_pending", "Completions waiting or being judged.", registry=registry
        ).set_function(lambda: self._pending)
        self._dropped = Counter(
            "vigor_verifier_dropped_requests", "Requests not judged.", ["cause"], registry=registry
        )

    async def verify(self, request: Request, items: Sequence[VerifyItem]) -> list[list[Verdict]]:
        tasks = (task for item in items for task in single_tasks(item.task))
        code_tasks = (task for task in tasks if isinstance(task, CodeTask))
        if missing := self._verifier.code.missing_test_sets(code_tasks):
            detail = "store these test sets with PUT /v1/test-sets/{sha256}, then ask again"
            raise ProblemError(409, detail, missing_test_sets=missing)
        # A request of any size fits below the limit; otherwise small ones would starve it.
        if self._pending >= self._max_pending:
            self._dropped.labels("full").inc()
            detail = f"{self._pending} completions are pending (--max-pending {self._max_pending})"
            raise ProblemError(429, detail, retry_after_s=1)
        size = sum(len(item.completions) for item in items)
        self._pending += size
        try:
            return await while_connected(request, self._verifier.verify(items))
        except CallerLeft:
            self._dropped.labels("caller_left").inc()
            raise
        finally:
            self._pending -= size
