"""Signs that a row was misread, such as an unused column that looks like its options or tests."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from vigor_proto import CodeTask
from vigor_proto.golds import UnusableGold, gold_answer
from vigor_trainer.data import families
from vigor_trainer.data.code_families import TESTS, language_named
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.family import PASSAGES
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.rows import Cells, UnusableRow, first_filled, is_empty, table

# `language` may also be the language of the statement, so only these names count.
_OTHER_LANGUAGES = re.compile(
    r"c|c#|csharp|java|javascript|js|typescript|go|golang|rs|rust|ruby|rb|php|swift"
    r"|kotlin|scala|perl|lua|julia|jl|haskell|bash|sql"
)
_MEDIA_FILE = re.compile(r"(?i)\.(png|jpe?g|gif|webp|svg|bmp|wav|mp3|flac|mp4)\Z|\Adata:image/")
_IMAGE_TOKEN = re.compile(r"<image(?:[_ ]?\d+)?>")
_OPTION_LETTERS = frozenset("ABCDEFGHIJ")


class ColumnKind(NamedTuple):
    """Something that a row makes no sense without, and how to recognise a column that holds it."""

    name: str
    columns: re.Pattern[str]
    holds_one: Callable[[Any], Any]
    remedy: str


def _is_collection(cell: Any) -> bool:
    return isinstance(cell, list | dict) or str(cell).lstrip().startswith(("[", "{"))


def _is_media(cell: Any) -> Any:
    return _MEDIA_FILE.search(cell) if isinstance(cell, str) else not isinstance(cell, int | float)


_TEXT_ONLY = "only text is supported, so train without such rows"
_NAME_OPTIONS = 'name it, as in [data] columns = { options = "…" }'
_MEDIA = ColumnKind(
    "images or other media",
    re.compile(r"(decoded_)?(image|video|audio)(s|_?\d+|_url|_path)?"),
    bool,
    _TEXT_ONLY,
)
_MEDIA_BY_VALUE = ColumnKind(
    "an image", re.compile(r"(img|picture|photo|figure|diagram)s?|file_name"), _is_media, _TEXT_ONLY
)
_TOOLS = ColumnKind(
    "tools",
    re.compile(r"tools|functions|tool_schemas|tools_kwargs"),
    _is_collection,
    "nothing would run them, so give the row a reward function",
)
_OPTIONS = ColumnKind(
    "options",
    re.compile(
        r"(\w+_)?(options|choices)|endings|candidates|alternatives|distractors?_?\d*"
        r"|(incorrect|wrong)_answers?(_?\d+)?|(option|choice)_?([a-j]|\d)|op[a-e]|mc\d_targets"
    ),
    bool,
    _NAME_OPTIONS,
)
_SEVERAL_ANSWERS = ColumnKind(
    "options or further answers",
    re.compile("answers"),
    lambda cell: isinstance(cell, list) and len(cell) > 1,
    _NAME_OPTIONS,
)
_TESTS = ColumnKind(
    "tests",
    re.compile(r"(\w+_)?((unit)?tests?(_?(cases?|code|list|suite))?|input_output|asserts)"),
    lambda cell: _is_collection(cell) or re.search(r"\bassert|\bdef ", str(cell)),
    'name it, as in [data] columns = { tests = "…" }',
)
_CHECKER = ColumnKind(
    "a checker of outputs",
    re.compile(r"(\w+_)?checker|special_judge(_code)?|spj"),
    lambda cell: str(cell).lower() not in ("false", "0", "none"),
    "give it as a `checker` that defines check(input, expected, output)",
)
_SETUP = ColumnKind(
    "code that the tests need",
    re.compile(r"(test_)?(setup|imports)(_code)?|import_prefix|preamble"),
    lambda cell: re.search(r"\bimport \w|\bdef |\bclass \w+[:(]|\w = ", str(cell)),
    "put it in `setup` of the row's tests",
)
_FUNCTION = ColumnKind(
    "the function that the tests call",
    re.compile(r"entry_point|(function|method)_name"),
    bool,
    "if they do call it, rename the column to fn_name",
)
_OTHER_GOLD = ColumnKind(
    "another answer",
    re.compile(r"(final|expected|correct|gold|reference)_answer|ground_truth"),
    lambda cell: True,
    'name the right one, as in [data] columns = { answer = "…" }',
)
_CONTEXT = ColumnKind(
    "part of the question",
    re.compile("|".join([*PASSAGES, "context|question|problem|text|input|table|pre_text"])),
    lambda cell: isinstance(cell, list | dict) or " " in str(cell),
    "put it in with [data] template",
)
_KINDS = (
    *(_MEDIA, _MEDIA_BY_VALUE, _TOOLS, _OPTIONS, _SEVERAL_ANSWERS, _TESTS, _CHECKER),
    *(_SETUP, _FUNCTION, _OTHER_GOLD, _CONTEXT),
)
# Where verl and NeMo Gym keep a row's tools.
_HOLDS_TOOLS = {"extra_info": "tools_kwargs", "responses_create_params": "tools"}


def check_row(cells: Cells, problem: DatasetProblem, config: DataConfig) -> None:
    """Refuses the row, or adds to its remarks where it may still be right as it is."""
    prompt = problem.prompt
    text = prompt if isinstance(prompt, str) else "\n".join([m["content"] for m in prompt])
    for column, kind in _suspect_columns(tuple(cells)):
        cell = cells[column]
        if kind is _CONTEXT and isinstance(cell, str) and cell.strip() in text:
            continue
        if column in _HOLDS_TOOLS:
            cell = table(cell).get(_HOLDS_TOOLS[column])
        if is_empty(cell) or not kind.holds_one(cell):
            continue
        if not _is_used(column, kind, problem, text, config):
            message = (
                f"the column {column!r} looks like {kind.name}, and is not used: {kind.remedy}, "
                "or list it in [data] ignore_columns"
            )
            if kind is not _CONTEXT:
                raise UnusableRow(message)
            problem.remarks.append(f"but {message}")
    if problem.task.type == "code":
        _check_language(cells, problem.task, text)
    elif problem.task.type != "custom" and problem.family is not families.OWN_TASK:
        _check_question(problem, text)


def _check_language(cells: Cells, task: CodeTask, prompt: str) -> None:
    language = str(cells.get("programming_language") or cells.get("language")).lower()
    if _OTHER_LANGUAGES.fullmatch(language):
        raise UnusableRow(f"a problem in {language}, and only Python and C++ are judged")
    asked = language_named(language) or language_asked_for(prompt)
    if asked not in (None, task.language):
        raise UnusableRow(f"a problem in {asked}, while the task's language is {task.language}")
    if task.language == "cpp" and task.tests.style in ("call", "assert"):
        raise UnusableRow("C++ with tests that call a function; only stdio tests can judge it")


def language_asked_for(prompt: str) -> str | None:
    if "```cpp" in prompt and "python" not in prompt.lower():
        return "cpp"
    return "python" if "```python" in prompt and "```cpp" not in prompt else None


def _check_question(problem: DatasetProblem, prompt: str) -> None:
    if "<image" in prompt and _IMAGE_TOKEN.search(prompt):
        raise UnusableRow(f"a prompt with a place for an image: {_TEXT_ONLY}")
    task = problem.task
    is_letter = task.type == "math" and task.answer in _OPTION_LETTERS
    if is_letter and not re.search(r"(?<![A-Za-z])B(?![A-Za-z])", prompt):
        problem.remarks.append(
            "but its answer is a letter, and its prompt shows no options: if a column has them, "
            + _NAME_OPTIONS
        )


@lru_cache(maxsize=256)
def _suspect_columns(columns: tuple[str, ...]) -> list[tuple[str, ColumnKind]]:
    """By name alone, so that it is worked out once for a file."""
    found = [(name, kind) for name in columns for kind in _KINDS if kind.columns.fullmatch(name)]
    return found + [(name, _TOOLS) for name in columns if name in _HOLDS_TOOLS]


def _is_used(
    column: str, kind: ColumnKind, problem: DatasetProblem, prompt: str, config: DataConfig
) -> bool:
    """Whether the column went into the prompt or the task, or does not matter to them."""
    family, cell, task = problem.family, problem.cells[column], problem.task
    if column in config.named_columns():
        return True
    if config.is_for_agent and kind is _TOOLS:
        return True
    if not config.needs_problems and kind in (_MEDIA, _MEDIA_BY_VALUE, _OPTIONS, _CONTEXT):
        return True  # The agent's own code decides what the model sees.
    if task.type == "custom":
        # The function gets every column, and the chat template gets `tools`.
        return kind not in (_MEDIA, _MEDIA_BY_VALUE)
    if kind is not _TOOLS and column in family.columns + family.known:
        return True
    if kind in (_TESTS, _SETUP, _FUNCTION, _CHECKER):
        return _is_used_by_tests(column, kind, problem, config)
    if kind is _OTHER_GOLD:
        is_chosen = family is not families.PLAIN or "answer" in config.columns
        return is_chosen or task.type != "math" or _gives_no_other_gold(cell, task.answer)
    if kind in (_OPTIONS, _SEVERAL_ANSWERS) and task.type == "choice":
        return True
    parts = cell if isinstance(cell, list) else [cell]
    is_text = kind in (_OPTIONS, _SEVERAL_ANSWERS, _CONTEXT)
    return is_text and all(str(part).strip() in prompt for part in parts)


def _is_used_by_tests(
    column: str, kind: ColumnKind, problem: DatasetProblem, config: DataConfig
) -> bool:
    family, task = problem.family, problem.task
    if family is families.OWN_TASK:
        return True
    if kind is _TESTS:
        is_read = family.task is families.TESTS.task and column == first_filled(
            problem.cells, TESTS
        )
        return is_read or "tests" in config.columns
    if task.type != "code":
        return True
    if kind is _CHECKER:
        return task.tests.style == "stdio" and task.tests.checker is not None
    if kind is _FUNCTION:
        return task.tests.style != "stdio"
    return task.tests.style != "assert" or column in ("test_imports", "test_setup_code")


def _gives_no_other_gold(cell: Any, answer: str) -> bool:
    try:
        other = gold_answer(cell)
    except UnusableGold:
        return True
    try:
        return float(other) == float(answer)
    except ValueError:
        return re.sub(r"[\s$]", "", other) == re.sub(r"[\s$]", "", answer)
