"""Workers that each run many jobs at once.

    to a worker     {"id": 7, "job": …} starts a job, and {"id": 7} cancels it
    from a worker   {"id": 7} says that it has begun, and {"id": 7, "reply": …} ends it

A worker is given its next job only once the last has begun. So a worker whose loop is blocked
collects no jobs, which would use up their time while they wait.
"""

import asyncio
import itertools
from collections import defaultdict
from typing import Any

from prometheus_client import Counter

from vigor_verifier.workers.pool import WorkerLost, WorkerPool, WorkerProcess

# The worker ends a late job itself. This much later, it is taken to be stuck.
_GRACE_S = 2

_Inbox = asyncio.Queue[dict[str, Any] | WorkerLost]


class ConcurrentWorkerPool(WorkerPool):
    def __init__(self, module: str, options: Any, size: int, restarts: Counter) -> None:
        super().__init__(module, options, size, restarts)
        self._numbers = itertools.count()
        self._inboxes: defaultdict[WorkerProcess, dict[int, _Inbox]] = defaultdict(dict)

    async def call(self, job: Any, timeout_s: float) -> Any:
        worker, number = await self._next_idle(), next(self._numbers)
        inboxes = self._inboxes[worker]
        inboxes[number] = inbox = _Inbox()
        worker.send({"id": number, "job": job})
        try:
            try:
                message = await _next_message(worker, inbox, timeout_s)
            finally:
                self._idle.put_nowait(worker)
            if "reply" not in message:
                message = await _next_message(worker, inbox, timeout_s)
        except asyncio.CancelledError:
            worker.send({"id": number})
            raise
        finally:
            del inboxes[number]
        return message["reply"]

    async def _until_exit(self, worker: WorkerProcess) -> None:
        inboxes = self._inboxes[worker]
        try:
            while True:
                message = await worker.receive(None)
                if inbox := inboxes.get(message["id"]):
                    inbox.put_nowait(message)
        except WorkerLost as lost:
            for inbox in self._inboxes.pop(worker).values():
                inbox.put_nowait(lost)


async def _next_message(worker: WorkerProcess, inbox: _Inbox, timeout_s: float) -> dict[str, Any]:
    try:
        async with asyncio.timeout(timeout_s + _GRACE_S):
            message = await inbox.get()
    except TimeoutError:
        raise await worker.end_late_job(timeout_s) from None
    if isinstance(message, WorkerLost):
        raise WorkerLost(str(message), message.exit_code, message.stack)
    return message
