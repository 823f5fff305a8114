"""Labelled math completions, from the fixtures and from public datasets."""

import json
import re
from typing import NamedTuple

from tests.support.processes import ROOT
from tests.support.shared_data import public_file


class Case(NamedTuple):
    gold: str
    completion: str
    correct: bool


def boxed(answer):
    return f"\\boxed{{{answer}}}"


def _rows(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def fixture_cases():
    rows = _rows(ROOT / "tests/fixtures/math_cases.jsonl")
    return [Case(row["task"]["answer"], row["completion"], row["correct"]) for row in rows]


def qwen_samples():
    """Nine labels are corrected. Each is an answer that is its gold in another spelling."""
    mislabelled = {"10{,}000": boxed("10000"), r"\text{4:30 p.m.}": boxed(r"4:30 \text{ p.m.}")}
    return [
        Case(gold, text, score or (gold in mislabelled and mislabelled[gold] in text))
        for row in _rows(public_file("labelled/qwen_math_cot_100x8.jsonl"))
        for gold in [row["answer"]]
        for text, score in zip(row["code"], row["score"], strict=True)
    ]


def hardverify():
    """One label is corrected: the "wrong" answer to this gold is the same set."""
    mislabelled = r"$3,1,-1,1+\sqrt{2}, 1-\sqrt{2}$"
    rows = json.loads(public_file("labelled/hardverify_math.json").read_text(encoding="utf-8"))
    return [
        Case(row["ground_truth"], boxed(row[column]), correct or row["ground_truth"] == mislabelled)
        for row in rows
        for column, correct in (("fn_output", True), ("tn_output", False))
    ]


def math500_solutions():
    rows = _rows(public_file("math/math500.jsonl"))
    return [Case(row["answer"], row["solution"], True) for row in rows]


def minerva_e_notation():
    """Each gold against its power of ten, and against the next power."""
    cases = []
    for row in _rows(public_file("math/minerva_math.jsonl")):
        if gold := re.search(r"\\boxed\{((-?[\d.]+)e([-+]?\d+))\}", row["solution"]):
            for shift in (0, 1):
                answer = f"{gold[2]} \\times 10^{{{int(gold[3]) + shift}}}"
                cases.append(Case(gold[1], boxed(answer), shift == 0))
    return cases


def gsm8k_samples():
    """Real completions with no marker that the grader knows, so their last number counts."""
    return [
        Case(row["ground_truth"].rpartition("A: ")[2], sample["solution"], sample["is_correct"])
        for row in _rows(public_file("labelled/gsm8k_model_solutions.jsonl"))
        for sample in row.values()
        if isinstance(sample, dict)
    ]


SETS = {
    "fixture cases": fixture_cases,
    "Qwen samples": qwen_samples,
    "HardVerify": hardverify,
    "MATH-500 solutions": math500_solutions,
    "Minerva e notation": minerva_e_notation,
    "GSM8K samples": gsm8k_samples,
}
