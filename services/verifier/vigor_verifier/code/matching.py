"""Whether what a program printed or returned is what a test expects."""

import json
import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

# The slack keeps a difference of exactly one millionth inside, whatever binary rounding does.
_TOLERANCE = 1e-6 * (1 + 1e-6)
_DECIMAL = re.compile(rb"[+-]?+(?:\d*+\.\d++(?:[eE][+-]?+\d++)?+|\d++[eE][+-]\d++)")
_NUMBER = re.compile(rb"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+")
_GAPS = re.compile(rb"(\s+)")


class Leniency(NamedTuple):
    ignore_case: bool = False
    ignore_spacing: bool = False

    def applied_to(self, output: bytes) -> bytes:
        if self.ignore_case:
            output = (
                output.decode(errors="surrogateescape").lower().encode(errors="surrogateescape")
            )
        return b"\n".join(output.split()) if self.ignore_spacing else output.rstrip()


EXACT = Leniency()


def output_matches(printed: bytes, expected: bytes, leniency: Leniency = EXACT) -> bool:
    printed, expected = leniency.applied_to(printed), leniency.applied_to(expected)
    if printed == expected:
        return True
    if printed.count(b"\n") != expected.count(b"\n"):
        return False
    lines = zip(printed.split(b"\n"), expected.split(b"\n"), strict=True)
    return all(got == want or _line_matches(got.rstrip(), want.rstrip()) for got, want in lines)


def _line_matches(printed: bytes, expected: bytes) -> bool:
    if printed == expected:
        return True
    wanted = _GAPS.split(expected)
    words = _GAPS.split(printed, maxsplit=len(wanted))
    return len(words) == len(wanted) and all(map(_word_matches, words, wanted))


def _word_matches(printed: bytes, expected: bytes) -> bool:
    if printed == expected:
        return True
    is_numeric = _DECIMAL.fullmatch(expected) and _NUMBER.fullmatch(printed)
    return bool(is_numeric) and _is_close(float(printed), float(expected))


def _is_close(value: float, expected: float) -> bool:
    return math.isfinite(expected) and abs(value - expected) <= _TOLERANCE * max(1, abs(expected))


def result_matches(returned: bytes, expected: bytes) -> bool:
    """Both are JSON, in which a tuple is a list and no object keeps an equality of its own."""
    if returned == expected:
        return True
    try:
        return _value_matches(json.loads(returned), json.loads(expected))
    except (ValueError, OverflowError, RecursionError):
        return False


def _value_matches(value: Any, expected: Any) -> bool:
    if value == expected:
        return True
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_value_matches, value, expected))
    if isinstance(value, dict) and isinstance(expected, dict):
        same_keys = value.keys() == expected.keys()
        return same_keys and all(_value_matches(value[key], expected[key]) for key in expected)
    if type(expected) is float and type(value) in (int, float):
        return _is_close(value, expected)
    # JSON may write 2.0 as 2. A relative tolerance would pass a large integer that is off by one.
    if type(expected) is int and type(value) is float:
        return abs(Fraction(value) - expected) <= _TOLERANCE
    return False
