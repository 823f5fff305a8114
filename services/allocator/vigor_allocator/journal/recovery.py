"""Reads a batch back from the journal. A new batch and an orphaned one start the same way."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from vigor_allocator.concurrency import by_weight, in_chunks, wait_at_most
from vigor_allocator.journal import records
from vigor_allocator.journal.records import Fault, Generated, Score, StoredPrompt, StoredTask
from vigor_allocator.journal.store import BatchGone, Journal, JournalUnavailable, Lease, Log
from vigor_proto.rollout import Span, Trajectory

_PAGE = 64
_POLL_S = 1.0
_BYTES_AT_ONCE = 2**17


@dataclass(slots=True)
class PromptState:
    """A prompt, and what the journal has of its slots, but for its finished rollouts' tokens.

    Once it has been recovered, only the batch's `Writer` changes it.
    """

    number: int
    """Its place in the request."""
    stored: StoredPrompt
    stored_size: int
    task: StoredTask
    generated: dict[int, Generated] = field(default_factory=dict)
    results: dict[int | None, Score | Fault] = field(default_factory=dict)
    pieces: dict[int, list[Span]] = field(default_factory=dict)
    """The tokens so far of each slot that was interrupted and has not finished."""
    offered: set[int] = field(default_factory=set)
    """The slots that have an episode in the journal."""
    closed: bool = False
    error: str | None = None
    """Why no engine can serve it, once that is known."""


async def recover(journal: Journal, lease: Lease, count: int) -> list[PromptState]:
    prompts = []
    async for chunk in in_chunks(range(count), 4 * _PAGE):
        names = [name(p) for p in chunk for name in (records.prompt_blob, records.task_blob)]
        blobs = await _required_blobs(journal, lease, names)
        for number, prompt, task in zip(chunk, blobs[::2], blobs[1::2], strict=True):
            stored = records.decode(prompt, type=StoredPrompt)
            stored_task = records.decode(task, type=StoredTask)
            prompts.append(PromptState(number, stored, len(prompt), stored_task))
    pieces: Counter[tuple[int, int]] = Counter()
    async for entry in _entries(journal, lease, "events"):
        events = records.decode(entry, type=records.Events)
        pieces.update(events.pieces)
        for number, index in events.offered:
            prompts[number].offered.add(index)
        for generated in events.generated:
            prompts[generated.prompt].generated[generated.index] = generated
        results: list[Score | Fault] = [*events.scores, *events.faults]
        for result in results:
            prompts[result.prompt].results[result.index] = result
    async for entry in _entries(journal, lease, "groups"):
        prompts[records.decode(entry, type=records.StoredGroup).prompt].closed = True
    await _read_pieces(journal, lease, prompts, pieces)
    return prompts


async def _read_pieces(
    journal: Journal, lease: Lease, prompts: Sequence[PromptState], counts: Counter[tuple[int, int]]
) -> None:
    wanted = [
        (number, index, piece)
        for (number, index), count in counts.items()
        if not ((p := prompts[number]).closed or index in p.generated or index in p.results)
        for piece in range(count)
    ]
    async for page in in_chunks(wanted, _PAGE):
        blobs = await _required_blobs(journal, lease, [records.piece_blob(*each) for each in page])
        for (number, index, _), blob in zip(page, blobs, strict=True):
            prompts[number].pieces.setdefault(index, []).append(records.decode_span(blob))


async def ungraded_rollouts(
    journal: Journal, lease: Lease, prompts: Sequence[PromptState]
) -> AsyncIterator[tuple[PromptState, int, Trajectory]]:
    """The rollouts that an earlier owner journalled and got no reward for."""
    slots = [(p, i) for p in prompts if not p.closed for i in p.generated if i not in p.results]
    async for chunk in in_chunks(slots, _PAGE):
        names = [records.rollout_blob(prompt.number, index) for prompt, index in chunk]
        for slot, blob in zip(chunk, await _required_blobs(journal, lease, names), strict=True):
            yield *slot, records.decode_trajectory(blob)


async def follow(journal: Journal, lease: Lease, log: Log) -> AsyncIterator[bytes]:
    """A log that any replica appends to: its entries from the first, and then each new one."""
    seen = 0
    with journal.notifier.listen("owner", lease.id) as changed:
        while True:
            changed.clear()
            page: list[bytes] = []
            with contextlib.suppress(JournalUnavailable):
                _, page = await journal.read(lease.id, lease.attempt, log, seen, _PAGE)
            seen += len(page)
            for entry in page:
                yield entry
            if len(page) < _PAGE:
                await wait_at_most(changed, _POLL_S)


async def _entries(journal: Journal, lease: Lease, log: Log) -> AsyncIterator[bytes]:
    seen, read = 0, partial(journal.read, lease.id, lease.attempt, log, limit=_PAGE)
    while page := (await read(after=seen))[1]:
        seen += len(page)
        async for entry in by_weight(page, len, _BYTES_AT_ONCE):
            yield entry


async def _required_blobs(journal: Journal, lease: Lease, names: Sequence[str]) -> list[bytes]:
    blobs = [blob for blob in await journal.blobs(lease.id, lease.attempt, names) if blob]
    if len(blobs) < len(names):
        raise BatchGone(lease.id)
    return blobs
