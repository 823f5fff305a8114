"""Turns a gym task and its completions into verdicts."""

import asyncio
import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from prometheus_client import CollectorRegistry

from vigor_proto.gym import NOT_INSTALLED, why_refused
from vigor_proto.tasks import GymTask
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.code.grader import unjudged
from vigor_verifier.found import quoted
from vigor_verifier.gym.answers import answer_in, is_wrongly_accepted, why_not_scored
from vigor_verifier.sandbox.pool import SandboxPool, SandboxWorker
from vigor_verifier.sandbox.protocol import (
    MB,
    RETURNED,
    Limits,
    Program,
    SandboxError,
    SandboxSetupError,
    UnusableTestError,
)

_LIBRARY = "reasoning_gym"
_SCORER = Path(__file__).with_name("scorer.py").read_text()
_LIMITS = Limits(time_s=10, memory_bytes=1024 * MB, output_bytes=MB)
_ANSWERS_A_RUN = 32


class _ScorerFailed(Exception):
    pass


class GymGrader:
    """Its workers import the library, which takes seconds, so they start at the first task."""

    def __init__(self, workers: int, scratch_root: Path | None) -> None:
        # A registry of its own, since the sandbox's metrics describe the pool for code.
        self._pool = SandboxPool(workers, scratch_root, CollectorRegistry(), preload=_LIBRARY)
        self._start: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._start:
            self._start.cancel()
            await asyncio.gather(self._start, return_exceptions=True)
        await self._pool.stop()

    async def grade(self, task: GymTask, item: VerifyItem) -> list[Verdict]:
        reasons = item.finish_reasons or ["stop"] * len(item.completions)
        replies = zip(item.completions, reasons, strict=True)
        try:
            _check(task)
            await self._started()
            answers, objections = await asyncio.to_thread(_screened, task, list(replies))
            async with self._pool.borrow() as worker:
                scores = await _scores(worker, task, [a for a in objections if not objections[a]])
        except (UnusableTestError, SandboxError) as error:
            return [unjudged(error)] * len(item.completions)
        return [_verdict(task, answer, objections[answer] or scores[answer]) for answer in answers]

    async def _started(self) -> None:
        if not (self._start or find_spec(_LIBRARY)):
            raise SandboxSetupError(f"gym tasks are refused: on the verifier, {NOT_INSTALLED}")
        self._start = self._start or asyncio.create_task(self._pool.start())
        await asyncio.shield(self._start)
        if self._pool.cannot_work:
            raise SandboxSetupError(f"gym tasks need the sandbox, and {self._pool.refusal}")


def _check(task: GymTask) -> None:
    if refusal := why_refused(task.dataset):
        raise UnusableTestError(refusal)
    if not isinstance(task.entry.get("metadata"), dict):
        raise UnusableTestError("the entry has no metadata; give the item as the library made it")


def _screened(
    task: GymTask, replies: list[tuple[str, str]]
) -> tuple[list[str], dict[str, str | None]]:
    answers = [answer_in(text, reason == "length") for text, reason in replies]
    return answers, {answer: why_not_scored(task, answer) for answer in answers}


async def _scores(
    worker: SandboxWorker, task: GymTask, answers: list[str]
) -> dict[str, float | str]:
    """Each answer's score, or why the scorer gave none.

    The gold answer is scored too: if it fails, the entry is damaged, and no score can be trusted.
    """
    gold = [] if task.entry.get("answer") is None else [str(task.entry["answer"]).strip()]
    scores: dict[str, float | str] = {}
    distinct = list(dict.fromkeys([*gold, *answers]))
    for start in range(0, len(distinct) or 1, _ANSWERS_A_RUN):
        together = distinct[start : start + _ANSWERS_A_RUN]
        try:
            scores |= await _run(worker, task, together)
        except _ScorerFailed:
            scores |= await _run_apart(worker, task, gold, together)
    if gold and scores[gold[0]] != 1:
        raise UnusableTestError(
            f"the scorer of {task.dataset} gives the entry's own answer {scores[gold[0]]}; "
            "give the item, with all of its metadata, as the library made it"
        )
    return scores


async def _run_apart(
    worker: SandboxWorker, task: GymTask, gold: list[str], answers: list[str]
) -> dict[str, float | str]:
    """Finds out whether the task or an answer is at fault."""
    try:
        scores: dict[str, float | str] = {**await _run(worker, task, gold)}
    except _ScorerFailed as failure:
        raise UnusableTestError(f"on the entry itself, {failure}") from None
    for answer in (answer for answer in answers if answer not in gold):
        try:
            scores |= await _run(worker, task, [answer])
        except _ScorerFailed as failure:
            scores[answer] = str(failure)
    return scores


async def _run(worker: SandboxWorker, task: GymTask, answers: list[str]) -> dict[str, float]:
    arguments = json.dumps([task.dataset, task.settings, task.entry, answers]).encode()
    outcome = await worker.run(Program(_SCORER, call=("score", arguments)), _LIMITS)
    if outcome.ending.cause != "exit":
        raise _ScorerFailed(f"the scorer passed its {outcome.ending.cause} limit")
    if not outcome.report.startswith(RETURNED):
        cause = outcome.report[1:].decode(errors="replace") or "it crashed"
        raise _ScorerFailed(f"the scorer failed: {cause}")
    return dict(zip(answers, json.loads(outcome.report[1:]), strict=True))


def _verdict(task: GymTask, answer: str, score: float | str) -> Verdict:
    if score == 1 and is_wrongly_accepted(task, answer):
        score = f"{answer[:100]!r} is not the entry's answer, though the scorer accepts it"
    found = quoted(answer) or None
    scored = partial(Verdict, status="ok", total=1, answered=bool(found), found_answer=found)
    if isinstance(score, str):
        return scored(reward=0.0, passed=0, detail=score)
    reward = score if task.partial_credit else float(score == 1)
    detail = f"the scorer gives {answer[:100]!r} {score:g}"
    return scored(reward=reward, passed=int(score == 1), detail=detail)
