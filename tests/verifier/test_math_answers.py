"""Model-labelled answers, in a table with a line for each gold."""

from pathlib import Path

import pytest

from tests.support.math_sets import boxed
from vigor_verifier.math.grader import grade, read_gold

TABLE = Path(__file__).parents[1] / "fixtures/math_answers.txt"


def rows():
    for line in TABLE.read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            gold, _, answers = line.partition(" => ")
            right, _, wrong = answers.partition("✗")
            yield pytest.param(gold, right, wrong, id=gold)


@pytest.mark.parametrize(("gold", "right", "wrong"), list(rows()))
def test_equal_answers_pass_and_others_fail(gold, right, wrong):
    misjudged = [
        (answer.strip(), expected)
        for answers, expected in ((f"{gold} ¦ {right}", True), (wrong, False))
        for answer in answers.split("¦")
        if answer.strip() and grade(read_gold(gold), boxed(answer), "any", 0)[0] != expected
    ]
    assert not misjudged
