"""Fits texts into a number of characters, by cutting the middle out of the longest."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

T = TypeVar("T")

GAP = "\n[… left out …]\n"
_SHORTEST = 80
"""A text of this length is never cut, so short names and answers stay whole."""
_TEXT_KEYS = {"prompt", "question", "completion", "detail", "answer", "context", "reply", "text"}


def shortened(value: T, characters: int) -> T:
    """A copy of JSON data, whose texts have about that many characters in all.

    Short texts stay whole, and the long ones get equal shares of what is left. An object with a
    text that was cut, at any depth, gains `"shortened": true`.
    """
    lengths: list[int] = []

    def measure(text: str) -> str:
        lengths.append(len(text))
        return text

    _with_texts(value, measure)
    for place, length in enumerate(sorted(lengths)):
        share = max(_SHORTEST, characters // (len(lengths) - place))
        if length > share:
            return cast(T, _with_texts(value, partial(_ends, most=share)))
        characters -= length
    return value


def _ends(text: str, most: int) -> str:
    """Keeps the end too, since that is where an answer stands."""
    half = (most - len(GAP)) // 2
    return text if len(text) <= most else text[:half] + GAP + text[-half:]


def _with_texts(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    if isinstance(value, str):
        return change(value) if key in _TEXT_KEYS else value
    if isinstance(value, list):
        return [_with_texts(each, change, key) for each in value]
    if isinstance(value, dict):
        changed = {name: _with_texts(each, change, name) for name, each in value.items()}
        return value if changed == value else changed | {"shortened": True}
    return value
