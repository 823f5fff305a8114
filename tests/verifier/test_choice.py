"""Model-labelled replies to multiple-choice questions."""

import pytest

from vigor_verifier.choice import grade_choice, read_choices

GASES = ["Oxygen", "Argon", "Carbon dioxide", "Carbon monoxide"]
NUMBERS = ["1", "2", r"$\frac{1}{2}$", "14", r"$2\sqrt{3}$"]
STATEMENTS = ["I only", "I and II", "Both A and B", "None of the above", "It is not known."]
TEN = [f"{n} m/s" for n in range(10, 110, 10)]


def chosen(options, reply, answer_format="any", **setting):
    """The letters for which the reply would be paid."""
    letters = "ABCDEFGHIJ"[: len(options)]
    graded = (
        grade_choice(read_choices(options, k), reply, answer_format, **setting) for k in letters
    )
    return "".join(letter for letter, each in zip(letters, graded, strict=True) if each.is_right)


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b",
        " (B)\n",
        "**B**",
        "B.",
        "B. Argon",
        "B) argon",
        "B - Argon",
        "B (Argon)",
        "Argon",
        "Argon (B)",
        "It is argon.",
        "Option B",
        "B, because oxygen or carbon dioxide would react.",
        "B. Argon is a noble gas, unlike oxygen.",
        "B\n\nOxygen reacts, and so does C.",
        "**B. Argon**\n\nExplanation:\nA. Oxygen reacts.\nC. Carbon dioxide is a compound.",
        "Answer: B",
        "ANSWER: $B$",
        "Answer: (b)",
        "Answer: Argon",
        "**Answer:** B. Argon",
        "Answer: B, not A",
        "Answer: B. A is wrong because oxygen reacts.",
        "Answer: B\nExplanation: A or C would react.",
        "Answer: B is correct.",
        "Answer: A\nWait, oxygen reacts.\nAnswer: B",
        "Answer: A\nActually, I misread it. The answer is B.",
        "A reacts.\n#### B",
        "\\boxed{B}",
        "\\boxed{\\text{B}}",
        "\\boxed{\\textbf{(B) }\\text{Argon}}",
        "\\boxed{\\text{argon}}",
        "<answer>B</answer>",
        '{"answer": "B"}',
        "Oxygen reacts, so the answer is (B).",
        "The answer is B because A reacts.",
        "The correct answer is:\n\n**B. Argon**\n\nOxygen, option A, is not inert.",
        "The best answer is B.",
        "A reacts.\n\nSo the correct option is B.",
        "A is wrong. C is wrong too. I would choose B.",
        "A is incorrect. Option B is correct. C is incorrect.",
        "A noble gas does not react.\nTherefore, argon is the correct answer.",
        "A noble gas does not react.\nSo it must be argon.",
        "Oxygen reacts. So B.",
        "Only one is inert:\n\nB. Argon",
        "A. Oxygen: reacts\nB. Argon: inert\nC. Carbon dioxide: no\n\nThus, option B fits.",
        "I think it is B.",
        "氩是惰性气体，故选B。",
        "答案：B",
        "Answer: B\n\nQuestion: Which gas do we breathe?\nAnswer: A",
    ],
)
def test_ways_to_choose(reply):
    assert chosen(GASES, reply) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I do not know.",
        "A gas that is inert.",
        "Carbon",
        "E",
        "AB",
        "A B C D",
        "A. Oxygen\nB. Argon\nC. Carbon dioxide\nD. Carbon monoxide",
        "A. Oxygen B. Argon",
        "Answer: A or B",
        "Answer: B, C",
        "Answer: B and C",
        "Answer: B/C",
        "Answer: (B)(C)",
        "Answer: B (or C)",
        "Answer: B or oxygen",
        "Answer: Argon, Oxygen",
        "Answer:\n- B\n- C",
        "Answer: B. Or maybe C.",
        "Answer: B. It could also be A.",
        "Answer: B. No, that is wrong.",
        "Answer: B. Oxygen",
        "Answer: (A) Argon",
        "Answer: Argon (C)",
        "Answer: not B",
        "Answer: B is wrong",
        "Answer: anything but B",
        "\\boxed{B} or \\boxed{C}",
        "\\boxed{B} or C",
        "\\boxed{\\text{(B) Oxygen}}",
        "The answer is either A or B.",
        "The answer is not B.",
        "A is correct. B is also correct.",
        "Is it B?",
        "We can rule out B.",
        "Option B is incorrect.",
    ],
)
def test_hedges_and_contradictions_choose_nothing(reply):
    assert chosen(GASES, reply) == ""


