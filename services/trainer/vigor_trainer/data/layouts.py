"""Recognises a row's layout by its columns, and takes out its prompt and task."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from vigor_proto import CodeTask, CustomTask, MathTask
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.tasks import VerifiedTask
from vigor_trainer.data.answers import gold_answer
from vigor_trainer.data.code_tests import code_task, read_tests, unpack
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.rows import UnusableRow, column_name, structured

Cells = Mapping[str, Any]
Messages = list[dict[str, Any]]

_PROMPTS = ("prompt", "messages")
_QUESTIONS = ("question", "problem", "question_content", "description", "content", "text")
_ANSWERS = ("answer", "final_answer", "ground_truth", "solution")
_TESTS = ("tests", "input_output", "test_list", "test")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_TESTS_AS_TEXT = re.compile(r'\s*(\[\s*)?\{.*"(inputs?|input_output|assert_case|cases)"\s*:', re.S)
_TASK: TypeAdapter[MathTask | CodeTask | CustomTask] = TypeAdapter(VerifiedTask)


@dataclass(frozen=True)
class Problem:
    prompt: str | Messages
    """A string is used as it is, and messages get the chat template."""
    task: MathTask | CodeTask | CustomTask


def prompt_columns(config: DataConfig) -> tuple[str, ...]:
    mapped = [config.columns[part] for part in ("prompt", "question") if part in config.columns]
    return tuple(map(column_name, mapped)) or _PROMPTS + _QUESTIONS


def read_problem(cells: Cells, config: DataConfig, written: Cells | None = None) -> Problem:
    task = read_task(cells, config, written)
    with _as_unusable():
        return Problem(_prompt(_mapped(cells, config), task), task)


def read_task(
    cells: Cells, config: DataConfig, written: Cells | None = None
) -> MathTask | CodeTask | CustomTask:
    """A reward function gets every column, also under its name as `written` in the file."""
    with _as_unusable():
        mapped = _mapped(cells, config)
        if config.task.get("type") == "custom":
            task = {"type": "custom", "data": {**(written or {}), **cells, **mapped}}
        else:
            task = _task(mapped)
        settings = {key: value for key, value in config.task.items() if _applies(key, task)}
        return _TASK.validate_python(task | settings)


@contextlib.contextmanager
def _as_unusable() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UnusableRow(describe_faults(field_faults(error.errors()[:1], "task"))) from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UnusableRow(f"a cell of the wrong shape ({error})") from None


def _applies(key: str, task: Cells) -> bool:
    """In a file of math and code, each kind takes its own settings."""
    kinds: dict[str, type[BaseModel]] = {"code": CodeTask, "custom": CustomTask}
    return key in kinds.get(task["type"], MathTask).model_fields


def _mapped(cells: Cells, config: DataConfig) -> Cells:
    parts = set(config.columns)
    hidden: tuple[str, ...] = _PROMPTS + _QUESTIONS if parts & {"prompt", "question"} else ()
    if parts & {"answer", "tests", "task"}:
        hidden += (*_ANSWERS, *_TESTS, "task", "reward_model", "entry_point", "public_test_cases")
    mapped = {name: cell for name, cell in cells.items() if name not in hidden}
    for part, path in config.columns.items():
        column, *inside = [path] if column_name(path) in cells else path.split(".")
        if column_name(column) not in cells:
            raise UnusableRow(f"no column {column!r} among {_listed(cells)}")
        cell = cells[column_name(column)]
        for key in inside:
            table = structured(cell)
            cell = table.get(key) if isinstance(table, dict) else None
        mapped[part] = cell
    return mapped


def _first(cells: Cells, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if cells.get(name) not in (None, "")), None)


def _listed(cells: Cells) -> str:
    return ", ".join(repr(name[:40]) for name in list(cells)[:12])


def _task(cells: Cells) -> dict[str, Any]:
    given = cells.get("task")
    if isinstance(given, dict) or (isinstance(given, str) and given.lstrip().startswith("{")):
        # Parquet gives every row the keys of all, as nulls.
        return {key: value for key, value in structured(given).items() if value is not None}
    if cells.get("reward_model"):
        gold = structured(cells["reward_model"])["ground_truth"]
        if _holds_tests(gold, cells.get("ability")):
            return code_task(read_tests(gold, None, str(cells.get("prompt"))))
        return {"type": "math", "answer": gold_answer(gold)}
    if code := _code_columns(cells):
        return code
    # An empty `answer` is a missing one: a `solution` beside it may be prose.
    if name := next((name for name in _ANSWERS if name in cells), None):
        return {"type": "math", "answer": gold_answer(cells[name], name == "solution")}
    raise UnusableRow(f"no answer or tests among the columns {_listed(cells)}")


def _holds_tests(gold: Any, ability: Any) -> bool:
    """Tests that were taken for a math answer would score every program 0."""
    if isinstance(gold, dict) or (isinstance(gold, str) and _TESTS_AS_TEXT.match(gold)):
        return True
    return str(ability).lower() in ("code", "coding")


def _code_columns(cells: Cells) -> dict[str, Any] | None:
    if cells.get("entry_point") and cells.get("test"):
        # HumanEval's `test` only defines `check`.
        case = f"check({cells['entry_point']})"
        tests = {"style": "assert", "setup": cells["test"], "cases": [case]}
        return code_task(tests, prefix=cells.get("prompt") or "")
    if "public_test_cases" in cells:
        cases = unpack(cells["public_test_cases"]) + unpack(cells.get("private_test_cases") or [])
        function = structured(cells.get("metadata") or {}).get("func_name")
        return code_task(read_tests(cases, function))
    if name := _first(cells, _TESTS):
        tests = read_tests(cells[name], None, cells.get("starter_code") or "")
        if name == "test_list" and tests["style"] == "assert":
            tests["setup"] = cells.get("test_setup_code") or ""
        return code_task(tests)
    return None


def _prompt(cells: Cells, task: MathTask | CodeTask | CustomTask) -> str | Messages:
    name = _first(cells, _PROMPTS + _QUESTIONS)
    if name is None or not str(cells[name]).strip():
        raise UnusableRow(f"no prompt among the columns {_listed(cells)}")
    cell = cells[name]
    if isinstance(cell, list) or (isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell)):
        return _messages(structured(cell))
    if not isinstance(cell, str):
        raise UnusableRow(f"a {name} that is neither text nor messages")
    if name == "prompt":
        return cell
    if task.type == "code" and "```python" not in cell:
        cell += "\n\n" + _interface(task, cells.get("starter_code") or "")
    return [{"role": "user", "content": cell}]


def _messages(given: list[Any]) -> Messages:
    messages = [{key: value for key, value in m.items() if value is not None} for m in given]
    if not all(isinstance(m.get(key), str) for m in messages for key in ("role", "content")):
        raise UnusableRow("a message without a text role and content")
    # A supervised dataset ends with the answer, which the model must not see.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise UnusableRow("no user message")
    return messages


def _interface(task: CodeTask, starter_code: str) -> str:
    """What the tests assume of a solution, which a bare problem statement leaves out."""
    request = "Answer with Python code in a ```python block."
    if starter_code.strip():
        return f"{request} Start from this:\n```python\n{starter_code.strip()}\n```"
    if task.tests.style == "assert" and task.tests.cases:
        return f"{request} It must pass tests such as:\n{task.tests.cases[0]}"
    if task.tests.style == "call":
        return f"{request} Define the function `{task.tests.function}`."
    return f"{request} Read standard input, and write to standard output."
