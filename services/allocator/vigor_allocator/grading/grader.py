"""Gets the reward of one slot, and decides what a failure costs.

A verifier that fails is asked again until the batch's deadline. A reward function that fails on a
completion gets a few more tries, and then costs only that slot. What can never work fails the
batch: a function that scores nothing, or a task type that no verifier is able to judge.

A reward that may cost money is not asked for until the plan needs it, so a wrong guess of
look-ahead costs only its tokens.
"""

import asyncio
import math
from collections.abc import Callable, Sequence

from vigor_allocator.concurrency import race
from vigor_allocator.grading.caller import CallerRewards
from vigor_allocator.grading.calls import Completion, VerifierCalls
from vigor_allocator.grading.functions import RETRY_PAUSES_S, RewardFunctions
from vigor_allocator.grading.prompts import VerifierPrompts
from vigor_allocator.grading.tasks import TaskTraits, traits_of
from vigor_allocator.grading.threshold import ThresholdWatch
from vigor_allocator.grading.verifiers import Refused, Verifiers
from vigor_allocator.journal.records import Fault, Score
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.journal.store import Journal, Lease
from vigor_allocator.pool.backoff import backoff_s
from vigor_allocator.pool.session import PoolSession
from vigor_allocator.pool.types import Priority
from vigor_proto import Verdict, VigorError
from vigor_proto.batches import BatchSettings
from vigor_proto.rewards import LONGEST_DETAIL, LONGEST_FOUND_ANSWER, Reward, correctness_of
from vigor_proto.rollout import FinishReason

_LONGEST_PAUSE_S = 2.0


