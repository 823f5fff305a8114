"""Reads one row into a prompt and a task, for the loader and for `vigor verify` alike.

`families` has the table of layouts. This module applies the user's settings around it.
"""

import re
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from vigor_proto import ChoiceTask, CodeTask, CustomTask, GymTask, JudgeTask, MathTask
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.golds import UnusableGold, gold_answer
from vigor_proto.tasks import EpisodeTask, VerifiedTask
from vigor_trainer.data import choices, families
from vigor_trainer.data.checks import check_row, language_asked_for
from vigor_trainer.data.code_families import TESTS, language_named
from vigor_trainer.data.config import TEMPLATE_FIELD, TEST_SETTINGS, DataConfig
from vigor_trainer.data.family import (
    PROMPTS,
    QUESTIONS,
    DatasetFamily,
    TaskFields,
    prompt_in,
)
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.prompts import complete_prompt
from vigor_trainer.data.rows import (
    AmbiguousFile,
    Cells,
    SourceRow,
    UnusableRow,
    column_name,
    first_filled,
    listed,
    table,
)

_TASK: TypeAdapter[VerifiedTask] = TypeAdapter(VerifiedTask)
_KINDS: dict[str, type[BaseModel]] = {
    "choice": ChoiceTask,
    "code": CodeTask,
    "gym": GymTask,
    "custom": CustomTask,
    "judge": JudgeTask,
    "episode": EpisodeTask,
}
_GROUPED = r"[1-9]\d{0,2}([. \u00a0\u202f]\d{3})+"
_HAS_LOCAL_MARKS = re.compile(rf"-?((\d+|{_GROUPED}),\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)")
_TOTAL = re.compile(r"(?i)\s*(grand |sub)?totals?:?\s*")
_IN_PARENTHESES = re.compile(r"\(\s*[$€£]?[\d.,]+\s*\)")


def key_columns(config: DataConfig) -> tuple[str, ...]:
    """A header line has at least one of these."""
    mapped = [config.columns[part] for part in ("prompt", "question") if part in config.columns]
    in_template = TEMPLATE_FIELD.findall(config.template or "")
    own = ("instruct_prompt", "problem_description", "responses_create_params")
    return tuple(map(column_name, mapped or [*PROMPTS, *QUESTIONS, *own, *in_template]))


def read_row(row: SourceRow, config: DataConfig, needs_prompt: bool = True) -> DatasetProblem:
    if isinstance(row.cells, UnusableRow):
        raise row.cells
    problem = read_problem(row.cells, config, row.written, needs_prompt)
    if row.delimiter and problem.task.type == "math":
        if _TOTAL.fullmatch(str(next(iter(row.cells.values())))):
            raise UnusableRow("a spreadsheet's row of totals")
        problem.task.answer = _spreadsheet_number(problem.task.answer, row.delimiter, config)
    return problem


def read_problem(
    cells: Cells, config: DataConfig, written: Cells | None = None, needs_prompt: bool = True
) -> DatasetProblem:
    """A reward function gets every column, also under its name as `written` in the file."""
    try:
        problem = _read(cells, config, written or {})
    except ValidationError as error:
        raise UnusableRow(describe_faults(field_faults(error.errors()[:1], "task"))) from None
    except UnusableGold as fault:
        raise UnusableRow(str(fault)) from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UnusableRow(f"a cell of the wrong shape ({error})") from None
    if needs_prompt and not problem.prompt:
        raise UnusableRow(
            f"no prompt among the columns {listed(cells)}; "
            'name yours, as in [data] columns = { question = "…" }'
        )
    return problem


