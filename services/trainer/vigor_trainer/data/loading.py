"""Turns sources into examples: token ids with a task."""

import contextlib
import gc
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic_core import PydanticSerializationError, to_json

from vigor_proto import Sampling
from vigor_proto.limits import MAX_STOP_STRINGS
from vigor_proto.tasks import VerifiedTask
from vigor_trainer.data.config import MAX_SOURCES, DataConfig, DataSource, SourceConfig
from vigor_trainer.data.messages import Messages
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.data.rendering import Renderer
from vigor_trainer.data.rows import Cells, UnusableRow
from vigor_trainer.data.sampled_rows import OriginalRow
from vigor_trainer.data.tokenizing import BulkTokenizer, unpacked

ProgressCallback = Callable[[str, float], None]
"""Called with what is being read, and the share of it that is done."""

_ROWS_AT_ONCE = 512
_BYTES_PER_TOKEN = 4
_REPEAT = "repeats an earlier row (see [data] keep_repeats)"


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    tokens: bytes
    """Four bytes a token, where a list of Python integers takes up to 36."""
    task: VerifiedTask
    source: str = ""
    """Its source's name."""
    row: dict[str, Any] | None = None
    """With `keep_rows`: every column, for reward functions."""
    prompt: str | Messages | None = None
    """With `keep_rows`: the prompt before the chat template."""
    written: Cells | None = None
    """With `keep_rows`: the row as its file has it, for an agent."""

    @property
    def token_ids(self) -> list[int]:
        return unpacked(self.tokens)


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    warnings: list[str]
    fingerprint: str
    """Changes with the examples, so that a resumed run notices other data."""
    end_of_turn: int | None = None
    """The token with which the chat template ends a reply."""


def until_end_of_turn(sampling: Sampling, datasets: Iterable["Dataset | Loader"]) -> Sampling:
    """A model's own EOS tokens may lack the end of turn, and it would then write on past it."""
    ends = [data.end_of_turn for data in datasets if data.end_of_turn is not None]
    stops = list(dict.fromkeys([*sampling.stop_token_ids, *ends]))
    return sampling.model_copy(update={"stop_token_ids": stops[:MAX_STOP_STRINGS]})


def load_dataset(
    source: str | list[str | SourceConfig],
    config: DataConfig,
    tokenizer: Any,
    max_prompt_tokens: int | None = None,
    progress: ProgressCallback = lambda activity, share: None,
    keep_rows: bool = False,
) -> Dataset:
    """Several sources are joined in their order. One that is listed twice counts twice."""
    sources = config.sources(source)
    loader = Loader(sources, tokenizer, max_prompt_tokens, keep_rows, progress)
    examples, fingerprint = [], hashlib.sha256()
    with _without_cycle_collection():
        for row in loader.rows(set()):
            examples.append(example := row.example)
            # Stored runs hold this digest, so its form must never change.
            fingerprint.update(repr((example.id, example.token_ids, row.task_key)).encode())
    return Dataset(examples, loader.warnings(), fingerprint.hexdigest(), loader.end_of_turn)


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Examples hold no cycles, and the collector would scan all of them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class KeySet(Protocol):
    """Where a loader remembers the rows so far, to know a repeat."""

    def __contains__(self, key: bytes, /) -> bool: ...

    def add(self, key: bytes, /) -> None: ...


class LoadedRow(NamedTuple):
    example: Example
    position: int
    """From 1, among the rows of all sources that `SourceReader` gives a problem for."""
    task_key: bytes
    original: OriginalRow
    row_options: dict[str, Any] | None
    """What the row itself gave the chat template."""


class _PendingRow(NamedTuple):
    """A row that waits to be tokenized."""

    id: str
    position: int
    original: OriginalRow
    text: str
    has_template: bool
    row_options: dict[str, Any] | None
    task: VerifiedTask
    prompt_key: bytes
    task_key: bytes
    remarks: list[str]
    kept: tuple[dict[str, Any], str | Messages, Cells] | tuple[None, None, None]


