"""Grades math and choice tasks in the math workers."""

import asyncio
import signal
from collections.abc import Sequence
from typing import Any

from prometheus_client import Counter

from vigor_proto.golds import LONGEST_GOLD
from vigor_proto.tasks import ChoiceTask, MathTask
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.reasoning import prompt_text
from vigor_verifier.settings import Settings
from vigor_verifier.workers.pool import WorkerLost, WorkerPool

_Task = dict[str, Any]
_Completion = tuple[str, str | None]
"""A completion, and why it ended."""

# The question is at the end of a prompt, after any instructions and examples.
_PROMPT_END = 16_000
_LONGEST_COMPLETION = 16_000_000
_COMPLETIONS_A_JOB = 32
_CHARACTERS_A_JOB = 2**22
# A worker that is given no CPU at all, as when it is stopped, never meets its CPU limit.
_STALL_S = 120


class MathGrader:
    def __init__(self, settings: Settings, restarts: Counter) -> None:
        self._cpu_s = settings.math_cpu_s
        limits = {"cpu_s": settings.math_cpu_s, "memory_mb": settings.math_memory_mb}
        self.pool = WorkerPool(
            "vigor_verifier.workers.math_worker", limits, settings.workers, restarts
        )

    async def grade(self, task: MathTask | ChoiceTask, item: VerifyItem) -> list[Verdict]:
        count = len(item.completions)
        gold = task.options if isinstance(task, ChoiceTask) else [task.answer]
        if sum(map(len, gold)) > LONGEST_GOLD:
            detail = f"the gold answer is over {LONGEST_GOLD:,} characters long"
            return [Verdict(status="invalid_task", detail=detail)] * count
        reasons: Sequence[str | None] = item.finish_reasons or [None] * count
        replies = list(zip(item.completions, reasons, strict=True))
        distinct = [r for r in dict.fromkeys(replies) if len(r[0]) <= _LONGEST_COMPLETION]
        shared = {**task.model_dump(), "prompt": prompt_text(item.prompt)[-_PROMPT_END:]}
        verdicts = await self._run_all(shared, _split(distinct))
        return [verdicts.get(reply, _TOO_LONG) for reply in replies]

    async def _run_all(
        self, task: _Task, jobs: list[list[_Completion]]
    ) -> dict[_Completion, Verdict]:
        if len(jobs) == 1:
            return await self._run(task, jobs[0])
        parts = await asyncio.gather(*(self._run(task, job) for job in jobs))
        return {text: verdict for part in parts for text, verdict in part.items()}

    async def _run(self, task: _Task, completions: list[_Completion]) -> dict[_Completion, Verdict]:
        job = {**task, "replies": completions}
        try:
            reply = await self.pool.call(job, _STALL_S + self._cpu_s * len(completions))
        except WorkerLost as lost:
            if len(completions) > 1 and lost.exit_code is not None:
                # One at a time, so that only the completion at fault pays for it.
                return await self._run_all(task, [[text] for text in completions])
            return dict.fromkeys(completions, self._unanswered(lost))
        if "fault" in reply:
            return dict.fromkeys(completions, Verdict(status="invalid_task", detail=reply["fault"]))
        grades = zip(completions, reply["grades"], strict=True)
        return {text: _scored(*grade) for text, grade in grades}

    def _unanswered(self, lost: WorkerLost) -> Verdict:
        if lost.exit_code == -signal.SIGPROF:
            return _scored(False, f"the answer passed the limit of {self._cpu_s:g} s of CPU time")
        return Verdict(status="error", detail=str(lost))


def _scored(correct: bool, detail: str, found_answer: str | None = None) -> Verdict:
    return Verdict(
        status="ok",
        reward=float(correct),
        passed=int(correct),
        total=1,
        detail=detail,
        answered=found_answer is not None,
        found_answer=found_answer,
    )


_TOO_LONG = _scored(False, f"the completion is over {_LONGEST_COMPLETION:,} characters long")


def _split(completions: list[_Completion]) -> list[list[_Completion]]:
    jobs: list[list[_Completion]] = []
    room = 0
    for completion in completions:
        if not jobs or len(completion[0]) > room or len(jobs[-1]) == _COMPLETIONS_A_JOB:
            jobs.append([])
            room = _CHARACTERS_A_JOB
        jobs[-1].append(completion)
        room -= len(completion[0])
    return jobs
