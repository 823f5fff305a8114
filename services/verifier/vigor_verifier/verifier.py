"""Hands each item to the grader of its task's type, and counts the verdicts."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram

from vigor_proto.rewards import CORRECT
from vigor_proto.tasks import (
    ChoiceTask,
    CodeTask,
    CustomTask,
    EpisodeTask,
    FormatTask,
    GymTask,
    JudgeTask,
    LengthTask,
    MathTask,
    PartsTask,
    SingleTask,
)
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.code.grader import CodeGrader
from vigor_verifier.functions import FunctionGrader
from vigor_verifier.gym.grader import GymGrader
from vigor_verifier.judge.judge import Judge
from vigor_verifier.math_grader import MathGrader
from vigor_verifier.parts import agents_verdicts, weighted_sum
from vigor_verifier.reasoning import ANY_FORM, form_left_open, reply_in
from vigor_verifier.settings import Settings
from vigor_verifier.shaping import check_format, penalize_length
from vigor_verifier.special_tokens import without_final_tokens

T = TypeVar("T")

_ITEM_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2, 10, 60, 300)
# Characters in an item, past which reading them would hold up other requests.
_LONG_TEXT = 2**20


class Verifier:
    """Starts nothing until `running` is entered."""

    def __init__(self, settings: Settings, registry: CollectorRegistry) -> None:
        self._verdicts = Counter(
            "vigor_verifier_verdicts", "Completions judged.", ["type", "verdict"], registry=registry
        )
        self._item_seconds = Histogram(
            "vigor_verifier_item_seconds",
            "Time to judge one item, with its wait for a worker.",
            ["type"],
            buckets=_ITEM_BUCKETS_S,
            registry=registry,
        )
        restarts = Counter(
            "vigor_verifier_worker_restarts", "Workers replaced.", ["type"], registry=registry
        )
        self._math = MathGrader(settings, restarts.labels("math"))
        self._functions = FunctionGrader(settings, restarts.labels("custom"))
        self._judge = Judge(settings, registry)
        self.code = CodeGrader(settings, settings.workers, registry)
        self._gym = GymGrader(settings.code_workers or settings.workers, settings.scratch_dir)
        self._items_at_once = 4 * max(settings.workers, settings.code_workers or 0)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with (
            self._math.pool,
            self._functions.running(),
            self.code,
            self._gym,
            self._judge.running(),
        ):
            yield

    async def why_unready(self) -> str | None:
        return self._math.pool.failure or self._functions.failure

    async def verify(self, items: Sequence[VerifyItem]) -> list[list[Verdict]]:
        """Computes a few items at a time, so that a large request does not hold up small ones."""
        computing = asyncio.Semaphore(self._items_at_once)
        return await _all_of(self._grade_whole(item, computing) for item in items)

    async def _grade_whole(self, item: VerifyItem, computing: asyncio.Semaphore) -> list[Verdict]:
        if not item.completions:
            return []
        if not isinstance(whole := item.task, PartsTask):
            return await self._grade_and_count(whole, item, computing)
        parts = whole.parts
        has_episode = any(isinstance(part.task, EpisodeTask) for part in parts.values())
        by_part = await _all_of(
            self._grade_and_count(part.task, item, computing)
            if has_episode or name != CORRECT
            else self._grade_unless_given(part.task, item, computing)
            for name, part in parts.items()
        )
        rows = zip(*by_part, strict=True)
        return [weighted_sum(whole, dict(zip(parts, row, strict=True))) for row in rows]

    async def _grade_unless_given(
        self, task: SingleTask, item: VerifyItem, computing: asyncio.Semaphore
    ) -> list[Verdict]:
        given = item.agent_rewards or [None] * len(item.completions)
        if None not in given:
            return agents_verdicts(item)
        graded = await self._grade_and_count(task, item, computing)
        if not item.agent_rewards:
            return graded
        rows = zip(given, graded, agents_verdicts(item), strict=True)
        return [ours if reward is None else theirs for reward, ours, theirs in rows]

    async def _grade_and_count(
        self, task: SingleTask, item: VerifyItem, computing: asyncio.Semaphore
    ) -> list[Verdict]:
        # The judge and async functions only wait, and have limits of their own.
        waits = isinstance(task, JudgeTask) or (
            isinstance(task, CustomTask) and self._functions.is_async(task)
        )
        async with contextlib.nullcontext() if waits else computing:
            start = time.monotonic()
            item = await _off_loop_if_long(as_judged, item.model_copy(update={"task": task}))
            verdicts = await self._grade(task, item)
        if isinstance(task, MathTask) and task.second_opinion:
            verdicts = await self._judge.review(task, item, verdicts)
        self._item_seconds.labels(task.type).observe(time.monotonic() - start)
        for label, count in collections.Counter(map(verdict_label, verdicts)).items():
            self._verdicts.labels(task.type, label).inc(count)
        return verdicts

    async def _grade(self, task: SingleTask, item: VerifyItem) -> list[Verdict]:
        match task:
            case MathTask() | ChoiceTask():
                return await self._math.grade(task, item)
            case CodeTask():
                return await self.code.grade(task, item.completions, item.finish_reasons)
            case GymTask():
                return await self._gym.grade(task, item)
            case CustomTask():
                return await self._functions.grade(task, item)
            case JudgeTask():
                return await self._judge.score(task, item)
            case FormatTask():
                return await _off_loop_if_long(partial(check_format, task), item)
            case LengthTask():
                return penalize_length(task, item)
            case EpisodeTask():
                return agents_verdicts(item)


async def _all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


async def _off_loop_if_long(read: Callable[[VerifyItem], T], item: VerifyItem) -> T:
    is_long = sum(map(len, item.completions)) > _LONG_TEXT
    return await asyncio.to_thread(read, item) if is_long else read(item)


def as_judged(item: VerifyItem) -> VerifyItem:
    """The item with each completion reduced to its reply.

    A reward function or a format check keeps the reasoning, since it may be scoring the tags.
    """
    if isinstance(item.task, CustomTask | FormatTask | LengthTask):
        texts = [without_final_tokens(text) for text in item.completions]
        return item.model_copy(update={"completions": texts})
    open_form = form_left_open(item.prompt)
    if isinstance(item.task, MathTask) and item.task.starts_in_reasoning:
        open_form = open_form or ANY_FORM
    replies = [reply_in(text, open_form) for text in item.completions]
    reasons = item.finish_reasons and [
        "stop" if reply.ended_turn else reason
        for reply, reason in zip(replies, item.finish_reasons, strict=True)
    ]
    texts = [reply.text for reply in replies]
    return item.model_copy(update={"completions": texts, "finish_reasons": reasons})


def verdict_label(verdict: Verdict) -> str:
    if verdict.reward is None:
        return verdict.status
    if verdict.correct:
        return "correct"
    return "partial" if verdict.reward > 0 else "wrong"