class Loader:
    """One pass over the sources, which holds only a few hundred rows at a time."""

    def __init__(
        self,
        sources: list[DataSource],
        tokenizer: Any,
        max_prompt_tokens: int | None,
        keep_rows: bool,
        progress: ProgressCallback = lambda activity, share: None,
    ) -> None:
        self._sources, self._max_prompt_tokens = sources, max_prompt_tokens
        self._keep_rows, self._progress = keep_rows, progress
        self._tokenizer, self._bulk_tokenizer = tokenizer, BulkTokenizer(tokenizer)
        self._renderers: dict[int, Renderer] = {}
        self._readers: list[SourceReader] = []
        self._position = 0

    @property
    def end_of_turn(self) -> int | None:
        chat = self._renderer_for(self._sources[-1].config).chat
        return chat.end_of_turn if chat else None

    def warnings(self) -> list[str]:
        """Of the rows so far."""
        return list(dict.fromkeys(text for reader in self._readers for text in reader.warnings()))

    def rows(self, seen: KeySet) -> Iterator[LoadedRow]:
        self._seen = seen
        listings: Counter[str] = Counter()
        for source in self._sources:
            listings[path := os.path.realpath(source.path)] += 1
            self._source, self._reader = source, SourceReader(source.path, source.config)
            self._readers.append(self._reader)
            rows = self._read(listings[path])
            if (first := next(rows, None)) is None:
                raise self._reader.nothing_usable()
            yield first
            yield from rows

    def _read(self, listing: int) -> Iterator[LoadedRow]:
        """`listing` is 2 for a source's second entry in the list, whose rows are not repeats."""
        name, id_prefix, reader = self._source.path, self._source.id_prefix, self._reader
        pending: list[_PendingRow] = []
        self._progress(f"reading {name}", 0.0)
        for place, number, problem in reader.problems():
            try:
                if problem is not None:
                    self._position += 1
                    pending.append(self._prepare(f"{id_prefix}row-{place}", problem, listing))
            except UnusableRow as fault:
                reader.leave_out(number, str(fault))
            if place % _ROWS_AT_ONCE == 0:
                yield from self._tokenized(pending)
                pending = []
            if place % 64 == 0:
                self._progress(f"reading {name}: {place:,} rows", reader.source.share_read())
        yield from self._tokenized(pending)

    def _renderer_for(self, config: DataConfig) -> Renderer:
        """A renderer holds on to its config, so no other config can get that `id` meanwhile."""
        if id(config) not in self._renderers:
            if len(self._renderers) > MAX_SOURCES:
                self._renderers.clear()
            self._renderers[id(config)] = Renderer(self._tokenizer, config)
        return self._renderers[id(config)]

    def _prepare(self, example_id: str, problem: DatasetProblem, listing: int) -> _PendingRow:
        config = problem.original.config
        prompt, text, has_template, row_options = self._renderer_for(config).render(problem)
        task = problem.task
        if task.type == "custom":
            # A reward function reads the prompt as it was before the chat template.
            task.prompt = task.prompt or prompt
        try:
            given = self._given_to_agent(example_id, problem, prompt)
            prompt_key = _digest(b"%d %b%b" % (listing, text.encode(), given))
            # Without defaults, so that a setting added in a later version is not new data.
            as_json = task.__pydantic_serializer__.to_json(task, exclude_defaults=True)
            task_key = _digest(as_json + given)
        except (UnicodeError, PydanticSerializationError):
            raise UnusableRow("it holds something that is not valid text") from None
        if self._is_repeat(prompt_key + task_key, config):
            raise UnusableRow(_REPEAT)
        kept = (
            (problem.row(), prompt, problem.originals[0]) if self._keep_rows else (None, None, None)
        )
        return _PendingRow(
            example_id,
            self._position,
            problem.original,
            text,
            has_template,
            row_options,
            task,
            prompt_key,
            task_key,
            problem.remarks,
            kept,
        )

    def _given_to_agent(self, name: str, problem: DatasetProblem, prompt: str | Messages) -> bytes:
        """Rows with no columns are no repeats, since each gets a seed of its own."""
        return to_json([prompt, problem.row() or name]) if self._source.config.is_for_agent else b""

    def _is_repeat(self, row_key: bytes, config: DataConfig) -> bool:
        return not config.keep_repeats and row_key in self._seen

    def _tokenized(self, rows: list[_PendingRow]) -> Iterator[LoadedRow]:
        reader, seen = self._reader, self._seen
        tokenized = self._bulk_tokenizer.tokenize([row.text for row in rows])
        for row, tokens in zip(rows, tokenized, strict=True):
            if not row.has_template:
                tokens = self._bulk_tokenizer.with_special_tokens(tokens)
            number, config = row.original.row.number, row.original.config
            row_key = row.prompt_key + row.task_key
            limits = filter(None, (config.max_prompt_tokens, self._max_prompt_tokens))
            if self._is_repeat(row_key, config):
                reader.leave_out(number, _REPEAT)
            elif (limit := min(limits, default=None)) and len(tokens) > limit * _BYTES_PER_TOKEN:
                reader.leave_out(number, f"a prompt of more than {limit} tokens")
            else:
                if row.prompt_key in seen and row_key not in seen:
                    row.remarks.append("an earlier row's prompt with another answer")
                for remark in row.remarks:
                    reader.keep(number, remark)
                seen.add(row.prompt_key)
                seen.add(row_key)
                example = Example(row.id, tokens, row.task, self._source.name, *row.kept)
                yield LoadedRow(example, row.position, row.task_key, row.original, row.row_options)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
