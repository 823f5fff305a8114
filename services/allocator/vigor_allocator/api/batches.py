"""`/v1/batches`. Every route works from the journal, so any replica answers for any batch."""

import asyncio
import contextlib
import logging
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from vigor_allocator.api.bodies import json_body
from vigor_allocator.api.intake import ParsedBatch, read_submission
from vigor_allocator.api.ndjson import Ndjson
from vigor_allocator.api.stream import BatchStream
from vigor_allocator.concurrency import in_chunks
from vigor_allocator.journal import records
from vigor_allocator.journal.sizing import size_warnings
from vigor_allocator.journal.store import BatchGone, BatchState, JournalFull, JournalUnavailable
from vigor_allocator.pool.types import sampling_warnings
from vigor_allocator.run.owner import Services
from vigor_allocator.scheduler import BatchScheduler
from vigor_allocator.settings import Settings
from vigor_proto import Batch, BatchProgress
from vigor_proto.batches import BatchSettings
from vigor_proto.rewards import LONGEST_DETAIL
from vigor_proto.stream import ExternalRewards
from vigor_service.app import api_router
from vigor_service.guards import json_bytes
from vigor_service.problems import ProblemError

_log = logging.getLogger(__name__)


class BatchRoutes:
    def __init__(self, settings: Settings, services: Services, scheduler: BatchScheduler) -> None:
        self._settings = settings
        self._journal = services.journal
        self._services = services
        self._scheduler = scheduler
        self._parsing = asyncio.Semaphore(2)
        self._streams: set[Ndjson] = set()
        services.metrics.streams.set_function(lambda: len(self._streams))

    def router(self) -> APIRouter:
        router = api_router("/v1/batches")
        known = {"description": "This batch was submitted before", "model": BatchProgress}
        router.post("", status_code=202, responses={200: known}, openapi_extra=json_body(Batch))(
            self.submit
        )
        router.get("/{id}")(self.progress)
        router.delete("/{id}")(self.cancel)
        router.get("/{id}/groups", response_class=Ndjson, status_code=200)(self.groups)
        router.post("/{id}/rewards", status_code=204)(self.rewards)
        return router

    async def submit(self, request: Request, response: Response) -> BatchProgress:
        """Starts a batch. The same `id` with the same body is the same batch."""
        body = await json_bytes(request)
        async with self._parsing:
            limit = self._journal.capacity.max_bytes
            submission = await asyncio.to_thread(read_submission, body, limit)
        state = await self._accept(submission)
        if state.digest != submission.batch.digest:
            raise ProblemError(409, f"id: batch {state.id!r} exists already, with another body")
        progress = _progress(state, self._journal.capacity.max_bytes)
        if state.attempt != submission.batch.attempt:
            response.status_code = 200
            return progress
        facts = {"batch": state.id, "prompts": progress.prompts, "warnings": progress.warnings}
        _log.info("accepted", extra=facts)
        # The batch is stored, so if this fails, the next renewal of leases finds it unowned.
        with contextlib.suppress(JournalUnavailable):
            await self._scheduler.adopt(state.id)
        return progress

    async def _accept(self, submission: ParsedBatch) -> BatchState:
        if submission.needs_verifier and not self._settings.verifier:
            detail = "prompts: only `external` tasks can be served; there is no --verifier"
            raise ProblemError(422, detail)
        self._journal.capacity.require_fits(submission.least_size)
        try:
            for sha256, tests in submission.test_sets.items():
                await self._journal.put_test_set(sha256, tests)
            return await self._journal.accept(submission.batch)
        except JournalFull:
            self._services.metrics.refused_batches.inc()
            raise

    async def progress(self, id: str) -> BatchProgress:
        """A batch's status and counts, and its settings with every default filled in."""
        return _progress(await self._find(id), self._journal.capacity.max_bytes)

    async def cancel(self, id: str) -> BatchProgress:
        """Stops a batch and frees its engines. One that has ended counts as read."""
        if not (state := await self._find(id)).is_open:
            await self._journal.mark_delivered(id, state.attempt)
        else:
            await self._journal.cancel(id)
            state = await self._find(id)
            self._services.metrics.batches.labels("cancelled").inc()
            _log.info("cancelled", extra={"batch": id})
        await self._services.pool.unpin(id)
        return _progress(state, self._journal.capacity.max_bytes)

    async def groups(
        self,
        id: str,
        after: Annotated[int, Query(ge=0, lt=2**31, description="The last `seq` read.")] = 0,
        attempt: Annotated[str | None, Query(description="410 unless it is current.")] = None,
    ) -> Ndjson:
        """A line for each `Group` as it becomes final, and then a `Summary`.

        Tasks of type `external` add `RewardRequest` lines. Skip any other `type`, such as `ping`.
        If the stream ends before the summary, ask again with `after`.
        """
        state = await self._find(id, attempt)
        if attempt is not None and after > state.groups:
            raise BatchGone(id)
        if len(self._streams) >= self._settings.max_streams:
            detail = f"{len(self._streams)} streams are open already (--max-streams)"
            raise ProblemError(429, detail, retry_after_s=1)
        return Ndjson(BatchStream(self._journal, state, after).chunks(), self._streams)

    async def rewards(self, id: str, body: ExternalRewards) -> None:
        """Answers `reward_request` lines. A rollout's first reward stands."""
        state = await self._find(id, body.attempt)
        if not state.is_open:
            return
        threshold = BatchSettings.model_validate_json(state.header.settings).success_threshold
        answers: list[records.CallerAnswer] = []
        async for given in in_chunks(body.rewards):
            names = [records.ask_blob(each.prompt_id, each.index) for each in given]
            marks = await self._journal.blobs(id, state.attempt, names)
            for each, mark in zip(given, marks, strict=True):
                if mark is None:
                    slot = f"rollout {each.index} of prompt {each.prompt_id!r}"
                    raise ProblemError(422, f"rewards: no reward was requested for {slot}")
                if mark == records.ASK_OPEN:
                    facts = each.parts(threshold), each.detail and each.detail[:LONGEST_DETAIL]
                    answers.append(
                        records.CallerAnswer(each.prompt_id, each.index, each.reward, *facts)
                    )
        if answers:
            await self._journal.answer(id, state.attempt, records.encode(answers))

    async def _find(self, batch_id: str, attempt: str | None = None) -> BatchState:
        if (state := await self._journal.state(batch_id)) is None:
            detail = (
                f"there is no batch {batch_id[:200]!r}: it was never submitted, it has expired, "
                "or the journal lost its data"
            )
            raise ProblemError(404, detail)
        if attempt not in (None, state.attempt):
            raise BatchGone(batch_id)
        return state


def _progress(state: BatchState, max_bytes: int) -> BatchProgress:
    settings = BatchSettings.model_validate(msgspec.json.decode(state.header.settings))
    warnings = size_warnings(settings, state.header.prompts, max_bytes) if state.is_open else []
    return BatchProgress(
        **dict(settings),
        id=state.id,
        status=state.status,
        attempt=state.attempt,
        prompts=state.header.prompts,
        groups=state.groups,
        rollouts=state.totals.scored,
        policy_version=state.totals.policy_version,
        waiting_for=(state.error or state.totals.waiting_for) if state.is_open else None,
        error=None if state.is_open else state.error,
        warnings=sampling_warnings(settings.sampling) + warnings + state.totals.warnings,
    )
