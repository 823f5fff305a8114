"""Between text and tokens for one batch. The allocator has no tokenizer, so it asks the engines."""

import asyncio
import logging
import random
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from vigor_allocator.pool.backoff import backoff_s
from vigor_allocator.pool.dispatch import Dispatcher
from vigor_allocator.pool.engines.api import EngineApi
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.faults import EngineFault
from vigor_allocator.pool.link import Link
from vigor_allocator.pool.types import PromptError

T = TypeVar("T")
Source = str | list[dict[str, Any]] | None
"""A prompt's text or messages. None if it came as token ids."""

_log = logging.getLogger(__name__)
_CALLS_AT_ONCE = 32
_LEAD_TOKENS = 4
# vLLM does not say which tokens are special, so an end of turn is known by its spelling:
# `<|im_end|>`, `</s>`, `[EOS]`. A closing tag, such as `</answer>`, is part of what the model says.
_CONTROL_TOKEN = re.compile(r"</s>|<[^\s<>/][^\s<>]{1,40}>|\[[^\s\[\]/][^\s\[\]]{1,40}[\[\]]")


class RemoteTokenizer:
    """Calls are retried on other engines, until one answers or all reject the request."""

    def __init__(self, dispatcher: Dispatcher, stop_token_ids: Sequence[int]) -> None:
        self.failure: str | None = None
        """Why the latest call failed, while it is being retried."""
        self._dispatcher = dispatcher
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._can_decode = True
        self._has_decoded = False
        self._lead_texts: dict[tuple[int, ...], str | None] = {}
        self._looking_up = asyncio.Lock()
        self._unread_stops = list(stop_token_ids)
        self._stop_texts: dict[int, str] = {}
        self._has_read_template = False
        self._end_of_turn: int | None = None

    async def encode(self, source: Source) -> list[int]:
        """Raises `PromptError`."""
        try:
            return await self._ask(lambda api: _encode(api, source))
        except EngineFault as rejection:
            raise PromptError(f"the prompt cannot be tokenized: {rejection}") from None

    async def encode_plain(self, text: str) -> list[int]:
        """With no special token added. Raises `PromptError`."""
        try:
            return await self._ask(lambda api: api.tokenize(prompt=text, add_special_tokens=False))
        except EngineFault as rejection:
            raise PromptError(f"the engines do not tokenize: {rejection}") from None

    async def decode(self, token_ids: list[int]) -> str | None:
        """With special tokens. None if the engines do not serve the route. Raises `PromptError`."""
        try:
            if self._can_decode:
                return await self._ask(lambda api: api.detokenize(token_ids))
        except EngineFault as rejection:
            if rejection.cause == "invalid":
                raise PromptError(f"the prompt cannot be detokenized: {rejection}") from None
            if self._can_decode:
                self._can_decode = False
                _log.warning(self.warning, extra={"cause": str(rejection)})
        return None

    async def can_decode(self, sample: EncodedTokens) -> bool:
        """Finds out with the `sample`, the first time."""
        async with self._looking_up:
            if not self._has_decoded:
                await self.decode(sample.last(1))
                self._has_decoded = True
        return self._can_decode

    async def decode_after(self, prompt: EncodedTokens, token_ids: list[int]) -> str:
        """The text that the tokens add to the prompt. Decoded alone, they can lose a leading
        space. Raises `PromptError`."""
        lead = tuple(prompt.last(_LEAD_TOKENS))
        if lead not in self._lead_texts:
            self._lead_texts[lead] = await self.decode(list(lead))
        text, before = await self.decode([*lead, *token_ids]), self._lead_texts[lead] or ""
        if text is not None and not text.startswith(before):
            text, before = await self.decode(token_ids), ""
        if text is None:
            raise PromptError("its rollout was interrupted, and the engines refuse /detokenize")
        return text.removeprefix(before)

    @property
    def warning(self) -> str | None:
        if self._can_decode:
            return None
        return (
            "the engines do not serve /detokenize, so the verifier cannot see prompts as the model "
            "does, and may pay for a restated question or a guess inside reasoning; let that "
            "route through to them"
        )

    async def stop_texts(self) -> dict[int, str]:
        """The text of each of the batch's stop tokens that is no control token."""
        async with self._looking_up:
            while self._unread_stops:
                text = await self.decode(self._unread_stops[-1:])
                token = self._unread_stops.pop()
                if text and not _CONTROL_TOKEN.fullmatch(text):
                    self._stop_texts[token] = text
        return self._stop_texts

    async def end_of_turn(self, source: Source, token_ids: EncodedTokens) -> int | None:
        """The token that closes a reply in the chat template, for a prompt in that template.

        An engine stops only at the model's EOS ids, which often lack it, as in base models.
        """
        if not isinstance(source, list) and not _CONTROL_TOKEN.search(source or ""):
            return None
        async with self._looking_up:
            if not self._has_read_template:
                self._end_of_turn = await self._read_end_of_turn()
                self._has_read_template = True
        is_chat = isinstance(source, list) or self._end_of_turn in token_ids.tolist()
        return self._end_of_turn if is_chat else None

    async def _read_end_of_turn(self) -> int | None:
        for token in await self._ask(_tokens_after_a_reply):
            if text := (await self.decode([token]) or "").strip():
                return token if _CONTROL_TOKEN.fullmatch(text) else None
        return None

    async def _ask(self, call: Callable[[EngineApi], Awaitable[T]]) -> T:
        dispatcher, failures = self._dispatcher, 0
        rejected_by: list[Link] = []
        rejection: EngineFault | None = None
        async with self._calls:
            while True:
                await dispatcher.view.until(lambda: dispatcher.ready)
                untried = [link for link in dispatcher.ready if link not in rejected_by]
                link = random.choice(untried or dispatcher.ready)
                try:
                    answer = await call(link.api)
                except EngineFault as fault:
                    self.failure = dispatcher.note_failure(link, fault)
                    if fault.cause in ("invalid", "refused") or fault.status == 501:
                        rejected_by.append(link)
                        rejection = EngineFault(fault.cause, self.failure, fault.status)
                else:
                    self.failure = None
                    return answer
                if rejection and not dispatcher.untried(rejected_by):
                    self.failure = None
                    raise rejection
                failures += 1
                await asyncio.sleep(backoff_s(failures, longest=5))


async def _encode(api: EngineApi, source: Source) -> list[int]:
    if not isinstance(source, list):
        token_ids = await api.tokenize(prompt=source)
        # Text that has been through a chat template brings its own BOS, and would get a second.
        if len(token_ids) > 1 and token_ids[0] == token_ids[1]:
            return await api.tokenize(prompt=source, add_special_tokens=False)
        return token_ids
    if source and source[-1]["role"] == "assistant":
        return await api.tokenize(
            messages=source,
            continue_final_message=True,
            add_generation_prompt=api.prefill_adds_generation_prompt,
        )
    return await api.tokenize(messages=source, add_generation_prompt=True)


async def _tokens_after_a_reply(api: EngineApi) -> list[int]:
    """The ending that two chats share, which differ only in the assistant's last word."""
    reversed_chats = []
    for reply in ("yes", "no"):
        chat = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": reply}]
        try:
            token_ids = await api.tokenize(messages=chat, add_generation_prompt=False)
        except EngineFault as fault:
            if fault.cause not in ("invalid", "refused") and fault.status != 500:
                raise
            return []  # The model has no chat template, or one that raises on this chat.
        reversed_chats.append(token_ids[::-1])
    one, other = reversed_chats
    differences = (n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, 0)][::-1]
