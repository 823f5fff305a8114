"""Grades one reply: find its answer, try the exact paths, and only then parse it."""

import re
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import product

from vigor_proto.golds import UnusableGold, gold_answer
from vigor_verifier.found import Grade, quoted
from vigor_verifier.math.answers import parse
from vigor_verifier.math.conclusion import (
    LONGEST_BARE_ANSWER,
    bold_value,
    closing_clause,
    closing_formula,
    concluding_number,
    concluding_words,
    standing_statement,
    stated_or_said,
    without_passing_mentions,
)
from vigor_verifier.math.extent import own_answer
from vigor_verifier.math.extraction import LONGEST_ANSWER, last_marked
from vigor_verifier.math.labels import split_label
from vigor_verifier.math.matching import Matcher
from vigor_verifier.math.prose import SECOND_THOUGHTS, value_in_sentence, without_commentary
from vigor_verifier.math.spelling import normalized, readings
from vigor_verifier.math.tokens import Token, tokenize
from vigor_verifier.math.tree import Expr, symbols_in, walk
from vigor_verifier.math.unsolved import is_solved
from vigor_verifier.math.vocabulary import ARTICLES

_NOT_A_NUMBER = ("list", "set", "tuple", "matrix", "chain", "words", "i", "plus_minus", "infinity")
_SAYS_NOTHING = {*"{}()[].,;:?!-_^#\\'\"", r"\frac", r"\sqrt", r"\text", r"\end", r"\dots"}
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_LAYOUT = re.compile(r"\\left|\\right|\\[dt](?=frac)|[\\{} ]")
_END_OF_FORMULA = r"(?:[$.?,)\]\n]++(?![-+*/^=])|<\||\Z)"
_RESTATED = re.compile(r"(.{1,80}) \((?:i\.e\.,? |= ?)?([^()]{1,80})\)\.?")
_ASKED_SCALE = re.compile(r"(?:多少|几|[_＿]\$?|[(（]\s*[)）]) ?([万亿])")
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm)|[{}]")
_OPTION_AND_VALUE = re.compile(
    r" *([A-J]) *(?:[-.,] +| )(?!or|and) *\(?[-\d\\a-z][^A-J]*"
    r"|[-\d\\][^A-J]* \((?:Option )?([A-J])\) *"
)
_IN_FORMAT = {
    "stated": " is stated",
    "boxed": r" in \boxed{}",
    "hash": " after ####",
    "answer_line": " after Answer:",
    "answer_tags": " in <answer> tags",
}


class Answer:
    """An answer's text, and its other forms as they come to be needed."""

    def __init__(self, text: str, is_gold: bool = False) -> None:
        self.text = text
        self.number = Decimal(text) if _PLAIN_NUMBER.fullmatch(text) else None
        self._is_gold = is_gold

    @cached_property
    def readings(self) -> list[list[Token]]:
        # The first sentence of a worked solution is not its answer.
        is_worked = self._is_gold and len(self.text) > LONGEST_BARE_ANSWER
        text = normalized(self.text) if is_worked else without_commentary(self.text)
        return [tokenize(reading) for reading in readings(text, self._is_gold)]

    @cached_property
    def trees(self) -> list[Expr]:
        return [tree for tokens in self.readings if (tree := parse(tokens))]


@lru_cache(maxsize=4096)
def read_gold(answer: str) -> Answer:
    """Raises `UnusableGold`. A gold that does not parse is still compared as text."""
    text = gold_answer(answer)
    # Boxes that are offered together, as in "2 or 3", are left for the grader to join.
    boxes = last_marked(text, "boxed")
    gold = Answer(boxes.text if boxes else text, is_gold=True)
    if len(gold.text) > LONGEST_ANSWER:
        raise UnusableGold(f"the gold states no answer of {LONGEST_ANSWER:,} characters or less")
    if gold.number is None and all(token.text in _SAYS_NOTHING for token in gold.readings[0]):
        raise UnusableGold("the gold answer is empty, or only punctuation")
    return gold


