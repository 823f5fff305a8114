"""Tokens such as `<|im_end|>`, which some stacks leave in the text that they decode."""

import re

# Only names: `0<|a|, |b|>1` is mathematics.
_TOKEN = re.compile(r"<[|｜][\w▁]{2,40}[|｜]>|<(?:/s|eos|pad|end_of_turn)>")
_REVERSED_ENDING = re.compile(r"(?:\s*+>[^<>]{2,42}<)*+")


def without_special_tokens(text: str) -> str:
    return _TOKEN.sub("", text)


def without_final_tokens(text: str) -> str:
    """For a program, which may hold one in a string."""
    ending = _REVERSED_ENDING.match(text[::-1])
    start = len(text) - (ending.end() if ending else 0)
    return text[:start] + without_special_tokens(text[start:])
