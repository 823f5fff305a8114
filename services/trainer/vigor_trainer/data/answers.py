"""The gold answer in a cell, which may hold a bare answer or a worked solution."""

import math
import re
from decimal import Decimal
from typing import Any

from vigor_trainer.data.rows import UnusableRow

_LONGEST_BARE_SOLUTION = 200
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|#+)")


def gold_answer(cell: Any, may_be_worked: bool = False) -> str:
    text = _as_text(cell).strip()
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise UnusableRow("a spreadsheet's error in place of the answer")
    if "####" in text:
        text = text.rpartition("####")[2].strip().partition("\n")[0]
        text = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    elif (boxed := _boxed(text)) is not None:
        text = boxed
    elif may_be_worked and len(text) > _LONGEST_BARE_SOLUTION:
        raise UnusableRow("a worked solution with no \\boxed answer")
    if not text.strip():
        raise UnusableRow("no answer")
    return text.strip()


def _as_text(cell: Any) -> str:
    match cell:
        case None:
            return ""
        case float() if not math.isfinite(cell):
            return ""
        case float():
            return format(Decimal(repr(cell)).normalize(), "f")
        case str() | int() | Decimal():
            return str(cell)
        case [only]:
            return _as_text(only)
    raise UnusableRow("an answer that is not text or a number")


def _boxed(text: str) -> str | None:
    """What the one box holds. Of several, all are kept: the verifier knows which go together."""
    openings = list(_BOX.finditer(text))
    if not openings:
        return None
    start, depth = openings[-1].end(), 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()] if len(openings) == 1 else text[: brace.end()]
    raise UnusableRow("a \\boxed answer that is never closed")
