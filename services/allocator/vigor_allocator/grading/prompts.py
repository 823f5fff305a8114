"""Each prompt as the verifier gets it: the text that the model saw, however the batch gave it.

Token ids and messages are decoded by an engine, once, while the prompt's first rollouts are being
generated. The text is not journalled, since the next owner can decode it again.
"""

import asyncio

import msgspec

from vigor_allocator.concurrency import race
from vigor_allocator.grading.tasks import traits_of
from vigor_allocator.journal.records import unpack_tokens
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.pool.tokenizer import RemoteTokenizer
from vigor_allocator.pool.types import PromptError

_DECODING_AT_ONCE = 32

_Decoded = asyncio.Future[bytes | PromptError]


class VerifierPrompts:
    def __init__(self, tokenizer: RemoteTokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoded: dict[int, _Decoded] = {}
        self._queue: asyncio.Queue[tuple[PromptState, _Decoded]] = asyncio.Queue()

    def start_decoding(self, prompt: PromptState) -> None:
        if prompt.number not in self._decoded:
            self._decoded[prompt.number] = decoded = _Decoded()
            self._queue.put_nowait((prompt, decoded))

    async def as_json(self, prompt: PromptState) -> bytes:
        """Raises `PromptError`."""
        self.start_decoding(prompt)
        # Shielded, since the prompt's other slots wait for the same result.
        if isinstance(decoded := await asyncio.shield(self._decoded[prompt.number]), PromptError):
            raise PromptError(str(decoded))
        return decoded

    def forget(self, prompt: PromptState) -> None:
        self._decoded.pop(prompt.number, None)

    async def run(self) -> None:
        await race(*(self._decode_queued() for _ in range(_DECODING_AT_ONCE)))

    async def _decode_queued(self) -> None:
        while True:
            prompt, decoded = await self._queue.get()
            if not prompt.closed:
                decoded.set_result(await self._decode(prompt))

    async def _decode(self, prompt: PromptState) -> bytes | PromptError:
        text = None
        if prompt.stored.tokens and traits_of(prompt.task).needs_decoding:
            try:
                text = await self._tokenizer.decode(unpack_tokens(prompt.stored.tokens))
            except PromptError as error:
                return error
        return prompt.task.source if text is None else msgspec.json.encode(text)
