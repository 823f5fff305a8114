"""Gathers one batch's completions into verifier calls, and retries until each is judged."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vigor_allocator.concurrency import wait_at_most
from vigor_allocator.grading.verifiers import Item, Refused, Verdict, VerifierFailed, Verifiers
from vigor_allocator.journal.records import Fault, Score, StoredTask

_log = logging.getLogger(__name__)

_LINGER_S = 0.1
_CALL_COMPLETIONS, _CALL_CHARACTERS = 256, 2**22
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 2.0


@dataclass(slots=True)
class _Work:
    prompt: int
    task: StoredTask
    texts: dict[int, str] = field(default_factory=dict)
    tries: int = 0
    last_verifier: str | None = None
    was_refused_alone: bool = False

    def item(self) -> Item:
        prompt = self.task.source if self.task.type == "custom" else b"null"
        return Item(msgspec.Raw(self.task.task), list(self.texts.values()), msgspec.Raw(prompt))


class Grader:
    def __init__(
        self, batch_id: str, verifiers: Verifiers, report: Callable[[Score | Fault], None]
    ) -> None:
        self._batch_id = batch_id
        self._verifiers = verifiers
        self._report = report
        self._needed: OrderedDict[int, _Work] = OrderedDict()
        self._guessed: OrderedDict[int, _Work] = OrderedDict()
        self._calls: dict[asyncio.Task[None], set[int]] = {}
        self._closed: set[int] = set()
        self._failures: dict[int, str] = {}
        self._has_work, self._hurry = asyncio.Event(), asyncio.Event()

    @property
    def failure(self) -> str | None:
        """Why a call that is still being retried last failed."""
        return next(iter(self._failures.values()), None)

    def add(self, prompt: int, index: int, task: StoredTask, text: str, *, needed: bool) -> None:
        queue = self._needed if prompt in self._needed else self._guessed
        if prompt not in queue:
            queue[prompt] = _Work(prompt, task)
        queue[prompt].texts[index] = text
        if needed:
            self.promote(prompt)
        self._has_work.set()

    def promote(self, prompt: int) -> None:
        if work := self._guessed.pop(prompt, None):
            self._needed[prompt] = work

    def pace(self, generating: int) -> None:
        """Waiting for fuller calls is free only while the round has far more still to generate."""
        waiting = len(self._needed)
        if waiting and (8 * waiting >= generating or waiting >= _CALL_COMPLETIONS):
            self._hurry.set()

    def forget(self, prompt: int) -> None:
        """Drops a closed prompt's work. Ending a call frees the verifier's workers."""
        self._closed.add(prompt)
        self._needed.pop(prompt, None)
        self._guessed.pop(prompt, None)
        self._failures.pop(prompt, None)
        for call, prompts in self._calls.items():
            prompts.discard(prompt)
            if not prompts:
                call.cancel()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                while True:
                    await self._has_work.wait()
                    await wait_at_most(self._hurry, _LINGER_S)
                    while self._needed or self._guessed:
                        await self._send_next()
                    self._has_work.clear()
                    self._hurry.clear()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _send_next(self) -> None:
        # The place comes first, so that a backlog stays here, where needed work can overtake.
        places = self._verifiers.places
        await places.acquire()
        works = self._take()
        self._spawn(self._try(works), works).add_done_callback(lambda _: places.release())

    def _spawn(self, job: Coroutine[Any, Any, None], works: list[_Work]) -> asyncio.Task[None]:
        call = self._tasks.create_task(job)
        self._calls[call] = {work.prompt for work in works}
        call.add_done_callback(self._calls.pop)
        return call

    def _take(self) -> list[_Work]:
        """Math is quick and shares a call. Anything else goes alone, so as to hold nothing up."""
        queue, works = self._needed or self._guessed, list[_Work]()
        completions = characters = 0
        while queue and completions < _CALL_COMPLETIONS and characters < _CALL_CHARACTERS:
            work = next(iter(queue.values()))
            if works and not works[0].task.type == work.task.type == "math":
                break
            works.append(queue.pop(work.prompt))
            completions += len(work.texts)
            characters += sum(map(len, work.texts.values()))
            queue = self._needed or self._guessed
        return works

    async def _try(self, works: list[_Work]) -> None:
        if not works:
            return
        try:
            items = [work.item() for work in works]
            url, results = await self._verifiers.verify(items, avoid=works[0].last_verifier)
        except Refused as error:
            self._find_refused(works, error)
        except VerifierFailed as error:
            self._retry(works, str(error))
        else:
            causes = [self._settle(url, *pair) for pair in zip(works, results, strict=True)]
            if cause := next(filter(None, causes), None):
                _log.warning(cause, extra={"batch": self._batch_id})
                self._retry([work for work in works if work.texts], cause)

    def _settle(self, url: str, work: _Work, verdicts: list[Verdict]) -> str | None:
        """Leaves in `work` what the verifier failed to judge, and returns its reason."""
        cause, work.last_verifier = None, url
        self._failures.pop(work.prompt, None)
        for index, verdict in zip(list(work.texts), verdicts, strict=True):
            if verdict.status == "invalid_task":
                reason = verdict.detail or "the verifier gave no reason"
                self._report(Fault(work.prompt, index, f"invalid task: {reason}"))
            elif verdict.status == "ok" and verdict.reward is not None:
                counts = verdict.passed, verdict.total
                self._report(Score(work.prompt, index, verdict.reward, *counts))
            else:
                cause = f"the verifier {url}: {verdict.detail or 'it gave no reward'}"
                continue
            del work.texts[index]
        return cause

    def _retry(self, works: list[_Work], cause: str) -> None:
        works = [work for work in works if work.prompt not in self._closed]
        for work in works:
            work.tries += 1
            self._failures[work.prompt] = cause
        if works:
            self._spawn(self._try_later(works), works)

    async def _try_later(self, works: list[_Work]) -> None:
        # It holds no place meanwhile: one batch's failures must not starve the others.
        await asyncio.sleep(min(_FIRST_PAUSE_S * works[0].tries ** 2, _LONGEST_PAUSE_S))
        async with self._verifiers.places:
            await self._try(works)

    def _find_refused(self, works: list[_Work], refusal: Refused) -> None:
        """Halves a refused call until the slot at fault stands alone."""
        slots = [
            _Work(work.prompt, work.task, {index: text})
            for work in works
            for index, text in work.texts.items()
        ]
        if len(slots) > 1:
            for half in (slots[: len(slots) // 2], slots[len(slots) // 2 :]):
                self._spawn(self._try_later(half), half)
        elif not works[0].was_refused_alone:
            # That verifier may be the odd one out, with another version or a lower limit.
            works[0].was_refused_alone, works[0].last_verifier = True, refusal.url
            self._spawn(self._try_later(works), works)
        else:
            self._report(Fault(works[0].prompt, next(iter(works[0].texts)), str(refusal)))