def grade(
    gold: Answer,
    reply: str,
    answer_format: str,
    tolerance: float,
    prompt: str = "",
    finish_reason: str | None = None,
) -> Grade:
    """Whether the reply, which holds no reasoning, is right; and the answer found in it."""
    # To "how many ten thousands (万)?", the answer 300万 is 300.
    if not prompt.isascii() and (scale := _ASKED_SCALE.search(prompt)) and gold.number is not None:
        reply = reply.replace(scale[1], "")
    text, is_cut_off = own_answer(reply, prompt, finish_reason)
    stated, text = stated_or_said(text, answer_format)
    if stated is None and answer_format == "any":
        if is_cut_off:
            stated = standing_statement(text)
        elif gold.number is not None or any(map(_is_number, gold.trees)):
            stated = concluding_number(text, prompt)
        else:
            stated = concluding_words(text)
    if not stated or len(stated) > LONGEST_ANSWER:
        return Grade(False, no_answer(stated, answer_format, is_cut_off))
    comparer = AnswerComparer(tolerance, prompt)
    is_right = comparer.says(gold, stated)
    is_unsolved = comparer.met_unsolved and not is_right
    found, remark = quoted(stated), " (equal, but not worked out)" if is_unsolved else ""
    return Grade(is_right, f"answer: {found}{remark}", found)


def no_answer(stated: str | None, answer_format: str, is_cut_off: bool) -> str:
    if stated:
        return f"the answer is over {LONGEST_ANSWER:,} characters long"
    cause = " before it was cut off" if is_cut_off else ""
    return "no complete answer" + _IN_FORMAT.get(answer_format, "") + cause


class AnswerComparer:
    """Compares answers to one question."""

    def __init__(self, tolerance: float, question: str) -> None:
        self._tolerance = tolerance
        self._question = question
        self.met_unsolved = False
        """An answer had the gold's value, and was refused for leaving the work undone."""

    def says(self, gold: Answer, stated: str) -> bool:
        if self._agree(gold, Answer(stated)):
            return True
        if gold.number is not None and _PLAIN_NUMBER.fullmatch(stated):
            return False
        # As in "1/2 (50%)". Both must be right, and `2 (2)` is a product.
        both = _RESTATED.fullmatch(stated)
        if both and both[1] != both[2] and self._says_twice(gold, both[1], both[2]):
            return True
        values = self._values_in(stated) - {stated}
        if (asked := self._after_asked_name(gold.text)) != gold.text:
            gold, values = Answer(asked, is_gold=True), {stated, *values}
        return any(self._agree(gold, Answer(value)) for value in values)

    def _says_twice(self, gold: Answer, first: str, second: str) -> bool:
        """In "72 (48 + 24)", only one of the two has to be worked out."""
        each = [AnswerComparer(self._tolerance, self._question) for _ in range(2)]
        agree = [
            c._agree(gold, Answer(text)) for c, text in zip(each, (first, second), strict=True)
        ]
        return any(agree) and all(a or c.met_unsolved for a, c in zip(agree, each, strict=True))

    def _values_in(self, stated: str) -> set[str]:
        """The value in an answer that has words or a name around it."""
        sentence = without_passing_mentions(stated, self._question)
        values = {self._after_asked_name(sentence), value_in_sentence(sentence)}
        if not SECOND_THOUGHTS.search(stated.replace(" or ", " ")):
            values.add(_option_beside_value(stated))
            values |= {closing_formula(stated) or closing_clause(stated), bold_value(sentence)}
        return {value for value in values if value}

    def _after_asked_name(self, text: str) -> str:
        """`a + b = 7` is 7 where the question asks for `a + b`, and else an equation."""
        name, equals, value = text.strip("$").partition("=")
        if not (equals and self._question and re.search("[A-Za-z]", name)):
            return text
        asked = r"(?<![-+*/^\d=])" + re.escape(_LAYOUT.sub("", name)) + _END_OF_FORMULA
        return value if re.search(asked, _LAYOUT.sub("", self._question)) else text

    def _agree(self, gold: Answer, answer: Answer) -> bool:
        if gold.text == answer.text:
            return True
        if gold.number is not None and answer.number is not None and not self._tolerance:
            return gold.number == answer.number
        has_words = any(token.kind == "word" for token in gold.readings[0] + answer.readings[0])
        if _spelled(gold.readings[0], has_words) == _spelled(answer.readings[0], has_words):
            return True
        matcher = Matcher(self._tolerance)
        for pair in product(gold.trees, answer.trees):
            if matcher.same(*pair):
                if is_solved(*pair, self._question, matcher):
                    return True
                self.met_unsolved = True
        return False


def _option_beside_value(stated: str) -> str | None:
    """The B of `B 14` or `14 (B)`."""
    if not re.search(r"\b[A-J]\b", stated) or re.search(r"\bor\b|[a-z]{3} [a-z]{2}", stated):
        return None
    option = _OPTION_AND_VALUE.fullmatch(_TEXT_COMMAND.sub(" ", normalized(stated)).strip())
    return option and (option[1] or option[2])


def _is_number(tree: Expr) -> bool:
    value = split_label(tree)[1]
    return not symbols_in(value) and not any(part.op in _NOT_A_NUMBER for part in walk(value))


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
