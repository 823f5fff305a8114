"""The calls that take more than one request: submitting, and keeping the policy in place."""

from vigor_client._connection import Connection
from vigor_client._submission import Submission
from vigor_client.errors import AllocatorError
from vigor_proto import BatchProgress, Policy, PolicyUpdate


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._last_update: PolicyUpdate | None = None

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
        reply = await self.connection.call_until_done("PUT", "/v1/policy", update, subject)
        self._last_update = update
        return Policy.model_validate(reply)

    async def restore_policy(self) -> None:
        """A journal that loses its data loses the policy too, and a batch would wait for it."""
        update = self._last_update
        if update is None:
            return
        policy = await self.policy()
        # Another run's policy is not this client's to replace.
        if policy.run not in (None, update.run) or policy.version >= update.version:
            return
        if update.path is None:
            raise AllocatorError(
                f"the allocator has lost policy version {update.version}; "
                "update the engines and set the policy again"
            )
        await self.set_policy(update)
