"""`/v1/lease`: a run says that it is alive. `runs.py` has the rules."""

import time

from fastapi import APIRouter, Request

from vigor_allocator.pool import runs
from vigor_allocator.pool.perform import update_or_503
from vigor_allocator.pool.shared.view import PoolView
from vigor_proto.base import Name
from vigor_proto.policy import LEASE_S, LeaseRequest
from vigor_service.callers import while_connected
from vigor_service.problems import ProblemError


def add_lease_routes(router: APIRouter, view: PoolView) -> None:
    @router.put("/lease", status_code=204)
    async def renew_lease(request: LeaseRequest, connection: Request) -> None:
        """Takes or renews the run's lease. If another run has one, this waits for it to lapse,
        and answers 409 as soon as that run renews it."""
        await while_connected(connection, _take_lease(view, request))

    @router.delete("/lease", status_code=204)
    async def release_lease(run: Name) -> None:
        """Says that the run has ended. Its policy stays until the next run's."""
        await update_or_503(view, lambda state: runs.release(state, run))


async def _take_lease(view: PoolView, request: LeaseRequest) -> None:
    awaited = None
    while held := await update_or_503(view, lambda s: runs.renew(s, request, time.time())):
        if awaited and held != awaited:
            raise ProblemError(
                409,
                f"run: the run {held.run!r} is alive and holds the pool. A namespace serves "
                "one run at a time: stop that run, or use another allocator or --namespace",
            )
        awaited = held
        await view.until(
            lambda: view.state.lease != held, min(held.expires_at - time.time(), LEASE_S)
        )
