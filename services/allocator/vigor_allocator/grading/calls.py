"""Gathers one batch's completions into verifier calls, those that the plan needs first."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Sequence, Sized
from functools import partial
from itertools import groupby
from typing import NamedTuple

import msgspec

from vigor_allocator.concurrency import task_group, wait_at_most
from vigor_allocator.grading.tasks import traits_of
from vigor_allocator.grading.verifiers import Item, Refused, VerifierFailed, Verifiers
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.pool.types import Priority
from vigor_proto import Verdict
from vigor_proto.rewards import AgentReward
from vigor_proto.rollout import EpisodeEnd, FinishReason, Trajectory

_log = logging.getLogger(__name__)

_LINGER_S = 0.1
_CALL_COMPLETIONS, _CALL_CHARACTERS = 256, 2**22
_QUICK_TYPES = {"math", "choice"}

Answer = Verdict | VerifierFailed


class Completion(NamedTuple):
    """What grading needs of a rollout."""

    prompt: PromptState
    slot: int
    text: str
    finish_reason: FinishReason
    sampled_tokens: int
    end: EpisodeEnd | None
    agent_reward: AgentReward | None

    @classmethod
    def of(cls, prompt: PromptState, slot: int, trajectory: Trajectory) -> "Completion":
        facts = trajectory.finish_reason, trajectory.sampled_length, trajectory.end
        return cls(prompt, slot, trajectory.text, *facts, trajectory.agent_reward)


class _Pending(NamedTuple):
    completion: Completion
    prompt_json: bytes
    avoid: str | None
    reply: asyncio.Future[tuple[str, Answer]]
    """Cancelled with its slot."""


class VerifierCalls:
    def __init__(
        self, batch_id: str, verifiers: Verifiers, limit: asyncio.Semaphore, still_generating: Sized
    ) -> None:
        self._limit = limit
        self._batch_id = batch_id
        self._verifiers = verifiers
        self._still_generating = still_generating
        # By prompt, since the completions of one prompt share an item of a call.
        self._needed: OrderedDict[int, list[_Pending]] = OrderedDict()
        self._guessed: OrderedDict[int, list[_Pending]] = OrderedDict()
        self._has_work, self._send_now = asyncio.Event(), asyncio.Event()

    async def verify(
        self, completion: Completion, prompt_json: bytes, priority: Priority, avoid: str | None
    ) -> tuple[str, Answer]:
        """One try: the verifier's URL, and its answer. A retry names a verifier to `avoid`."""
        pending = _Pending(completion, prompt_json, avoid, asyncio.Future())
        number = completion.prompt.number
        queue = self._needed if number in self._needed else self._guessed
        queue.setdefault(number, []).append(pending)
        self._has_work.set()
        if avoid:
            self._send_now.set()
        priority.when_needed(partial(self._promote, number))
        return await pending.reply

    def _promote(self, number: int) -> None:
        if number in self._guessed:
            self._needed[number] = self._guessed.pop(number)
        # Waiting for a fuller call is free only while the round has far more still to generate.
        waiting = len(self._needed)
        if waiting and (8 * waiting >= len(self._still_generating) or waiting >= _CALL_COMPLETIONS):
            self._send_now.set()

    async def run(self) -> None:
        semaphore = self._limit
        async with task_group() as calls:
            while True:
                await self._has_work.wait()
                await wait_at_most(self._send_now, _LINGER_S)
                while self._needed or self._guessed:
                    # Acquire first, so that a backlog stays here, where needed work can overtake.
                    await semaphore.acquire()
                    if not (pendings := self._take_call()):
                        semaphore.release()
                        continue
                    call = calls.create_task(self._call(pendings))
                    call.add_done_callback(lambda _: semaphore.release())
                    # If every slot of a call is cancelled, ending it frees the verifier's workers.
                    replies = asyncio.gather(*(p.reply for p in pendings), return_exceptions=True)
                    replies.add_done_callback(call.cancel)
                self._has_work.clear()
                self._send_now.clear()

    def _take_call(self) -> list[_Pending]:
        """Quick tasks share a call. Any other prompt goes alone, so as to hold nothing up."""
        call: list[_Pending] = []
        characters = 0
        while queue := self._needed or self._guessed:
            number, pendings = next(iter(queue.items()))
            is_full = len(call) >= _CALL_COMPLETIONS or characters >= _CALL_CHARACTERS
            if call and (is_full or not (_is_quick(call[0]) and _is_quick(pendings[0]))):
                break
            call += [pending for pending in queue.pop(number) if not pending.reply.done()]
            characters += len(pendings[0].prompt_json)
            characters += sum(len(pending.completion.text) for pending in pendings)
        return call

    async def _call(self, pendings: list[_Pending]) -> None:
        by_prompt = groupby(pendings, lambda pending: pending.completion.prompt.number)
        items = [_item(list(each)) for _, each in by_prompt]
        avoid = next((pending.avoid for pending in pendings if pending.avoid), None)
        try:
            url, verdicts = await self._verifiers.verify(items, avoid)
        except VerifierFailed as error:
            if isinstance(error, Refused) and (half := len(pendings) // 2):
                # Halve the call until the completion at fault stands alone.
                await self._call(pendings[:half])
                await self._call(pendings[half:])
            else:
                _answer(pendings, error.url, [error] * len(pendings))
            return
        if failed := next((verdict for verdict in verdicts if verdict.status == "error"), None):
            facts = {"batch": self._batch_id, "verifier": url, "cause": failed.detail}
            _log.warning("a verifier could not judge a completion", extra=facts)
        _answer(pendings, url, verdicts)


def _answer(pendings: list[_Pending], url: str, answers: Sequence[Answer]) -> None:
    for pending, answer in zip(pendings, answers, strict=True):
        if not pending.reply.done():
            pending.reply.set_result((url, answer))


def _is_quick(pending: _Pending) -> bool:
    return pending.completion.prompt.task.type in _QUICK_TYPES


def _item(pendings: list[_Pending]) -> Item:
    task = pendings[0].completion.prompt.task
    counts = [pending.completion.sampled_tokens for pending in pendings]
    return Item(
        task=msgspec.Raw(task.task),
        token_counts=counts if traits_of(task).counts_tokens else None,
        agent_rewards=[each.completion.agent_reward for each in pendings] if task.agent else None,
        prompt=msgspec.Raw(pendings[0].prompt_json),
        completions=[pending.completion.text for pending in pendings],
        finish_reasons=[pending.completion.finish_reason for pending in pendings],
    )
