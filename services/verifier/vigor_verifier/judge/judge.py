"""Turns the judge's opinions into verdicts. No failure of the judge is ever a reward."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Literal

from prometheus_client import CollectorRegistry

from vigor_proto.rewards import LONGEST_FOUND_ANSWER
from vigor_proto.tasks import JudgeTask, MathTask
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.code.result_cache import ResultCache
from vigor_verifier.judge.messages import Messages, judge_messages
from vigor_verifier.judge.opinion import Opinion, UnreadableOpinion, read_opinion
from vigor_verifier.judge.server import (
    JudgeMisconfigured,
    JudgeRefused,
    JudgeServer,
    JudgeUnavailable,
)
from vigor_verifier.judge.settings import JudgeSettings
from vigor_verifier.reasoning import PromptAsSeen

_REMEMBERED_OPINIONS = 65_536
_SAME_ANSWER = (
    "The reply is a final answer to the problem in the prompt, and the reference is the right one. "
    "Do not solve the problem. Score 1 if the reply commits to one answer that has the same value "
    "or meaning as the reference, however it is written. Score 0 if it differs, is incomplete, "
    "offers several answers, or leaves work undone."
)
# How the math grader's detail marks an answer as unfinished.
_UNSOLVED = " (equal, but not worked out)"
_END_OF_REPLY = 2000


def _error(detail: str, failure: Literal["function", "setup"] | None = None) -> Verdict:
    return Verdict(status="error", failure=failure, detail=detail)


_NO_JUDGE = _error("this verifier has no judge; give it --judge-url and --judge-model", "setup")


class Judge:
    def __init__(self, settings: JudgeSettings, registry: CollectorRegistry) -> None:
        self._server = JudgeServer(settings, registry) if settings.judge_url else None
        self._opinions: ResultCache[Opinion] = ResultCache(_REMEMBERED_OPINIONS)
        # Each call's messages hold a copy of the prompt, so only the next few calls have any.
        self._prepared = asyncio.Semaphore(4 * settings.judge_concurrency)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._server.connected() if self._server else contextlib.nullcontext():
            try:
                yield
            finally:
                await self._opinions.cancel_all()

    async def score(self, task: JudgeTask, item: VerifyItem) -> list[Verdict]:
        return await asyncio.gather(*(self._score(task, item.prompt, c) for c in item.completions))

    async def review(
        self, task: MathTask, item: VerifyItem, verdicts: Sequence[Verdict]
    ) -> list[Verdict]:
        """The rules' verdicts, after a second opinion on each answer that they refused."""
        if not self._server:
            return [_NO_JUDGE] * len(verdicts)
        question = JudgeTask(rubric=_SAME_ANSWER, reference=task.answer)

        async def review_one(verdict: Verdict, reply: str, finish_reason: str) -> Verdict:
            if not (answer := _refused_answer(task, verdict, reply, finish_reason)):
                return verdict
            opinion = await self._score(question, item.prompt, answer)
            if opinion.reward is None:
                return opinion
            is_right = opinion.reward > 0.5
            ruling = "accepted" if is_right else "refused"
            detail = f"{verdict.detail}; the judge {ruling} it: {opinion.detail}"
            scored = {"reward": float(is_right), "passed": int(is_right), "detail": detail}
            answered = verdict.answered or is_right
            return verdict.model_copy(update=scored | {"answered": answered, "paid": True})

        reasons = item.finish_reasons or ["stop"] * len(verdicts)
        return await asyncio.gather(*map(review_one, verdicts, item.completions, reasons))

    async def _score(self, task: JudgeTask, prompt: PromptAsSeen, reply: str) -> Verdict:
        if not self._server:
            return _NO_JUDGE
        if not task.rubric.strip():
            return Verdict(status="invalid_task", detail="the rubric is empty")
        if not reply.strip():
            return Verdict(status="ok", reward=0, detail="the reply is empty")
        try:
            async with self._prepared:
                messages = judge_messages(task.rubric, prompt, task.reference, reply)
                key = hashlib.sha256(json.dumps(messages).encode()).digest()
                ask = partial(_ask, self._server, messages, reply)
                opinion = await self._opinions.get(key, ask)
        except JudgeUnavailable as error:
            return _error(f"the judge is unavailable: {error}")
        except JudgeMisconfigured as error:
            return _error(f"check the judge's URL, model and API key: {error}", "setup")
        except JudgeRefused as error:
            return _error(f"the judge gave no score: {error}", "function")
        except UnreadableOpinion as error:
            return _error(f"the judge's answer is unreadable: {error}", "function")
        return Verdict(status="ok", reward=opinion.score, detail=opinion.reason, paid=True)


async def _ask(server: JudgeServer, messages: Messages, reply: str) -> Opinion:
    try:
        return read_opinion(await server.answer(messages, greedy=True), reply)
    except UnreadableOpinion:
        # A greedy answer would only be repeated.
        return read_opinion(await server.answer(messages, greedy=False), reply)


def _refused_answer(task: MathTask, verdict: Verdict, reply: str, finish_reason: str) -> str | None:
    """What the judge is to compare with the gold. None where the rules' verdict stands."""
    if verdict.reward != 0 or (verdict.detail or "").endswith(_UNSOLVED):
        return None
    if (answer := verdict.found_answer) is None:
        # The judge must not excuse a missing marker, or guess what a cut-off reply would say.
        is_free_form = task.format == "any" and finish_reason == "stop"
        return reply[-_END_OF_REPLY:].strip() if is_free_form else None
    return answer if len(answer) < LONGEST_FOUND_ANSWER else reply[-_END_OF_REPLY:]
