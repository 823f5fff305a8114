"""Tells the allocator that a run is alive, for as long as its client is open."""

import atexit
import contextlib
import threading
import time

import httpx

from vigor_client._connection import Connection
from vigor_client._io import Io, finish
from vigor_client.errors import AllocatorError
from vigor_proto.policy import LeaseRequest

_RENEW_EVERY_S = 2.0
_RELEASE_WAIT_S = 2.0


class LeaseKeeper:
    """Renews from a thread, since a training step may block the caller's, event loop and all."""

    def __init__(self, request: LeaseRequest, blocking: Connection) -> None:
        self.request = request
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=lambda: finish(self._keep(blocking)), daemon=True)
        atexit.register(self._release_at_exit)
        self._thread.start()

    def stop(self) -> None:
        """The thread gives the lease up as it ends, so that no renewal can follow that."""
        self._stopped.set()

    async def release(self, io: Io) -> None:
        """Waits only briefly, since a lease also lapses by itself."""
        self.stop()
        deadline = time.monotonic() + _RELEASE_WAIT_S
        while self._thread.is_alive() and time.monotonic() < deadline:
            await io.sleep(0.005)

    def _release_at_exit(self) -> None:
        self.stop()
        self._thread.join(_RELEASE_WAIT_S)

    async def _keep(self, connection: Connection) -> None:
        # A refusal means that the run was displaced. Its next batch or update reports that.
        while not self._stopped.wait(_RENEW_EVERY_S):
            with contextlib.suppress(AllocatorError):
                await connection.call("PUT", "/v1/lease", self.request)
        with contextlib.suppress(AllocatorError):
            await connection.call("DELETE", f"/v1/lease?{httpx.QueryParams(run=self.request.run)}")
        await connection.io.close()
        atexit.unregister(self._release_at_exit)
