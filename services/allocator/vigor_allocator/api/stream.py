"""A batch's NDJSON stream, made from the journal alone, so that any replica can serve it.

It reads no further ahead than it has sent, so a slow reader costs one page and one window.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from vigor_allocator.concurrency import wait_at_most
from vigor_allocator.journal import records
from vigor_allocator.journal.records import Ask, GroupMember, StoredGroup, StoredPrompt
from vigor_allocator.journal.store import BatchGone, BatchState, Journal
from vigor_proto import RewardRequest, Rollout, Summary
from vigor_proto.batches import BatchSettings
from vigor_proto.rewards import CORRECT, correctness_of

_PAGE = 128
_WINDOW_BYTES = 2**18
"""How much of the stored rollouts is sent at once. As JSON it is about three times that."""
_PING_S = 2.0
_PING = b'{"type":"ping"}\n'

_json = msgspec.json.Encoder().encode
_group = msgspec.msgpack.Decoder(StoredGroup).decode
_ask = msgspec.msgpack.Decoder(Ask).decode
_prompt = msgspec.msgpack.Decoder(StoredPrompt).decode


class _Fragment(NamedTuple):
    """Some of a line, and the blob that it is made from. No group need fit in memory."""

    blob: str
    size: int
    render: Callable[[bytes], bytes]
    optional: bool = False


class BatchStream:
    def __init__(self, journal: Journal, state: BatchState, after: int) -> None:
        self._journal = journal
        self._batch = state.id, state.attempt
        self._settings = BatchSettings.model_validate_json(state.header.settings)
        self._seq = after
        self._asks = 0

    async def chunks(self) -> AsyncGenerator[bytes]:
        sent_at = time.monotonic()
        with self._journal.notifier.listen("readers", self._batch[0]) as changed:
            while True:
                changed.clear()
                state, groups = await self._journal.read(*self._batch, "groups", self._seq, _PAGE)
                asked = await self._open_asks() if state.is_open and state.asks > self._asks else []
                for fragments in (asked, self._group_fragments(groups)):
                    for window in _windows(fragments):
                        if chunk := await self._render(window):
                            yield chunk
                            sent_at = time.monotonic()
                        await asyncio.sleep(0)
                if state.groups > self._seq or (state.is_open and state.asks > self._asks):
                    continue
                if not state.is_open:
                    break
                await wait_at_most(changed, sent_at + _PING_S - time.monotonic())
                if not changed.is_set():
                    yield _PING
                    sent_at = time.monotonic()
        # Before the summary, since a reader that hangs up on reading it cancels this generator.
        await self._journal.mark_delivered(*self._batch)
        yield _summary(state)

    async def _open_asks(self) -> list[_Fragment]:
        _, entries = await self._journal.read(*self._batch, "asks", self._asks, 4 * _PAGE)
        self._asks += len(entries)
        asks = [_ask(entry) for entry in entries]
        names = [records.ask_blob(ask.prompt_id, ask.index) for ask in asks]
        return [
            # A guessed rollout is deleted if its prompt closes without it.
            _Fragment(records.rollout_blob(a.prompt, a.index), a.size, partial(_request, a), True)
            for a, mark in zip(asks, await self._journal.blobs(*self._batch, names), strict=True)
            if mark == records.ASK_OPEN
        ]

    def _group_fragments(self, entries: Iterable[bytes]) -> Iterator[_Fragment]:
        for group in map(_group, entries):
            self._seq += 1
            head = partial(_group_head, self._seq, group)
            yield _Fragment(records.prompt_blob(group.prompt), group.prompt_size, head)
            for number, member in enumerate(group.members, 1):
                ending = b"," if number < len(group.members) else b"]}\n"
                render = partial(_member, self._settings, member, ending)
                name = records.rollout_blob(group.prompt, member.score.index)
                yield _Fragment(name, member.size, render)

    async def _render(self, fragments: list[_Fragment]) -> bytes:
        blobs = await self._journal.blobs(*self._batch, [fragment.blob for fragment in fragments])
        rendered = []
        for fragment, blob in zip(fragments, blobs, strict=True):
            if blob is not None:
                rendered.append(fragment.render(blob))
            elif not fragment.optional:
                raise BatchGone(self._batch[0])
        return _escape_unicode_line_breaks(b"".join(rendered))


def _escape_unicode_line_breaks(chunk: bytes) -> bytes:
    """JSON allows these characters unescaped, but many line readers split at them."""
    for character in () if chunk.isascii() else "\x85\u2028\u2029":
        chunk = chunk.replace(character.encode(), b"\\u%04x" % ord(character))
    return chunk


def _windows(fragments: Iterable[_Fragment]) -> Iterator[list[_Fragment]]:
    window, size = [], 0
    for fragment in fragments:
        window.append(fragment)
        size += fragment.size
        if size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _group_head(seq: int, group: StoredGroup, blob: bytes) -> bytes:
    prompt = _prompt(blob)
    line = _json(
        {
            "type": "group",
            "seq": seq,
            "position": group.position,
            "prompt_id": prompt.id,
            "prompt_token_ids": records.unpack_tokens(prompt.tokens or b""),
            "metadata": msgspec.Raw(prompt.metadata),
            "outcome": group.outcome,
            "error": group.error,
            "rollouts": (),
        }
    )
    return line.removesuffix(b"]}") if group.members else line + b"\n"


def _member(settings: BatchSettings, member: GroupMember, ending: bytes, blob: bytes) -> bytes:
    trajectory, score = records.decode_trajectory(blob), member.score
    is_masked = settings.mask_truncated and trajectory.finish_reason == "length"
    rollout = Rollout(
        **vars(trajectory),
        index=score.index,
        reward=score.reward,
        rewards=score.rewards or {CORRECT: score.reward},
        correct=correctness_of(score.reward, score.rewards) >= settings.success_threshold,
        detail=score.detail,
        answered=score.answered,
        found_answer=score.found_answer,
        passed=score.passed,
        total=score.total,
        round=member.round,
        advantage=0.0 if is_masked else member.advantage,
        train=member.train and not is_masked,
        audit=member.audit,
    )
    # Past pydantic, which would check and copy every token.
    flat = {"token_ids": rollout.token_ids, "logprobs": rollout.logprobs}
    return _json(rollout.model_dump(exclude=set(flat)) | flat) + ending


def _request(ask: Ask, blob: bytes) -> bytes:
    trajectory = records.decode_trajectory(blob)
    request = RewardRequest(
        prompt_id=ask.prompt_id,
        index=ask.index,
        text=trajectory.text,
        token_ids=trajectory.token_ids,
        finish_reason=trajectory.finish_reason,
    )
    return request.model_dump_json().encode() + b"\n"


def _summary(state: BatchState) -> bytes:
    summary = Summary(
        status=state.status,
        groups=state.groups,
        rollouts=state.totals.grouped,
        discarded_rollouts=state.totals.discarded,
        audit_rollouts=state.totals.audited,
        engines_busy_s=state.totals.engines_busy_s,
        error=state.error,
        warnings=state.totals.warnings,
    )
    return summary.model_dump_json().encode() + b"\n"
