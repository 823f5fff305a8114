"""What makes a slot's rollout."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import msgspec

from vigor_allocator.concurrency import in_chunks, task_group
from vigor_allocator.journal.records import unpack_tokens
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.jobs import PreparedPrompt
from vigor_allocator.pool.session import PoolSession
from vigor_allocator.pool.types import Priority, PromptError
from vigor_allocator.run.writer import Writer
from vigor_core import slot_seed
from vigor_proto.batches import BatchSettings
from vigor_proto.rollout import Trajectory

_PREPARED_AT_ONCE = 128


class Producer(Protocol):
    async def produce(self, prompt: PromptState, index: int, priority: Priority) -> Trajectory:
        """Outlasts outages, and frees what it uses when it is cancelled.

        `PromptError` fails this slot, and any other error fails the batch.
        """


class SingleTurn:
    """A rollout is the policy's one reply to the prompt, in as many pieces as it takes."""

    def __init__(self, settings: BatchSettings, session: PoolSession, writer: Writer) -> None:
        self._settings = settings
        self._session = session
        self._writer = writer
        self._prepared: dict[int, PreparedPrompt] = {}

    async def produce(self, prompt: PromptState, index: int, priority: Priority) -> Trajectory:
        if prompt.error:
            raise PromptError(prompt.error)
        seed = slot_seed(self._settings.seed, self._settings.step, prompt.stored.id, index)
        return await self._session.generate(
            self._prepared[prompt.number],
            seed,
            priority,
            earlier=prompt.pieces.get(index, ()),
            on_piece=partial(self._writer.interrupted, prompt, index),
        )

    async def prepare(self, prompts: Sequence[PromptState]) -> None:
        """Checks the open prompts, and tokenizes those that came as text or messages."""
        async for chunk in in_chunks([p for p in prompts if not p.closed], _PREPARED_AT_ONCE):
            async with task_group() as tasks:
                for prompt in chunk:
                    tasks.create_task(self._prepare(prompt))

    async def _prepare(self, prompt: PromptState) -> None:
        task, tokens = prompt.task, prompt.stored.tokens
        try:
            if task.flaw:
                raise PromptError(task.flaw)
            if task.agent:
                return  # Its agents service has the tokenizer.
            self._prepared[prompt.number] = prepared = await self._session.prepare(
                source=msgspec.json.decode(task.source),
                token_ids=None if tokens is None else EncodedTokens.of(unpack_tokens(tokens)),
                temperature=task.temperature,
            )
        except PromptError as error:
            self._writer.unservable(prompt, str(error))
            return
        if prepared.max_tokens < self._settings.sampling.max_tokens:
            self._writer.warn(
                "the engines' context leaves some prompts less room than sampling.max_tokens, so "
                "their completions may be cut short"
            )
        if tokens is None:
            self._writer.tokenized(prompt, prepared.token_ids.tolist())
