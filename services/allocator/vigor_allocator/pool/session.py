"""One batch's use of the pool."""

import asyncio
import logging
import random

from vigor_allocator.pool.backoff import backoff_s
from vigor_allocator.pool.dispatch import Dispatcher
from vigor_allocator.pool.engines.http import EngineFault
from vigor_allocator.pool.generation import Generation, PreparedPrompt
from vigor_allocator.pool.limits import ModelLimits
from vigor_allocator.pool.link import Link
from vigor_allocator.pool.types import PoolError, PromptError, Sample
from vigor_proto.batches import BatchSettings, Prompt

__all__ = ["PreparedPrompt", "Session"]

_log = logging.getLogger(__name__)
_TOKENIZING_AT_ONCE = 32
_SEED_MASK = 2**63 - 1


class Session:
    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: BatchSettings,
        accepted_at: float,
        version: int | None,
        limits: ModelLimits,
    ) -> None:
        self.dispatcher = dispatcher
        self.accepted_at = accepted_at
        self.open_generations: set[Generation] = set()
        self._settings = settings
        self._version = version
        self._limits = limits
        self._has_warned = False
        self._tokenizing = asyncio.Semaphore(_TOKENIZING_AT_ONCE)

    async def prepare(self, prompt: Prompt) -> PreparedPrompt:
        """Raises `PromptError`."""
        token_ids = await self._tokenize(prompt) if prompt.token_ids is None else prompt.token_ids
        if problem := self._limits.why_unusable(token_ids):
            raise PromptError(f"the prompt {problem}")
        sampling = self._settings.sampling
        return PreparedPrompt(
            token_ids=token_ids,
            max_tokens=min(sampling.max_tokens, self._limits.sequence_tokens - len(token_ids)),
            temperature=sampling.temperature if prompt.temperature is None else prompt.temperature,
            sampling=sampling,
        )

    def start(self, prompt: PreparedPrompt, seed: int, needed: bool = True) -> Generation:
        job = Generation(self, prompt, seed & _SEED_MASK, needed)
        self.open_generations.add(job)
        self.dispatcher.submit(job)
        return job

    def close(self) -> None:
        """Cancels its generations. The pin stays, for whichever replica takes the batch over."""
        for job in list(self.open_generations):
            job.cancel()

    def deliver(self, job: Generation, sample: Sample) -> None:
        if self._version is None:
            self._version = sample.policy_version
        if self._settings.pin_policy and sample.policy_version != self._version:
            self.fail(job, lost_version(self._version, sample.policy_version))
            return
        if sample.finish_reason == "length" and len(sample.token_ids) < job.prompt.max_tokens:
            self._warn_of_cap(len(sample.token_ids))
        self.open_generations.discard(job)
        job.set_result(sample)

    def _warn_of_cap(self, tokens: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "an engine cut a rollout off at %d tokens, short of max_tokens, by a limit of its "
                "own; start vLLM with --generation-config vllm",
                tokens,
            )

    def fail(self, job: Generation, error: PromptError | PoolError) -> None:
        self.open_generations.discard(job)
        job.set_exception(error)

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        dispatcher, failures = self.dispatcher, 0
        rejected_by: list[Link] = []
        async with self._tokenizing:
            while True:
                await dispatcher.view.until(lambda: dispatcher.ready)
                untried = [link for link in dispatcher.ready if link not in rejected_by]
                link = random.choice(untried or dispatcher.ready)
                try:
                    return await link.adapter.tokenize(prompt)
                except EngineFault as fault:
                    message = dispatcher.note_failure(link, fault)
                    if fault.cause in ("invalid", "refused"):
                        rejected_by.append(link)
                if rejected_by and not dispatcher.untried(rejected_by):
                    raise PromptError(f"the prompt cannot be tokenized: {message}")
                failures += 1
                await asyncio.sleep(backoff_s(failures, longest=5))


def lost_version(pinned: int, current: int) -> PoolError:
    return PoolError(
        f"the batch is pinned to policy version {pinned}, and the engines now hold {current}; "
        "submit it again under a new id"
    )
