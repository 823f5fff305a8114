"""Turns a source into examples, and accounts for every row that is left out."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pydantic_core import PydanticSerializationError

from vigor_proto import CodeTask, CustomTask, MathTask, VigorError
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.layouts import Problem, prompt_columns, read_problem
from vigor_trainer.data.rendering import dress, tokenize
from vigor_trainer.data.rows import Row, UnusableRow
from vigor_trainer.data.sources import read_rows

_ROWS_NAMED = 20
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \u00a0\u202f]\d{3})+),\d+")


@dataclass(frozen=True)
class Example:
    id: str
    token_ids: list[int]
    task: MathTask | CodeTask | CustomTask


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    warnings: list[str]
    fingerprint: str
    """Changes with the examples, so that a resumed run notices other data."""


def load_dataset(
    source: str, config: DataConfig, tokenizer: Any, max_prompt_tokens: int | None = None
) -> Dataset:
    limit = min(filter(None, (config.max_prompt_tokens, max_prompt_tokens)), default=None)
    loader = _Loader(source, config, tokenizer, limit)
    for place, row in enumerate(read_rows(source, prompt_columns(config), config.encoding), 1):
        try:
            loader.add(f"row-{place}", row)
        except UnusableRow as fault:
            loader.findings[f"left out, {fault}"].append(row.number)
    return loader.finish()


class _Loader:
    def __init__(self, source: str, config: DataConfig, tokenizer: Any, limit: int | None) -> None:
        self.findings: defaultdict[str, list[int]] = defaultdict(list)
        self._source = source
        self._config = config
        self._tokenizer = tokenizer
        self._limit = limit
        self._examples: list[Example] = []
        self._tasks_by_prompt: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._fingerprint = hashlib.sha256()
        self._lacked_chat_template = False

    def add(self, example_id: str, row: Row) -> None:
        if isinstance(row.cells, UnusableRow):
            raise row.cells
        problem = read_problem(row.cells, self._config)
        task = self._with_decimal_point(problem, row)
        prompt = dress(problem.prompt, row.cells, self._config)
        try:
            prompt_key = _digest(json.dumps(prompt, ensure_ascii=False, default=str))
            task_key = _digest(task.model_dump_json())
        except (UnicodeError, PydanticSerializationError):
            raise UnusableRow("it holds something that is not valid text") from None
        earlier = self._tasks_by_prompt[prompt_key]
        if task_key in earlier and not self._config.keep_repeats:
            raise UnusableRow("repeats an earlier row (see [data] keep_repeats)")
        token_ids = tokenize(prompt, self._tokenizer, self._config)
        if self._limit and len(token_ids) > self._limit:
            raise UnusableRow(f"a prompt of more than {self._limit} tokens")
        if earlier and task_key not in earlier:
            self.findings["kept, an earlier row's prompt with another answer"].append(row.number)
        earlier.add(task_key)
        self._lacked_chat_template |= not (isinstance(prompt, str) or self._tokenizer.chat_template)
        self._examples.append(Example(example_id, token_ids, task))
        # Without defaults, so that a later version's new task setting does not look like new data.
        self._fingerprint.update(repr((example_id, token_ids)).encode())
        self._fingerprint.update(task.model_dump_json(exclude_defaults=True).encode())

    def finish(self) -> Dataset:
        by_size = sorted(self.findings.items(), key=lambda finding: -len(finding[1]))
        warnings = [f"{self._source}: {_rows(rows)}: {what}" for what, rows in by_size]
        if not self._examples:
            cause = f"; {_rows(by_size[0][1])}: {by_size[0][0]}" if by_size else ""
            raise VigorError(f"{self._source} has no usable row{cause}")
        if self._lacked_chat_template:
            warnings.append(f"{self._source}: the model has no chat template; using plain text")
        return Dataset(self._examples, warnings, self._fingerprint.hexdigest())

    def _with_decimal_point(self, problem: Problem, row: Row) -> MathTask | CodeTask | CustomTask:
        task = problem.task
        if not (row.semicolons and task.type == "math" and _DECIMAL_COMMA.fullmatch(task.answer)):
            return task
        if self._config.decimal_comma is None:
            raise VigorError(
                f"{self._source}, row {row.number}: the comma in {task.answer!r} may be a decimal "
                "mark; set [data] decimal_comma to true or false"
            )
        if not self._config.decimal_comma:
            return task
        answer = re.sub(r"[^-\d,]", "", task.answer).replace(",", ".")
        return task.model_copy(update={"answer": answer})


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _rows(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_ROWS_NAMED]))
    more = f" and {len(numbers) - _ROWS_NAMED:,} more" if len(numbers) > _ROWS_NAMED else ""
    return f"row{'s' * (len(numbers) > 1)} {named}{more}"
