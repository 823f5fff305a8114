"""One batch's use of the pool."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from vigor_allocator.pool import pieces
from vigor_allocator.pool.dispatch import Dispatcher
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.sampling import Piece
from vigor_allocator.pool.jobs import Job, PreparedPrompt, Withdrawn
from vigor_allocator.pool.limits import ModelLimits
from vigor_allocator.pool.tokenizer import RemoteTokenizer, Source
from vigor_allocator.pool.types import PoolError, Priority, PromptError, PromptTooLong, lost_version
from vigor_proto.batches import BatchSettings
from vigor_proto.rollout import FinishReason, Span, Trajectory

_log = logging.getLogger(__name__)
_SEED_MASK = 2**63 - 1


class PoolSession:
    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: BatchSettings,
        accepted_at: float,
        version: int | None,
        limits: ModelLimits,
    ) -> None:
        self.tokenizer = RemoteTokenizer(dispatcher, settings.sampling.stop_token_ids)
        self.needed_generations: set[Job] = set()
        """The jobs that are queued or running, and are no guesses."""
        self.busy_s = 0.0
        """For how long it has had a job, up to the last time that it had none."""
        self._busy_since = 0.0
        self._dispatcher = dispatcher
        self._accepted_at = accepted_at
        self._settings = settings
        self._version = version
        self._limits = limits
        self._has_warned = False
        self._is_interruptible = False
        self._is_suspended = False
        self._jobs: set[Job] = set()
        self._rollouts = 0
        """The calls of `generate` that may still get tokens."""
        self._is_idle = asyncio.Event()

    async def prepare(
        self, source: Source, token_ids: EncodedTokens | None, temperature: float | None
    ) -> PreparedPrompt:
        """Tokenizes `source`, unless its `token_ids` are known. Raises `PromptError`."""
        if token_ids is None:
            token_ids = EncodedTokens.of(await self.tokenizer.encode(source))
        if problem := self._limits.why_unusable(token_ids):
            is_too_long = len(token_ids) > self._limits.prompt_tokens
            raise (PromptTooLong if is_too_long else PromptError)(f"the prompt {problem}")
        # A pinned batch is never cut, so that its rollouts follow from their seeds alone.
        if not self._settings.pin_policy:
            self._is_interruptible = await self.tokenizer.can_decode(token_ids)
        sampling = self._settings.sampling
        stop_texts = await self.tokenizer.stop_texts()
        if (end := await self.tokenizer.end_of_turn(source, token_ids)) is not None:
            stops = list(dict.fromkeys([*sampling.stop_token_ids, end]))
            sampling = sampling.model_copy(update={"stop_token_ids": stops})
        return PreparedPrompt(
            token_ids=token_ids,
            max_tokens=min(sampling.max_tokens, self._limits.sequence_tokens - len(token_ids)),
            temperature=sampling.temperature if temperature is None else temperature,
            sampling=sampling,
            stop_texts=stop_texts,
        )

    def why_unknown(self, token_ids: list[int]) -> str | None:
        return self._limits.why_unknown(token_ids)

    async def generate(
        self,
        prompt: PreparedPrompt,
        seed: int,
        priority: Priority,
        earlier: Sequence[Span] = (),
        on_piece: Callable[[Span], None] = lambda _: None,
    ) -> Trajectory:
        """A whole rollout, with a span for each policy version. Cancelling it frees the engine.

        It goes on from the `earlier` pieces, and gives `on_piece` each new one but the last.
        """
        self._rollouts += 1
        try:
            return await self._generate(prompt, seed, priority, list(earlier), on_piece)
        except Withdrawn:
            pass
        finally:
            self._rollouts -= 1
            if self._is_suspended and not self._rollouts:
                self._is_idle.set()
        return await asyncio.Future[Trajectory]()  # The batch's next owner finishes it.

    async def suspend(self) -> None:
        """For a handover: sends nothing more, and waits for what the engines have so far."""
        if self._is_interruptible and self._rollouts:
            self._is_suspended = True
            for job in self._jobs:
                self._dispatcher.withdraw(job)
            await self._is_idle.wait()

    async def _generate(
        self,
        prompt: PreparedPrompt,
        seed: int,
        priority: Priority,
        spans: list[Span],
        on_piece: Callable[[Span], None],
    ) -> Trajectory:
        # The pieces become a prompt, so they must fit in one and leave a token to ask for. The few
        # tokens past that are drawn again.
        most = min(prompt.max_tokens - 1, self._limits.prompt_tokens - len(prompt.token_ids))
        was_interrupted = bool(spans)
        while True:
            spans = pieces.first_tokens(spans, most)
            offset = pieces.length(spans)
            job = Job(
                prompt=prompt,
                request=pieces.continuation(prompt, spans) if spans else prompt,
                seed=pieces.piece_seed(seed, offset) & _SEED_MASK,
                priority=priority,
                accepted_at=self._accepted_at,
                is_interruptible=self._is_interruptible,
                was_interrupted=was_interrupted,
                is_withdrawn=self._is_suspended,
            )
            piece = await self._run(job)
            self._check(job, spans, piece)
            if piece.ending != "abort":
                break
            was_interrupted = True
            for span in pieces.first_tokens([piece.span], most - offset):
                spans.append(span)
                on_piece(span)
        if spans:
            decode = partial(self.tokenizer.decode_after, prompt.token_ids)
            return await pieces.join(prompt, spans, piece, decode)
        reason: FinishReason = "length" if piece.ending == "length" else "stop"
        return Trajectory(spans=[piece.span], text=piece.text, finish_reason=reason)

    async def _run(self, job: Job) -> Piece:
        def promote() -> None:
            self.needed_generations.add(job)
            self._dispatcher.promote(job)

        if not self._jobs:
            self._busy_since = time.monotonic()
        self._jobs.add(job)
        job.priority.when_needed(promote)
        try:
            return await self._dispatcher.generate(job)
        finally:
            job.priority.when_needed(None)
            self.needed_generations.discard(job)
            self._jobs.discard(job)
            if not self._jobs:
                self.busy_s += time.monotonic() - self._busy_since

    def _check(self, job: Job, earlier: Sequence[Span], piece: Piece) -> None:
        version, tokens = piece.span.policy_version, len(piece.span.token_ids)
        assert version is not None
        if self._version is None:
            self._version = version
        if self._settings.pin_policy and version != self._version:
            raise lost_version(self._version, version)
        if self._settings.run not in (None, self._dispatcher.view.state.policy.run):
            raise PoolError(f"the engines have lost the weights of the run {self._settings.run!r}")
        if earlier and version < (newest := earlier[-1].policy_version or 0):
            raise PoolError(
                f"the policy went back from version {newest} to {version} in the middle of a "
                "rollout; submit the batch again under a new id"
            )
        if piece.ending == "length" and tokens < job.request.max_tokens and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "an engine cut a rollout off at %d tokens, short of max_tokens, by a limit of its "
                "own; start vLLM with --generation-config vllm",
                tokens,
            )