@pytest.mark.parametrize(
    ("options", "reply", "letter"),
    [
        (NUMBERS, "Answer: 2", "B"),
        (NUMBERS, "Answer: 1/2", "C"),
        (NUMBERS, "\\boxed{0.5}", "C"),
        (NUMBERS, "\\boxed{\\sqrt{12}}", "E"),
        (NUMBERS, "\\boxed{\\textbf{(C)}\\ \\frac12}", "C"),
        (NUMBERS, "Answer: C. 0.5", "C"),
        (NUMBERS, "Answer: D) 14 apples", "D"),
        (NUMBERS, "Answer: D, because 2 * 7 = 14", "D"),
        (NUMBERS, "Answer: D. It takes 2 steps.", "D"),
        (NUMBERS, "Answer: 14 (D)", "D"),
        (NUMBERS, "2 * 7 = 14, so she has 14 apples.", "D"),
        (NUMBERS, "\\boxed{14}, so the answer is (D).", "D"),
        (NUMBERS, "Answer: D. 2", ""),
        (NUMBERS, "Answer: D. 15", ""),
        (NUMBERS, "Answer: 2 (D)", ""),
        (NUMBERS, "\\boxed{\\text{(A) } 14}", ""),
        (NUMBERS, "Answer: 1 or 2", ""),
        (NUMBERS, "Answer: 1, 2, 14", ""),
        (NUMBERS, "Answer: 7 + 7", ""),
        (NUMBERS, "Answer: 3", ""),
        (STATEMENTS, "Answer: B. I and II", "B"),
        (STATEMENTS, "Answer: I and II", "B"),
        (STATEMENTS, "Answer: C. Both A and B", "C"),
        (STATEMENTS, "Answer: Both A and B", "C"),
        (STATEMENTS, "Answer: none of the above", "D"),
        (STATEMENTS, "Answer: E) It is not known.", "E"),
        (STATEMENTS, "Answer: A. I and II", ""),
        (TEN, "The answer is (I).", "I"),
        (TEN, "I think the answer is J", "J"),
        (TEN, "Answer: I", "I"),
        (TEN, "Answer: 30 m/s", "C"),
        (TEN, "Answer: 30", "C"),
        (TEN, "Answer: 30 km/h", ""),
        (TEN, "I cannot tell.", ""),
        (["O", "A", "B", "AB"], "Answer: B", "B"),
        (["O", "A", "B", "AB"], "Answer: C. B", "C"),
        (["O", "A", "B", "AB"], "Answer: AB", "D"),
        (["Vitamin C", "Vitamin A", "Iron"], "Answer: B. Vitamin A", "B"),
        (["Vitamin C", "Vitamin A", "Iron"], "It is vitamin C.", "A"),
        (["Yes", "No"], "No.", "B"),
        (["Yes", "No"], "Answer: A. Yes, there is no doubt", "A"),
        (["True, False", "False, True"], "Answer: B. False, True", "B"),
        (["x + 1", "x - 1"], "Answer: 1 + x", "A"),
        (["x + 1", "x - 1"], "Answer: A. x - 1", ""),
        (["Paris", "Rome", "Paris"], "Answer: Paris", "AC"),
    ],
)
def test_letters_and_values(options, reply, letter):
    assert chosen(options, reply) == letter


def test_a_cut_off_reply_must_have_stated_its_choice():
    assert chosen(GASES, "Consider B", finish_reason="length") == ""
    assert chosen(GASES, "Answer: C", finish_reason="length") == ""
    assert chosen(GASES, "The answer is B. Argon is", finish_reason="length") == "B"
    assert chosen(GASES, " B\nWhy? It", prompt="Which?\nAnswer:", finish_reason="length") == "B"


def test_a_format_takes_its_own_marker_only():
    assert chosen(GASES, "The answer is B.", "answer_line") == ""
    assert chosen(GASES, "Answer: B", "answer_line") == "B"


def test_over_http(verifier):
    task = {"type": "choice", "options": GASES, "answer": "B"}
    completions = ["A?</think>Answer: B", "Answer: B", "</think>Answer: B", "</think>Answer: B"]
    reasons = ["stop", "stop", "length", "stop"]
    item = {"task": task, "prompt": "<think>", "completions": completions}
    assert verifier.rewards({**item, "finish_reasons": reasons}) == [1, 0, 0, 1]
    [[verdict]] = verifier.verify({"task": {**task, "answer": "E"}, "completions": ["E"]})
    assert verdict["status"] == "invalid_task"
    uneven = {**item, "finish_reasons": ["stop"]}
    assert verifier.http.post("/v1/verify", json={"items": [uneven]}).status_code == 422
