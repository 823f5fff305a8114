"""The calls that take more than one request: submitting, and keeping the policy in place."""

import uuid
import weakref

from vigor_client._connection import Connection
from vigor_client._lease import LeaseKeeper
from vigor_client._submission import Submission
from vigor_client.errors import AllocatorError
from vigor_proto import BatchProgress, Policy, PolicyUpdate
from vigor_proto.policy import LEASE_S, LeaseRequest


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.run: str | None = None
        """The run of this client's batches and updates, unless they name another."""
        self._last_update: PolicyUpdate | None = None
        self._open_updates: list[PolicyUpdate] = []
        self._lease: LeaseKeeper | None = None

    async def submit(self, submission: Submission) -> BatchProgress:
        unsent = dict(submission.test_sets)
        while True:
            try:
                reply = await self.connection.call("POST", "/v1/batches", submission.body())
                return BatchProgress.model_validate(reply)
            except AllocatorError as error:
                missing = set((error.problem and error.problem.missing_test_sets) or ())
                if not missing or not missing <= unsent.keys():
                    raise
            for sha256 in missing:
                await self.connection.call("PUT", f"/v1/test-sets/{sha256}", unsent.pop(sha256))

    async def policy(self) -> Policy:
        return Policy.model_validate(await self.connection.call("GET", "/v1/policy"))

    async def set_policy(self, update: PolicyUpdate) -> Policy:
        subject = f"policy version {update.version}"
        update = update.model_copy(update={"run": update.run or self.run})
        self._open_updates.append(update)
        try:
            reply = await self.connection.call_until_done("PUT", "/v1/policy", update, subject)
            self._last_update = update
        finally:
            self._open_updates.remove(update)
        if update.run:
            self._keep_lease(LeaseRequest(run=update.run))
        return Policy.model_validate(reply)

    async def begin_run(self, request: LeaseRequest) -> None:
        await self.end_run()
        # With no owner, a repeat of the request would find its own lease in the way.
        request = request.model_copy(update={"owner": request.owner or uuid.uuid4().hex})
        beginning = request.model_copy(update={"begins": True})
        await self.connection.call("PUT", "/v1/lease", beginning, takes_s=LEASE_S)
        self._last_update = None
        self._keep_lease(request)

    async def end_run(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            await lease.release(self.connection.io)

    def _keep_lease(self, request: LeaseRequest) -> None:
        self.run = request.run
        if self._lease and self._lease.request.run == request.run:
            return
        if self._lease:
            self._lease.stop()
        self._lease = LeaseKeeper(request, self.connection.for_thread())
        weakref.finalize(self, self._lease.stop)

    async def restore_policy(self) -> None:
        """A journal that loses its data loses the policy too, and a batch would wait for it."""
        update = self._last_update
        if update is None:
            return
        policy = await self.policy()
        if self._open_updates or self._last_update is not update:
            return  # Another thread is setting a newer policy, or has.
        # Another run's policy is not this client's to replace.
        if policy.run not in (None, update.run):
            return
        if policy.run == update.run and policy.version >= update.version:
            return
        # With no files to load, the engines must still have the version, and the canary checks it.
        if not (update.path or update.adapter) and policy.version != update.version:
            raise AllocatorError(
                f"the allocator has lost policy version {update.version}; "
                "update the engines and set the policy again"
            )
        await self.set_policy(update.model_copy(update={"broadcast": None}))