class Grader:
    def __init__(
        self,
        settings: BatchSettings,
        prompts: Sequence[PromptState],
        session: PoolSession,
        verifiers: Verifiers,
        journal: Journal,
        lease: Lease,
        warn: Callable[[str | None], None],
    ) -> None:
        self._truncated_reward = settings.truncated_reward
        self._tokenizer = session.tokenizer
        self._verifier_urls = verifiers.urls
        self._warn = warn
        self._calls, self._paid_calls = (
            VerifierCalls(lease.id, verifiers, limit, session.needed_generations)
            for limit in (verifiers.semaphore, verifiers.paid_semaphore)
        )
        self._prompts = VerifierPrompts(session.tokenizer)
        self._caller = CallerRewards(journal, lease)
        self._has_external = any(prompt.task.type == "external" for prompt in prompts)
        self._functions = RewardFunctions(len(prompts))
        self._threshold = ThresholdWatch(settings.success_threshold)
        self._failures: dict[int, str] = {}
        self._open_prompts = sum(not prompt.closed for prompt in prompts)
        for prompt in prompts:  # What an earlier owner of the batch learned.
            if scores := [each for each in prompt.results.values() if isinstance(each, Score)]:
                self._functions.succeeded(task := traits_of(prompt.task), paid=True)
                for score in scores:
                    self._threshold.record(task, score)

    async def run(self) -> None:
        """Must be running for as long as any slot is graded."""
        caller = [self._caller.run()] if self._has_external else []
        await race(self._calls.run(), self._paid_calls.run(), self._prompts.run(), *caller)

    @property
    def failure(self) -> str | None:
        """Why a completion that is still being retried last failed."""
        return next(iter(self._failures.values()), None)

    def prepare(self, prompt: PromptState) -> None:
        if not prompt.error:  # Or its tokens might harm an engine.
            self._prompts.start_decoding(prompt)

    def forget(self, prompt: PromptState) -> None:
        """Called once for each prompt, as it closes."""
        self._prompts.forget(prompt)
        self._failures.pop(prompt.number, None)
        self._open_prompts -= 1
        for warning in () if self._open_prompts else self._threshold.warnings():
            self._warn(warning)

    def asks_caller(self, completion: Completion) -> bool:
        is_known = self._fixed_reward(completion.finish_reason), completion.agent_reward
        return completion.prompt.task.type == "external" and is_known == (None, None)

    async def grade(self, completion: Completion, priority: Priority) -> Score | Fault:
        """Raises `PromptError` if the slot cannot go on, and `VigorError` if the batch cannot."""
        prompt, index = completion.prompt, completion.slot
        if (reward := self._fixed_reward(completion.finish_reason)) is not None:
            return Score(prompt.number, index, reward, detail="cut off, so given truncated_reward")
        task = traits_of(prompt.task)
        result: Score | Fault
        is_agents = prompt.task.type == "episode" or completion.agent_reward is not None
        if is_agents and prompt.task.type != "parts":
            given = Reward.of(0 if completion.agent_reward is None else completion.agent_reward)
            result = Score(prompt.number, index, given.reward or 0.0, rewards=given.rewards)
        elif prompt.task.type == "external":
            result = await self._caller.wait(prompt, index)
        else:
            result = await self._verify(completion, task, priority)
        if isinstance(result, Score):
            is_at_limit = completion.end not in (None, "done")
            result.has_stalled = is_at_limit and correctness_of(result.reward, result.rewards) <= 0
            self._threshold.record(task, result)
        return result

    def _fixed_reward(self, finish_reason: FinishReason) -> float | None:
        return self._truncated_reward if finish_reason == "length" else None

    async def _verify(
        self, completion: Completion, task: TaskTraits, priority: Priority
    ) -> Score | Fault:
        prompt, index = completion.prompt, completion.slot
        if self._functions.may_cost_money(task):
            priority.when_needed((is_needed := asyncio.Event()).set)
            await is_needed.wait()
        calls = self._paid_calls if self._functions.may_cost_money(task) else self._calls
        prompt_json = await self._prompts.as_json(prompt)
        self._warn(self._tokenizer.warning)
        url, unable_urls = None, set[str]()
        tries = refusals = function_failures = 0
        while True:
            url, verdict = await calls.verify(completion, prompt_json, priority, avoid=url)
            self._failures.pop(prompt.number, None)
            tries, detail = tries + 1, verdict.detail or "the verifier gave no reason"
            match verdict:
                case Verdict(status="ok", reward=float(reward)) if math.isfinite(reward):
                    self._functions.succeeded(task, paid=verdict.paid)
                    return _score(prompt.number, index, reward, verdict)
                case Verdict(status="invalid_task"):
                    return Fault(prompt.number, index, f"invalid task: {detail}")
                case Refused():
                    # One verifier may be the odd one out, with another version or a lower limit.
                    if (refusals := refusals + 1) > 1:
                        return Fault(prompt.number, index, f"the verifier {detail}")
                case Verdict(failure="setup"):
                    if (unable_urls := unable_urls | {url}) == self._verifier_urls:
                        kind = prompt.task.type
                        raise VigorError(f"the verifier {url} cannot grade {kind} tasks: {detail}")
                case Verdict(failure="function" | "timeout"):
                    hung = verdict.failure == "timeout"
                    self._functions.failed(prompt.number, task, detail, hung=hung)
                    if hung or (function_failures := function_failures + 1) > len(RETRY_PAUSES_S):
                        return Fault(prompt.number, index, detail)
            self._failures[prompt.number] = f"the verifier {url}: {detail}"
            if function_failures:
                await asyncio.sleep(RETRY_PAUSES_S[function_failures - 1])
            else:
                await asyncio.sleep(backoff_s(tries, _LONGEST_PAUSE_S))


def _score(prompt: int, index: int, reward: float, verdict: Verdict) -> Score:
    return Score(
        prompt,
        index,
        reward,
        passed=verdict.passed,
        total=verdict.total,
        rewards=verdict.rewards,
        detail=verdict.detail and verdict.detail[:LONGEST_DETAIL],
        answered=verdict.answered,
        found_answer=verdict.found_answer and verdict.found_answer[:LONGEST_FOUND_ANSWER],
    )