def _read(given: Cells, config: DataConfig, written: Cells) -> DatasetProblem:
    cells, mapped = given, _mapped(given, config)
    if config.ignore_columns:
        ignored = set(map(column_name, config.ignore_columns))
        cells = {name: cell for name, cell in cells.items() if name not in ignored}
    prompt_family = family = _family_of(cells)
    task_cells = cells
    if mapped:
        task_cells = {**cells, **mapped, "prompt": cells.get("prompt", mapped.get("prompt"))}
        family, task_cells = _mapped_family(task_cells, mapped) or (family, task_cells)

    if config.task.get("type") == "custom":
        task: TaskFields = {"type": "custom", "data": {**written, **given, **mapped}}
    elif config.task.get("type") == "judge":
        task = {"type": "judge", "reference": mapped.get("solution")}
    elif config.task.get("type") == "episode":
        task = {"type": "episode"}
    elif family.task is None:
        task = choices.choice_task(task_cells, config.first_option)
    else:
        task = family.task(task_cells)
    if task.get("type") == "code" and "language" not in task and _is_in_cpp(task_cells):
        task["language"] = "cpp"
    problem = DatasetProblem("", _validated(task, config), family, task_cells)
    problem.originals = written, given, mapped

    part = first_filled(mapped, ("prompt", "question")) if mapped else None
    if part or not mapped.keys() & {"prompt", "question"}:
        prompt = prompt_in({**cells, **mapped}, part) if part else prompt_family.prompt(cells)
        problem.prompt = complete_prompt(prompt, problem, config)
    if problem.task.type == "math" and family is families.OWN_TASK:
        gold_answer(problem.task.answer)
    if problem.task.type != "episode":
        check_row(cells, problem, config)
    return problem


@lru_cache(maxsize=256)
def _candidates(columns: tuple[str, ...]) -> list[DatasetFamily]:
    return [
        family
        for family in families.FAMILIES
        if all(set(either.split("|")).intersection(columns) for either in family.columns)
    ]


def _family_of(cells: Cells) -> DatasetFamily:
    for family in _candidates(tuple(cells)):
        if family.when is None or family.when(cells):
            return family
    return families.PLAIN


def _mapped(cells: Cells, config: DataConfig) -> dict[str, Any]:
    mapped = {}
    for part, path in config.columns.items():
        column, *inside = [path] if column_name(path) in cells else path.split(".")
        if column_name(column) not in cells:
            raise UnusableRow(f"no column {column!r} among {listed(cells)}")
        cell = cells[column_name(column)]
        for key in inside:
            cell = table(cell).get(key)
        mapped[str(part)] = cell
    return mapped


def _mapped_family(cells: Cells, mapped: Cells) -> tuple[DatasetFamily, Cells] | None:
    """A mapping of the answer, the options, the tests or the task outranks the table."""
    if "task" in mapped:
        return families.OWN_TASK, cells
    if mapped.get("tests") or ("tests" in mapped and "answer" not in mapped):
        return families.TESTS, {**cells, **dict.fromkeys(TESTS), "tests": mapped["tests"]}
    if mapped.keys() & {"answer", "options"}:
        return families.CHOICE if choices.option_columns(cells) else families.PLAIN, cells
    return None


def _is_in_cpp(cells: Cells) -> bool:
    if named := language_named(cells.get("programming_language") or cells.get("language")):
        return named == "cpp"
    prompt = cells.get(first_filled(cells, PROMPTS + QUESTIONS) or "")
    return language_asked_for(str(prompt)) == "cpp"


def _validated(task: TaskFields, config: DataConfig) -> VerifiedTask:
    if task.get("type") == "gym" and (generated_with := config.gym_dataset_settings()):
        task = {"settings": generated_with} | task
    if config.task:
        # In a file of math and code, each kind takes its own settings.
        own = _KINDS.get(task.get("type", ""), MathTask).model_fields
        settings = {key: value for key, value in config.task.items() if key in own}
        if task.get("type") in ("choice", "gym"):
            settings.pop("type", None)
        for_tests = {key: config.task[key] for key in TEST_SETTINGS if key in config.task}
        if for_tests and table(task.get("tests")).get("style") == "stdio":
            settings["tests"] = task["tests"] | for_tests
        task = task | settings
    return _TASK.validate_python(task)


def _spreadsheet_number(answer: str, delimiter: str, config: DataConfig) -> str:
    if _IN_PARENTHESES.fullmatch(answer) and "," not in answer:
        raise UnusableRow("an answer in parentheses, which a spreadsheet writes for a minus sign")
    if answer.endswith("-") and answer[:-1].replace(".", "", 1).isdecimal():
        raise UnusableRow("an answer with a minus sign after it; put the sign first")
    if delimiter != ";" or not _HAS_LOCAL_MARKS.fullmatch(answer):
        return answer
    if config.decimal_comma is None:
        mark = "comma" if "," in answer else "point"
        raise AmbiguousFile(
            f"the {mark} in {answer!r} may be a decimal mark, or may not; "
            "set [data] decimal_comma to true or false"
        )
    return re.sub(r"[^-\d,]", "", answer).replace(",", ".") if config.decimal_comma else answer
