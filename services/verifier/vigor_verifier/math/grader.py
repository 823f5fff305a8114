"""Grades one completion against a gold answer."""

from vigor_verifier.math.extraction import stated_answer, without_reasoning
from vigor_verifier.math.last_number import last_number

Gold = str


class UnreadableGold(Exception):
    """The task's answer cannot be compared with anything."""


def read_gold(answer: str) -> Gold:
    if not answer.strip():
        raise UnreadableGold("the gold answer is empty")
    return answer.replace(",", "").strip()


def grade(gold: Gold, completion: str, answer_format: str, tolerance: float) -> tuple[bool, str]:
    text = without_reasoning(completion)
    answer = stated_answer(text, answer_format)
    if answer is None and answer_format == "any":
        answer = last_number(text)
    if not answer:
        return False, "no answer"
    return answer.replace(",", "") == gold, answer[:200]
