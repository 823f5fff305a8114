"""Finds the answer in a reply, and holds back those that a scorer would misjudge."""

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
}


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
    if pattern and not pattern.fullmatch(answer):
        return f"the answer is not {form}"
    # Its scorer lets each number be off by 1.
    if task.dataset == "number_sorting" and _numbers(answer) != _numbers(task.entry.get("answer")):
        return "the answer does not hold the numbers of the question"
    return None


def _numbers(text: object) -> Counter[float]:
    return Counter(map(float, re.findall(_NUMBER, str(text))))
