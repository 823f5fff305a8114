"""Reads a batch back from the journal. A new batch and an orphaned one start the same way."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from vigor_allocator.concurrency import by_weight, in_pieces
from vigor_allocator.journal import records
from vigor_allocator.journal.records import Fault, Generated, Score, StoredPrompt, StoredTask
from vigor_allocator.journal.store import Journal, Lease, Log, gone

_PAGE = 64
_BYTES_AT_ONCE = 2**17


@dataclass(slots=True)
class Row:
    """A prompt, and what the journal has of its slots. Tokens and logprobs stay in the journal."""

    prompt: StoredPrompt
    prompt_size: int
    task: StoredTask
    generated: dict[int, Generated] = field(default_factory=dict)
    results: dict[int | None, Score | Fault] = field(default_factory=dict)
    closed: bool = False


async def recover(journal: Journal, lease: Lease, prompts: int) -> list[Row]:
    rows = [row async for row in _rows(journal, lease, prompts)]
    async for entry in _entries(journal, lease, "events"):
        events = msgspec.msgpack.decode(entry, type=records.Events)
        for generated in events.generated:
            rows[generated.prompt].generated[generated.index] = generated
        results: list[Score | Fault] = [*events.scores, *events.faults]
        for result in results:
            rows[result.prompt].results[result.index] = result
    async for entry in _entries(journal, lease, "groups"):
        rows[msgspec.msgpack.decode(entry, type=records.StoredGroup).prompt].closed = True
    return rows


async def _entries(journal: Journal, lease: Lease, log: Log) -> AsyncIterator[bytes]:
    seen, read = 0, partial(journal.read, lease.id, lease.attempt, log, limit=_PAGE)
    while page := (await read(after=seen))[1]:
        seen += len(page)
        async for entry in by_weight(page, len, _BYTES_AT_ONCE):
            yield entry


async def required_blobs(journal: Journal, lease: Lease, names: Sequence[str]) -> list[bytes]:
    blobs = [blob for blob in await journal.blobs(lease.id, lease.attempt, names) if blob]
    if len(blobs) < len(names):
        raise gone(lease.id)
    return blobs


async def _rows(journal: Journal, lease: Lease, prompts: int) -> AsyncIterator[Row]:
    async for piece in in_pieces(range(prompts), 4 * _PAGE):
        names = [name(p) for p in piece for name in (records.prompt_blob, records.task_blob)]
        blobs = await required_blobs(journal, lease, names)
        for prompt, task in zip(blobs[::2], blobs[1::2], strict=True):
            yield Row(
                msgspec.msgpack.decode(prompt, type=StoredPrompt),
                len(prompt),
                msgspec.msgpack.decode(task, type=StoredTask),
            )
