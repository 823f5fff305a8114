"""Turns sources into examples: token ids with a task."""

import contextlib
import gc
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from vigor_proto import Sampling
from vigor_proto.limits import MAX_STOP_STRINGS
from vigor_proto.tasks import VerifiedTask
from vigor_trainer.data.config import DataConfig, DataSource, SourceConfig
from vigor_trainer.data.messages import Messages
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.data.rendering import Renderer
from vigor_trainer.data.rows import Cells, UnusableRow
from vigor_trainer.data.tokenizing import BulkTokenizer, unpacked

ProgressCallback = Callable[[str, float], None]
"""Called with what is being read, and the share of it that is done."""

_ROWS_AT_ONCE = 512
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


def until_end_of_turn(sampling: Sampling, datasets: Iterable[Dataset]) -> Sampling:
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
    loader = _Loader(tokenizer, progress, keep_rows)
    listings: Counter[str] = Counter()
    with _without_cycle_collection():
        for each in config.sources(source):
            limits = filter(None, (each.config.max_prompt_tokens, max_prompt_tokens))
            listings[path := os.path.realpath(each.path)] += 1
            loader.read(each, min(limits, default=None), listings[path])
    return loader.dataset()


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


class _PendingRow(NamedTuple):
    """A row that waits to be tokenized."""

    id: str
    number: int
    text: str
    has_template: bool
    task: VerifiedTask
    prompt_key: bytes
    task_key: bytes
    remarks: list[str]
    kept: tuple[dict[str, Any], str | Messages, Cells] | tuple[None, None, None]


class _Loader:
    def __init__(self, tokenizer: Any, progress: ProgressCallback, keep_rows: bool) -> None:
        self._keep_rows = keep_rows
        self._renderer_for = partial(Renderer, tokenizer)
        self._tokenizer, self._progress = BulkTokenizer(tokenizer), progress
        self._examples: list[Example] = []
        self._warnings: list[str] = []
        self._fingerprint = hashlib.sha256()
        self._prompts: set[bytes] = set()
        self._rows: set[bytes] = set()

    def dataset(self) -> Dataset:
        chat, warnings = self._renderer.chat, list(dict.fromkeys(self._warnings))
        end_of_turn = chat.end_of_turn if chat else None
        return Dataset(self._examples, warnings, self._fingerprint.hexdigest(), end_of_turn)

    def read(self, source: DataSource, limit: int | None, listing: int) -> None:
        """`listing` is 2 for a source's second entry in the list, whose rows are not repeats."""
        self._source, self._limit = source, limit
        self._renderer = self._renderer_for(source.config)
        name, id_prefix = source.path, source.id_prefix
        reader, before = SourceReader(name, source.config), len(self._examples)
        pending: list[_PendingRow] = []
        self._progress(f"reading {name}", 0.0)
        for place, number, problem in reader.problems():
            try:
                if problem is not None:
                    row = self._prepare(f"{id_prefix}row-{place}", number, problem, listing)
                    pending.append(row)
            except UnusableRow as fault:
                reader.leave_out(number, str(fault))
            if place % _ROWS_AT_ONCE == 0:
                self._add_all(pending, reader)
                pending = []
            if place % 64 == 0:
                self._progress(f"reading {name}: {place:,} rows", reader.source.share_read())
        self._add_all(pending, reader)
        if len(self._examples) == before:
            raise reader.nothing_usable()
        self._warnings += reader.warnings()

    def _prepare(
        self, example_id: str, number: int, problem: DatasetProblem, listing: int
    ) -> _PendingRow:
        prompt, text, has_template = self._renderer.render(problem)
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
        if self._is_repeat(prompt_key + task_key):
            raise UnusableRow(_REPEAT)
        kept = (
            (problem.row(), prompt, problem.originals[0]) if self._keep_rows else (None, None, None)
        )
        return _PendingRow(
            example_id,
            number,
            text,
            has_template,
            task,
            prompt_key,
            task_key,
            problem.remarks,
            kept,
        )

    def _given_to_agent(self, name: str, problem: DatasetProblem, prompt: str | Messages) -> bytes:
        """Rows with no columns are no repeats, since each gets a seed of its own."""
        return to_json([prompt, problem.row() or name]) if self._source.config.is_for_agent else b""

    def _is_repeat(self, row_key: bytes) -> bool:
        return row_key in self._rows and not self._source.config.keep_repeats

    def _add_all(self, rows: list[_PendingRow], reader: SourceReader) -> None:
        tokenized = self._tokenizer.tokenize([row.text for row in rows])
        for row, tokens in zip(rows, tokenized, strict=True):
            if not row.has_template:
                tokens = self._tokenizer.with_special_tokens(tokens)
            token_ids, row_key = unpacked(tokens), row.prompt_key + row.task_key
            if self._is_repeat(row_key):
                reader.leave_out(row.number, _REPEAT)
            elif self._limit and len(token_ids) > self._limit:
                reader.leave_out(row.number, f"a prompt of more than {self._limit} tokens")
            else:
                if row.prompt_key in self._prompts and row_key not in self._rows:
                    row.remarks.append("an earlier row's prompt with another answer")
                for remark in row.remarks:
                    reader.keep(row.number, remark)
                self._prompts.add(row.prompt_key)
                self._rows.add(row_key)
                self._examples.append(
                    Example(row.id, tokens, row.task, self._source.name, *row.kept)
                )
                # Stored runs hold this digest, so its form must never change.
                self._fingerprint.update(repr((row.id, token_ids, row.task_key)).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
