"""Reads one batch's stream to its summary, across lost connections and lost journals."""

import contextlib
import inspect
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import httpx
from pydantic import ValidationError

from vigor_client._retries import RetryBudget
from vigor_client._session import Session
from vigor_client._submission import Submission
from vigor_client.errors import AllocatorError, BatchFailed, BatchRestarted
from vigor_proto import Group, Reward, Summary, VigorError
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.stream import ExternalReward, ExternalRewards, RewardRequest

Rewards = Sequence[float | Mapping[str, float] | Reward | None]
RewardFunction = Callable[[list[RewardRequest]], Rewards | Awaitable[Rewards]]

_MOST_ATTEMPTS = 4
_BATCH_LOST = (404, 410)


@dataclass(frozen=True)
class BatchResult:
    groups: list[Group]
    """One for each prompt, in the request's order."""
    summary: Summary


class Reader:
    def __init__(
        self, session: Session, submission: Submission, rewards: RewardFunction | None
    ) -> None:
        if rewards is None and any(p.task.type == "external" for p in submission.batch.prompts):
            raise VigorError("the batch has `external` tasks; pass your function as `rewards=`")
        self.id = submission.id
        self.summary: Summary | None = None
        self._session = session
        self._connection = session.connection
        self._submission = submission
        self._reward_function = rewards
        self._attempts = 0
        self._attempt = ""
        self._seq = 0
        self._prompts_read: set[str] = set()
        self._scored: dict[tuple[str, int], Reward] = {}

    async def start(self) -> None:
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:
            raise AllocatorError(
                f"the allocator lost batch {self.id} {_MOST_ATTEMPTS} times; "
                "replicas must share one --redis and --namespace"
            )
        self._attempt = (await self._session.submit(self._submission)).attempt
        self._seq = 0
        self._prompts_read.clear()
        self._scored.clear()

    async def groups(self) -> AsyncGenerator[Group]:
        retries = self._connection.retry_budget(f"batch {self.id}")
        while self.summary is None:
            try:
                async with contextlib.aclosing(self._read_once(retries)) as groups:
                    async for group in groups:
                        yield group
            except AllocatorError as error:
                if error.status not in _BATCH_LOST:
                    raise
                await self._session.restore_policy()
                if self._seq:
                    self._attempt = ""  # The id may be another attempt's now: leave it running.
                    raise BatchRestarted(self.id) from None
                await self.start()
        if self.summary.status != "completed":
            raise BatchFailed(self.id, self.summary)

    async def collect(self) -> BatchResult:
        try:
            while True:
                await self.start()
                with contextlib.suppress(BatchRestarted):
                    found = {group.prompt_id: group async for group in self.groups()}
                    assert self.summary
                    prompts = self._submission.batch.prompts
                    return BatchResult([found[prompt.id] for prompt in prompts], self.summary)
        finally:
            await self.abandon()

    async def abandon(self) -> None:
        """Frees the engines of a batch that nobody will read. Its deadline is the fallback."""
        if self.summary is None and self._attempt:
            self._attempt = ""
            with contextlib.suppress(AllocatorError):
                await self._connection.call_briefly("DELETE", f"/v1/batches/{self.id}")

    async def _read_once(self, retries: RetryBudget) -> AsyncGenerator[Group]:
        query = httpx.QueryParams(after=self._seq, attempt=self._attempt)
        path = f"/v1/batches/{self.id}/groups?{query}"
        url, response = await self._connection.open("GET", path, b"", retries)
        pending = bytearray()
        try:
            async for chunk in self._connection.io.chunks(response):
                # Not `iter_lines`, which also splits at separators that a completion may hold.
                whole, newline, rest = chunk.rpartition(b"\n")
                if newline:
                    lines, pending = (pending + whole).split(b"\n"), bytearray()
                    for group in await self._take(lines):
                        yield group
                    retries.restart()
                pending += rest
            if self.summary is None:
                raise httpx.ReadError("the stream ended before its summary")
        except httpx.TransportError as error:
            await self._connection.retry_after(error, retries, url)
        finally:
            await self._connection.io.release(response)

    async def _take(self, lines: list[bytearray]) -> list[Group]:
        records = [json.loads(line) for line in lines if line.strip()]
        kinds = [record.get("type") for record in records]
        if asked := [r for r in records if r.get("type") == "reward_request"]:
            await self._answer([RewardRequest.model_validate(record) for record in asked])
        if "ping" in kinds and self._seq == 0:
            await self._session.restore_policy()
        groups = [Group.model_validate(r) for r in records if r.get("type") == "group"]
        for group in groups:
            if group.seq != self._seq + 1:
                raise AllocatorError(f"batch {self.id}: group {group.seq} followed {self._seq}")
            if group.prompt_id in self._prompts_read:
                # Redis lost groups that were read, and they have closed again in another order.
                self._attempt = ""
                raise BatchRestarted(self.id)
            self._seq = group.seq
            self._prompts_read.add(group.prompt_id)
        if "summary" in kinds:
            self.summary = Summary.model_validate(records[kinds.index("summary")])
        return groups

    async def _answer(self, requests: list[RewardRequest]) -> None:
        # A request is repeated after a reconnect; the caller's function still sees it once.
        slots = {(request.prompt_id, request.index): request for request in requests}
        new = {slot: request for slot, request in slots.items() if slot not in self._scored}
        if new:
            self._scored.update(zip(new, await self._score(list(new.values())), strict=True))
        rewards = [
            ExternalReward(prompt_id=prompt_id, index=index, **dict(self._scored[prompt_id, index]))
            for prompt_id, index in slots
        ]
        answer = ExternalRewards(rewards=rewards, attempt=self._attempt)
        await self._connection.call("POST", f"/v1/batches/{self.id}/rewards", answer)

    async def _score(self, requests: list[RewardRequest]) -> list[Reward]:
        assert self._reward_function
        given = self._reward_function(requests)
        rewards = list(await given if inspect.isawaitable(given) else given)
        if len(rewards) != len(requests):
            raise VigorError(f"`rewards` gave {len(rewards)} values for {len(requests)} rollouts")
        return list(map(_checked, requests, rewards))


def _checked(request: RewardRequest, given: float | Mapping[str, float] | Reward | None) -> Reward:
    try:
        return Reward.of(given)
    except ValidationError as error:
        raise VigorError(
            f"`rewards` gave {given!r:.200} for prompt {request.prompt_id!r}: "
            + describe_faults(field_faults(error.errors()))
        ) from None
