"""The test formats of public code datasets, turned into the verifier's three styles."""

import ast
import base64
import binascii
import io
import json
import pickle
import re
import warnings
import zlib
from typing import Any, NoReturn

from vigor_trainer.data.rows import UnusableRow, parse_json, structured, table

MAX_UNPACKED_BYTES = 512 * 2**20
Tests = dict[str, Any]

# LeetCode's starter code uses these names without importing them.
USUAL_IMPORTS = """\
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from typing import *
from builtins import pow
from collections import Counter, OrderedDict
"""
DEFINES_CHECK = re.compile(r"(?m)^def check\(")
_CHECKS_SOMETHING = re.compile(r"\bassert|\braises?\b")
_SOURCE = re.compile(r"\bassert[ (A-Z]|\bdef \w+\(")
# Parsing every suite would take longer than all the rest of loading.
_MAY_BE_ANOTHER_LANGUAGE = re.compile(r";|\) \{")
_METHOD = re.compile(r"def ([A-Za-z]\w*)\(")
_TESTS_AS_TEXT = re.compile(
    r"""\s*(\[\s*)?\{.*["'](inputs?|input_output|assert_case|cases|functional|pytest|test_code)"""
    r"""["']\s*:|\s*(\[\s*["'])?assert\b""",
    re.DOTALL,
)


def code_task(tests: Tests, prefix: str = "") -> dict[str, Any]:
    if not tests.get("cases"):
        raise UnusableRow("no tests")
    imports = USUAL_IMPORTS if tests["style"] == "call" else ""
    return {"type": "code", "tests": tests, "prefix": prefix or imports}


def looks_like_tests(cell: Any) -> bool:
    match cell:
        case str():
            return bool(_TESTS_AS_TEXT.match(cell))
        case dict():
            return looks_like_tests(json.dumps(dict.fromkeys(table(cell))))
        case [first, *_]:
            return looks_like_tests(first)
    return False


def read_tests(cell: Any, function: str | None = None, starter_code: str = "") -> Tests:
    """Recognises the format by its shape."""
    found = unpack(cell)
    if isinstance(found, dict):
        found = table(found)
    match found:
        case str(source) | {"functional": str(source)} | {"pytest": str(source)}:
            return source_tests([source])
        case {"style": _}:
            return dict(found)
        case {"input_output": inner} | {"test_cases": inner} | {"unit_tests": inner}:
            return read_tests(inner, found.get("fn_name") or function, starter_code)
        case {"test_code": str(source), "entry_point": str(entry_point)}:
            return check_tests(source, entry_point)
        case {"assert_case": list(cases)} | {"functional": list(cases)}:
            return source_tests(cases)
        case (
            {"inputs": list(inputs), "outputs": list(outputs)}
            | {"input": list(inputs), "output": list(outputs)}
            | {"stdin": list(inputs), "stdout": list(outputs)}
        ):
            if len(inputs) != len(outputs):
                raise UnusableRow(f"{len(inputs)} test inputs for {len(outputs)} outputs")
            return _pairs(inputs, outputs, found.get("fn_name") or function, starter_code)
        case [str(), *_]:
            return source_tests(found)
        case [{"input": {"stdin": _}}, *_]:
            inputs = [case["input"]["stdin"] for case in found]
            return _pairs(inputs, [case["output"]["stdout"] for case in found], None, "")
        case [{"input": _, "output": _} as first, *_]:
            inputs, outputs = ([case[key] for case in found] for key in ("input", "output"))
            return _pairs(inputs, outputs, _called(first, function, starter_code), starter_code)
        case [{"input": _, "expected_output": _}, *_]:
            renamed = [case | {"output": case["expected_output"]} for case in found]
            return read_tests(renamed, function, starter_code)
        case []:
            raise UnusableRow("no tests")
    raise UnusableRow("no tests in a known format")


def source_tests(cases: list[str], setup: str = "") -> Tests:
    """Each case is an assert, a script of asserts, or a pytest or unittest suite."""
    if not any(map(_CHECKS_SOMETHING.search, [setup, *cases])):
        raise UnusableRow("tests that assert nothing")
    if any(DEFINES_CHECK.search(case) and case.count("check(") == 1 for case in cases):
        raise UnusableRow("tests that define `check`, and no entry_point to call it with")
    if cases and _MAY_BE_ANOTHER_LANGUAGE.search(cases[0]) and not _is_python(cases[0]):
        raise UnusableRow("assert-style tests that are not Python")
    return {"style": "assert", "setup": setup, "cases": cases}


def _is_python(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def check_tests(source: str, entry_point: str | None) -> Tests:
    """HumanEval's form, whose source only defines `check(candidate)`."""
    if not (entry_point and DEFINES_CHECK.search(source)):
        return source_tests([source])
    return {"style": "assert", "setup": source, "cases": [f"check({entry_point})"]}


def _called(case: dict[str, Any], function: str | None, starter_code: str) -> str | None:
    """The function that a case calls, or None if it feeds standard input."""
    kind = case.get("testtype") or case.get("type")
    if kind in ("stdin", "stdin_stdout"):
        return None
    function = case.get("fn_name") or table(case.get("metadata")).get("func_name") or function
    if function or kind not in ("functional", "function_call"):
        return function
    if len(methods := _METHOD.findall(starter_code)) != 1:
        raise UnusableRow("tests that call a function, and do not name it")
    return str(methods[0])


def unpack(cell: Any) -> Any:
    """Python source, or a list or table from JSON text or LiveCodeBench's base64(zlib(pickle))."""
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return []
    if cell.lstrip().startswith(("[", "{")):
        return structured(cell)
    if " " in cell and _SOURCE.search(cell):
        return cell
    try:
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(cell), MAX_UNPACKED_BYTES)
        if inflater.unconsumed_tail:
            raise UnusableRow("tests that unpack to more than 512 MB")
        return structured(_DataOnlyUnpickler(io.BytesIO(pickled)).load())
    except (binascii.Error, zlib.error, pickle.UnpicklingError, EOFError, MemoryError):
        raise UnusableRow("tests that are not Python, JSON or packed JSON") from None


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnusableRow("pickled tests that name code to run")


def _pairs(inputs: list[Any], outputs: list[Any], function: str | None, starter_code: str) -> Tests:
    if not function:
        if "class Solution" in starter_code:
            raise UnusableRow("tests that call a function, and do not name it")
        cases = [
            {"input": _stream(given), "output": _stream(wanted)}
            for given, wanted in zip(inputs, outputs, strict=True)
        ]
        return {"style": "stdio", "cases": cases}
    if all(isinstance(given, str) for given in inputs):
        # LiveCodeBench: one JSON value a line for each argument, and the result as JSON.
        inputs = [[parse_json(line) for line in given.split("\n") if line] for given in inputs]
        outputs = [parse_json(wanted) for wanted in outputs]
    elif "class Solution" not in starter_code and all(_is_wrapped(out) for out in outputs):
        # APPS wraps each result of a plain function in a list, but not those of a `Solution`.
        outputs = [wanted for (wanted,) in outputs]
    calls = [{"args": args, "expected": out} for args, out in zip(inputs, outputs, strict=True)]
    return {"style": "call", "function": function, "cases": calls}


def _is_wrapped(output: Any) -> bool:
    return isinstance(output, list) and len(output) == 1


def _stream(value: Any) -> str:
    """Some APPS problems give a stream as a list of its lines."""
    lines = value if isinstance(value, list) else [value]
    if any(line is None or isinstance(line, list | dict) for line in lines):
        raise UnusableRow("tests whose inputs are not text, and which name no function to call")
    return "\n".join(map(str, lines))
