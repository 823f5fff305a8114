"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token."""

import re
from collections.abc import Iterable
from typing import Any

# A noncharacter, which Unicode sets aside for a program's internal use.
_BREAK = "\ufdd0"


class ControlTokens:
    """Text is broken inside each spelling before a template sees it, and encoded in pieces."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = tokenizer.added_tokens_decoder.values()
        source = str(tokenizer.chat_template)
        # `<|` opens the reserved tokens of many models, some of which are not flagged as special.
        special = {t.content for t in added if t.special or t.content.startswith(("<|", "<｜"))}
        markup = {t.content for t in added if t.content.strip() and t.content in source}
        self._special = _first_characters(special)
        self._any = _first_characters(special | markup)

    def as_text(self, value: Any, *, keep_markup: bool = False) -> Any:
        """Breaks the spellings in all strings of a JSON value.

        Markup is what the template writes without being special, such as `<think>`.
        """
        if isinstance(value, str):
            return (self._special if keep_markup else self._any).sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, list):
            return [self.as_text(item, keep_markup=keep_markup) for item in value]
        if isinstance(value, dict):
            pairs = self.as_text([list(pair) for pair in value.items()], keep_markup=keep_markup)
            return dict(pairs)
        return value

    def encode(self, text: str) -> list[int]:
        pieces = (self._backend.encode(p, add_special_tokens=False) for p in text.split(_BREAK))
        return [token for piece in pieces for token in piece.ids]


def _first_characters(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    rests: dict[str, list[str]] = {}
    for spelling in sorted(spellings):
        if len(spelling) > 1:
            rests.setdefault(re.escape(spelling[0]), []).append(re.escape(spelling[1:]))
    choices = (f"{first}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile("|".join(choices) or "(?!)")
