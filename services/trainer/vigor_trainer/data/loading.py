"""Turns a source into examples, and accounts for every row that is left out."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import PydanticSerializationError

from vigor_proto import CodeTask, CustomTask, MathTask, VigorError
from vigor_proto.tasks import VerifiedTask
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.layouts import Problem, prompt_columns, read_problem
from vigor_trainer.data.rendering import dress, render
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
    source: str | Sequence[str],
    config: DataConfig,
    tokenizer: Any,
    max_prompt_tokens: int | None = None,
) -> Dataset:
    """Several sources are joined in their order."""
    limit = min(filter(None, (config.max_prompt_tokens, max_prompt_tokens)), default=None)
    loader = _Loader(config, tokenizer, limit)
    sources = [source] if isinstance(source, str) else source
    for number, each in enumerate(sources, 1):
        loader.read(each, id_prefix=f"set-{number}-" if number > 1 else "")
    return Dataset(loader.examples, loader.warnings, loader.fingerprint.hexdigest())


class _Loader:
    def __init__(self, config: DataConfig, tokenizer: Any, limit: int | None) -> None:
        self.examples: list[Example] = []
        self.warnings: list[str] = []
        self.fingerprint = hashlib.sha256()
        self._config = config
        self._tokenizer = tokenizer
        self._limit = limit
        self._tasks_by_prompt: defaultdict[bytes, set[bytes]] = defaultdict(set)

    def read(self, source: str, id_prefix: str) -> None:
        findings: defaultdict[str, list[int]] = defaultdict(list)
        before = len(self.examples)
        rows = read_rows(source, prompt_columns(self._config), self._config.encoding)
        for place, row in enumerate(rows, 1):
            try:
                if remark := self._add(f"{id_prefix}row-{place}", self._problem(source, row)):
                    findings[f"kept, {remark}"].append(row.number)
            except UnusableRow as fault:
                findings[f"left out, {fault}"].append(row.number)
        by_size = sorted(findings.items(), key=lambda finding: -len(finding[1]))
        described = [f"{_rows(numbers)}: {what}" for what, numbers in by_size]
        if len(self.examples) == before:
            raise VigorError("; ".join([f"{source} has no usable row", *described[:1]]))
        self.warnings += [f"{source}: {finding}" for finding in described]

    def _problem(self, source: str, row: Row) -> Problem:
        if isinstance(row.cells, UnusableRow):
            raise row.cells
        problem = read_problem(row.cells, self._config, row.written)
        prompt, task = dress(problem.prompt, row.cells, self._config), problem.task
        if task.type == "custom":
            # Only token ids travel as the prompt, and a reward function wants to read it.
            task = task.model_copy(update={"prompt": task.prompt or prompt})
        elif task.type == "math" and row.semicolons and _DECIMAL_COMMA.fullmatch(task.answer):
            task = self._with_decimal_point(task, f"{source}, row {row.number}")
        return Problem(prompt, task)

    def _with_decimal_point(self, task: MathTask, where: str) -> MathTask:
        if self._config.decimal_comma is None:
            raise VigorError(
                f"{where}: the comma in {task.answer!r} may be a decimal mark; "
                "set [data] decimal_comma to true or false"
            )
        answer = re.sub(r"[^-\d,]", "", task.answer).replace(",", ".")
        return task.model_copy(update={"answer": answer}) if self._config.decimal_comma else task

    def _add(self, example_id: str, problem: Problem) -> str | None:
        """What the user should know of the row, if anything."""
        try:
            prompt_key = _digest(json.dumps(problem.prompt, ensure_ascii=False, default=str))
            # Without defaults, so that a setting added in a later version is not new data.
            task_key = _digest(problem.task.model_dump_json(exclude_defaults=True))
        except (UnicodeError, PydanticSerializationError):
            raise UnusableRow("it holds something that is not valid text") from None
        tasks = self._tasks_by_prompt[prompt_key]
        if task_key in tasks and not self._config.keep_repeats:
            raise UnusableRow("repeats an earlier row (see [data] keep_repeats)")
        text, token_ids = render(problem.prompt, self._tokenizer, self._config)
        if self._limit and len(token_ids) > self._limit:
            raise UnusableRow(f"a prompt of more than {self._limit} tokens")
        tasks.add(task_key)
        self.examples.append(Example(example_id, token_ids, _after_prompt(problem.task, text)))
        self.fingerprint.update(repr((example_id, token_ids, task_key)).encode())
        if len(tasks) > 1:
            return "an earlier row's prompt with another answer"
        if not (isinstance(problem.prompt, str) or self._tokenizer.chat_template):
            return "as plain text, since the model has no chat template"
        return None


def _after_prompt(task: VerifiedTask, prompt: str) -> VerifiedTask:
    """Else a rollout that is cut off while it reasons would be rewarded for a guess on the way."""
    if task.type == "math" and prompt.rstrip().endswith("<think>"):
        return task.model_copy(update={"starts_in_reasoning": True})
    return task


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _rows(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_ROWS_NAMED]))
    more = f" and {len(numbers) - _ROWS_NAMED:,} more" if len(numbers) > _ROWS_NAMED else ""
    return f"row{'s' * (len(numbers) > 1)} {named}{more}"
