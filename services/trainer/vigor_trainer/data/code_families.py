"""Readers for the families of code datasets. `families` has the table that names them."""

import re
from typing import Any

from vigor_trainer.data.code_tests import (
    DEFINES_CHECK,
    USUAL_IMPORTS,
    Tests,
    check_tests,
    code_task,
    read_tests,
    source_tests,
    unpack,
)
from vigor_trainer.data.family import BareQuestion, RowPrompt, TaskFields, as_question, usual_prompt
from vigor_trainer.data.rows import Cells, UnusableRow, first_filled, structured, table

TESTS = ("tests", "input_output", "test", "test_cases", "unit_tests")


def usual_tests(cells: Cells) -> TaskFields:
    function = table(cells.get("metadata")).get("func_name")
    function = function or cells.get("fn_name") or cells.get("func_name")
    given, starter_code = unpack(cells[first_filled(cells, TESTS) or ""]), cells.get("starter_code")
    if isinstance(given, str):
        tests = check_tests(given, cells.get("entry_point"))
    else:
        tests = read_tests(given, function, starter_code or "")
    is_inferred = "style" not in table(given)
    if is_inferred and tests["style"] == "stdio" and _only_defines(starter_code or ""):
        raise UnusableRow("starter code that defines a function, and tests that do not name it")
    if tests["style"] == "stdio" and DEFINES_CHECK.search(str(cells.get("checker"))):
        tests["checker"] = cells["checker"]
    return code_task(_with_setup(tests, cells))


def _only_defines(starter_code: str) -> bool:
    return "def " in starter_code and not re.search(r"\binput\(|stdin|\bmain\(", starter_code)


def _with_setup(tests: Tests, cells: Cells) -> Tests:
    if tests["style"] != "assert":
        return tests
    imports = cells.get("test_imports") or []
    is_source = isinstance(imports, str) and not imports.startswith("[")
    lines = [imports] if is_source else structured(imports)
    setup = [*lines, cells.get("test_setup_code"), tests.get("setup")]
    return tests | {"setup": "\n".join(filter(None, setup))}


def tests_as_gold(gold: Any, cells: Cells) -> TaskFields:
    """verl's `ground_truth`. The starter code, if there is one, is somewhere in the prompt."""
    gold = unpack(gold)
    tests, given = table(gold), table(cells.get("extra_info"))
    prefix = tests.get("import_prefix") or given.get("prefix") or ""
    if not prefix and tests.keys() & {"functional", "assert_case"}:
        prefix = USUAL_IMPORTS
    return code_task(read_tests(gold, None, str(cells.get("prompt"))), prefix)


def humaneval(cells: Cells) -> TaskFields:
    """The program continues `prompt`, which in LeetCodeDataset holds imports and node classes."""
    prefix = cells.get("prompt")
    tests = check_tests(cells["test"], cells.get("entry_point"))
    return code_task(tests, prefix if isinstance(prefix, str) else "")


def humaneval_solution(cells: Cells) -> str | None:
    body = cells.get("canonical_solution")
    return body and f"{cells.get('prompt') or ''}{body}"


def leetcode_prompt(cells: Cells) -> RowPrompt | None:
    name = first_filled(cells, ("query", "problem_description"))
    return BareQuestion(cells[name], cells.get("starter_code") or "") if name else None


def bigcodebench(cells: Cells) -> TaskFields:
    return code_task(source_tests([cells["test"]]), f"{cells['code_prompt'].rstrip()}\n    pass\n")


def bigcodebench_solution(cells: Cells) -> str | None:
    body = cells.get("canonical_solution")
    return body and cells["code_prompt"] + body


def mbpp(cells: Cells) -> TaskFields:
    """MBPP+ adds `test`, a far larger suite. The first of `test_list` goes into the prompt."""
    tests = _with_setup(read_tests(cells["test_list"]), cells)
    if tests["style"] == "assert" and cells.get("test"):
        tests["cases"] = [*tests["cases"], cells["test"]]
    return code_task(tests)


def mbpp_prompt(cells: Cells) -> RowPrompt | None:
    is_sanitized = "test_imports" in cells or "code" in cells
    return as_question(cells) if is_sanitized else usual_prompt(cells)


def livecodebench(cells: Cells) -> TaskFields:
    cases = unpack(cells["public_test_cases"]) + unpack(cells.get("private_test_cases") or [])
    function = table(cells.get("metadata")).get("func_name")
    return code_task(read_tests(cases, function, cells.get("starter_code") or ""))


def kodcode_prompt(cells: Cells) -> RowPrompt | None:
    """Its questions do not name the functions that its tests import."""
    functions = structured(cells["test_info"] or [])
    declared = "\n".join(filter(None, (f.get("function_declaration") for f in functions)))
    return BareQuestion(cells["question"], declared) if cells["question"] else None


def language_named(name: Any) -> str | None:
    """The task's `language`, if the name is that of one."""
    name = str(name).lower()
    return "python" if name.startswith("py") else "cpp" if name.startswith(("cpp", "c++")) else None


def in_language(task: TaskFields, name: Any) -> TaskFields:
    if name and not language_named(name):
        raise UnusableRow(f"a problem in {str(name)[:20]}, and only Python and C++ are judged")
    return task | {"language": language_named(name)} if name else task
