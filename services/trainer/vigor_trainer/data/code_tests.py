"""The test formats of public code datasets, turned into the verifier's three styles."""

import base64
import binascii
import io
import pickle
import zlib
from typing import Any, NoReturn

from vigor_trainer.data.rows import UnusableRow, parse_json, structured

MAX_UNPACKED_BYTES = 512 * 2**20
Tests = dict[str, Any]

# LeetCode's starter code uses these names without importing them.
_USUAL_IMPORTS = """\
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


def code_task(tests: Tests, prefix: str = "") -> dict[str, Any]:
    if not tests.get("cases"):
        raise UnusableRow("no tests")
    imports = _USUAL_IMPORTS if tests["style"] == "call" else ""
    return {"type": "code", "tests": tests, "prefix": prefix or imports}


def read_tests(cell: Any, function: str | None = None, starter_code: str = "") -> Tests:
    """Recognises the format by its shape."""
    found = unpack(cell)
    match found:
        case {"style": _}:
            return dict(found)
        case {"input_output": inner}:
            return read_tests(inner, function, starter_code)
        case {"assert_case": list(cases)}:
            return {"style": "assert", "cases": cases}
        case {"inputs": list(inputs), "outputs": list(outputs)}:
            if len(inputs) != len(outputs):
                raise UnusableRow(f"{len(inputs)} test inputs for {len(outputs)} outputs")
            return _pairs(inputs, outputs, found.get("fn_name") or function, starter_code)
        case [str(), *_]:
            return {"style": "assert", "cases": found}
        case [{"input": {"stdin": _}}, *_]:
            inputs = [case["input"]["stdin"] for case in found]
            return _pairs(inputs, [case["output"]["stdout"] for case in found], None, "")
        case [{"input": _, "output": _}, *_]:
            inputs = [case["input"] for case in found]
            return _pairs(inputs, [case["output"] for case in found], function, starter_code)
    raise UnusableRow("no tests in a known format")


def unpack(cell: Any) -> Any:
    """A list or table, from JSON text or from LiveCodeBench's base64(zlib(pickle))."""
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return []
    if cell.lstrip().startswith(("[", "{")):
        return structured(cell)
    try:
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(cell), MAX_UNPACKED_BYTES)
        if inflater.unconsumed_tail:
            raise UnusableRow("tests that unpack to more than 512 MB")
        return structured(_PlainData(io.BytesIO(pickled)).load())
    except (binascii.Error, zlib.error, pickle.UnpicklingError, EOFError, MemoryError):
        raise UnusableRow("tests that are neither JSON nor packed JSON") from None


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnusableRow("pickled tests that name code to run")


def _pairs(inputs: list[Any], outputs: list[Any], function: str | None, starter_code: str) -> Tests:
    if not function:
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
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
