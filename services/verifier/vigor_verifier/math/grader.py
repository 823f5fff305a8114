"""Grades one completion: find its answer, try the exact paths, and only then parse it."""

import re
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import product

from vigor_verifier.math.answers import parse
from vigor_verifier.math.extraction import LONGEST_ANSWER, stated_answer, without_reasoning
from vigor_verifier.math.labels import split_label
from vigor_verifier.math.last_number import last_number
from vigor_verifier.math.matching import Matcher
from vigor_verifier.math.prose import value_in_sentence, without_commentary, without_explanation
from vigor_verifier.math.spelling import normalized, readings
from vigor_verifier.math.tokens import Token, tokenize
from vigor_verifier.math.tree import Node, symbols_in, walk
from vigor_verifier.math.vocabulary import ARTICLES
from vigor_verifier.special_tokens import without_special_tokens

_LONGEST_BARE_ANSWER = 200
_QUOTED_CHARACTERS = 200

_MISSING_VALUES = ("nan", "NaN", "null", "NULL", "N/A", "NA", "<NA>")
_NOT_A_NUMBER = ("list", "set", "tuple", "matrix", "chain", "words", "i", "plus_minus", "infinity")
_SAYS_NOTHING = {*"{}()[].,;:?!-_^#\\'\"", r"\frac", r"\sqrt", r"\text", r"\end", r"\dots"}
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_ANSWER_IS = re.compile(
    r"(?s).*(?:\b(?<![Ii]f the )[Aa]nswer is\b|\bFinal Answer(?=\**+\n)|答案[是为：])"
    r"[*:：]*+\s*+([^\n]+)"
)
_RESTATED = re.compile(r"(.{1,80}) \((?:i\.e\.,? |= ?)?([^()]{1,80})\)\.?")
_IN_FORMAT = {
    "stated": " is stated",
    "boxed": r" in \boxed{}",
    "hash": " after ####",
    "answer_line": " after Answer:",
    "answer_tags": " in <answer> tags",
}


class UnreadableGold(Exception):
    """The task's answer cannot be compared with anything."""


class Answer:
    """An answer's text, and its other forms as they come to be needed."""

    def __init__(self, text: str, is_gold: bool = False) -> None:
        self.text = text
        self.number = Decimal(text) if _PLAIN_NUMBER.fullmatch(text) else None
        self._is_gold = is_gold

    @cached_property
    def readings(self) -> list[list[Token]]:
        # The first sentence of a worked solution is not its answer.
        is_worked = self._is_gold and len(self.text) > _LONGEST_BARE_ANSWER
        text = normalized(self.text) if is_worked else without_commentary(self.text)
        return [tokenize(reading) for reading in readings(text, self._is_gold)]

    @cached_property
    def trees(self) -> list[Node]:
        return [tree for tokens in self.readings if (tree := parse(tokens))]


@lru_cache(maxsize=4096)
def read_gold(answer: str) -> Answer:
    """A gold may be a worked solution, whose own stated answer then counts."""
    stated = stated_answer(without_reasoning(answer), "stated")
    gold = Answer((answer if stated is None else stated).strip(" \n"), is_gold=True)
    if len(gold.text) > LONGEST_ANSWER:
        raise UnreadableGold(f"the gold states no answer of {LONGEST_ANSWER:,} characters or less")
    if gold.text in _MISSING_VALUES:
        raise UnreadableGold(f"the gold answer is {gold.text}, which marks a missing value")
    if gold.number is None and not gold.trees:
        _check_text(gold)
    return gold


def _check_text(gold: Answer) -> None:
    """A gold that does not parse is still compared as text, unless it is empty or cut off."""
    if all(token.text in _SAYS_NOTHING for token in gold.readings[0]):
        raise UnreadableGold("the gold answer is empty, or only punctuation")
    braces = re.sub(r"\\.", "", gold.text)
    if braces.count("{") != braces.count("}"):
        raise UnreadableGold("the gold answer has unbalanced braces")


def grade(gold: Answer, completion: str, answer_format: str, tolerance: float) -> tuple[bool, str]:
    """Whether the completion is right, and the answer that was found in it."""
    text = without_reasoning(without_special_tokens(completion))
    stated = stated_answer(text, answer_format)
    if stated is None and answer_format == "any":
        stated = _unstated(gold, text.strip())
    if not stated:
        return False, "no complete answer" + _IN_FORMAT.get(answer_format, "")
    if len(stated) > LONGEST_ANSWER:
        return False, f"the answer is over {LONGEST_ANSWER:,} characters long"
    quoted = stated[:_QUOTED_CHARACTERS].encode(errors="replace").decode()
    is_right = _agree(gold, Answer(stated), tolerance)
    if not is_right and not _PLAIN_NUMBER.fullmatch(stated):
        is_right = _says_twice(gold, stated, tolerance) or _says_in_words(gold, stated, tolerance)
    return is_right, f"answer: {quoted}"


def _says_in_words(gold: Answer, stated: str, tolerance: float) -> bool:
    value = value_in_sentence(stated)
    return value is not None and _agree(gold, Answer(value), tolerance)


def _says_twice(gold: Answer, stated: str, tolerance: float) -> bool:
    """As in "1/2 (50%)". Both must be right, and `2 (2)` is a product."""
    both = _RESTATED.fullmatch(stated)
    if both is None or both[1] == both[2]:
        return False
    return all(_agree(gold, Answer(each), tolerance) for each in both.groups())


def _unstated(gold: Answer, text: str) -> str | None:
    """The last number; or, where the gold is no number, a lone line or a closing "answer is x"."""
    closing = _ANSWER_IS.fullmatch(text[-_LONGEST_BARE_ANSWER:])
    if gold.number is None and not any(map(_is_number, gold.trees)):
        if len(text) <= _LONGEST_BARE_ANSWER and "\n" not in text:
            return text
        if closing:
            return closing[1]
    elif closing and re.search(r"\d", said := without_explanation(closing[1])):
        return last_number(text.removesuffix(closing[1]) + said)
    return last_number(text)


def _is_number(tree: Node) -> bool:
    value = split_label(tree)[1]
    return not symbols_in(value) and not any(part.op in _NOT_A_NUMBER for part in walk(value))


def _agree(gold: Answer, answer: Answer, tolerance: float) -> bool:
    if gold.text == answer.text:
        return True
    if gold.number is not None and answer.number is not None and not tolerance:
        return gold.number == answer.number
    has_words = any(token.kind == "word" for token in gold.readings[0] + answer.readings[0])
    if _spelled(gold.readings[0], has_words) == _spelled(answer.readings[0], has_words):
        return True
    matcher = Matcher(tolerance)
    return any(matcher.same(*pair) for pair in product(gold.trees, answer.trees))


def _spelled(tokens: list[Token], as_prose: bool) -> str:
    """The text without its spacing and needless braces. Prose also loses case and articles."""
    parts = []
    for kind, text in tokens:
        if kind in ("number", "numeral") or text[0] == "\\":
            parts.append(f" {text} ")
        elif kind != "mark" and len(text) <= 3 and parts and parts[-1][-1] == " ":
            parts.append(text)  # A unit's symbol: mW is not MW.
        elif kind != "word" or text.lower() not in ARTICLES or len(tokens) == 1:
            parts.append(text.casefold() if as_prose else text)
    return re.sub(r"\{( [\d.]+ |\w)\}", r"\1", "".join(parts))
