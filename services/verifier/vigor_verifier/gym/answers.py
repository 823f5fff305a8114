"""Finds the answer in a reply, and guards against the answers that a scorer would misjudge."""

import re
from collections import Counter

from vigor_proto.golds import UnusableGold, gold_answer, states_answer
from vigor_proto.tasks import GymTask

LONGEST_ANSWER = 100_000

_NUMBER = r"-?\d++(?:\.\d++)?+"
_FUNCTION = r"(?:a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs)\b"
# SymPy evaluates an answer as Python, and would also do the task: `integrate(x**2, x)`.
_FORMULA = (
    re.compile(rf"(?a)(?:[-+*/()\s]|\d++(?:\.\d++)?+|{_FUNCTION}|[A-Za-z]\b)++"),
    "a formula of numbers, variables and elementary functions",
)
_FORMS = {
    "countdown": (
        re.compile(r"(?a)(?:[-+()\d\s]|[*/](?![*/]))++"),
        "an expression of whole numbers and + - * /",
    ),
    "intermediate_integration": _FORMULA,
    "simple_integration": _FORMULA,
    "polynomial_multiplication": _FORMULA,
    # Its scorer gives 1 to `nan`.
    "complex_arithmetic": (re.compile(r"(?i)[-+.\d\seij]++"), "a complex number"),
    # Its scorer reads the first digits, and drops their sign.
    "gsm_symbolic": (re.compile(r"[^-\d]*+\d++(?:\.\d++)?+\D*+"), "one number, without commas"),
    # The scorers of the rest pass over whatever they cannot read.
    "advanced_geometry": (re.compile(rf"(?:\D*+{_NUMBER}){{1,2}}\D*+"), "one number or one point"),
    "kakurasu": (re.compile(r"(?:[^-\d]|[01])++"), "a grid of 0 and 1"),
    "polynomial_equations": (re.compile(r"[-+.\d\se,]++"), "a list of decimal numbers"),
    "time_intervals": (
        re.compile(r"\d++(?: days?)?|(?:\d++ days, *+)?\d++:\d++(?::\d++(?:\.\d{3})?)?"),
        "a duration",
    ),
}
# These have one right answer. Their scorers stop reading at its length, or let a number be off.
_SAME_LETTERS = ("figlet_font", "letter_jumble", "spell_backward", "word_sorting")
_SAME_NUMBERS = ("fraction_simplification", "game_of_life", "number_sorting")
# The candidates of `number_format` have three decimals, and its scorer allows an error of 0.01.
_HALF_A_DECIMAL = 0.0005


def answer_in(reply: str, is_cut_off: bool) -> str:
    """What the last `<answer>` tags hold, as the library asks; else another marker, or all."""
    before, closing, _ = reply.rpartition("</answer>")
    if closing and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    if is_cut_off:
        return ""
    try:
        is_marked = len(reply) <= LONGEST_ANSWER and states_answer(reply)
        return gold_answer(reply) if is_marked else reply.strip()
    except UnusableGold:
        return reply.strip()


def why_not_scored(task: GymTask, answer: str) -> str | None:
    if not answer:
        return "the reply has no answer"
    if len(answer) > LONGEST_ANSWER:
        return f"the answer is over {LONGEST_ANSWER:,} characters long"
    pattern, form = _FORMS.get(task.dataset, (None, None))
    if pattern and answer != task.entry.get("answer") and not pattern.fullmatch(answer):
        return f"the answer is not {form}"
    return None


def is_wrongly_accepted(task: GymTask, answer: str) -> bool:
    """For an answer to which the scorer gave 1."""
    gold = str(task.entry.get("answer"))
    if task.dataset in _SAME_LETTERS:
        return _letters(answer) != _letters(gold)
    if task.dataset in _SAME_NUMBERS:
        return _numbers(answer) != _numbers(gold)
    if task.dataset == "number_format":
        return abs(float(answer.replace(",", "")) - float(gold.replace(",", ""))) > _HALF_A_DECIMAL
    return False


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text.lower())


def _numbers(text: str) -> Counter[float]:
    return Counter(map(float, re.findall(_NUMBER, text)))
