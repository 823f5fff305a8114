"""Rows in the columns of Open-R1's Codeforces and of CodeContests."""

import pytest

from vigor_trainer.data import DataConfig
from vigor_trainer.data.layouts import read_problem
from vigor_trainer.data.rows import UnusableRow

CHECKER = """
import sys

def main(input_path, output_path, submission_path):
    with open(submission_path) as submission:
        a, b = map(int, submission.readline().split())
    print(100 if a + b == int(open(input_path).read()) else 0)
    sys.exit()

if __name__ == "__main__":
    main(*sys.argv[1:])
"""


def codeforces(output="1 9\r\n", **columns):
    tests = [{"input": "10\r\n", "output": output}]
    return {"description": "Split it.", "official_tests": tests, "input_mode": "stdio", **columns}


def code_contests(description="Split it."):
    solutions = {"language": [1, 2, 3], "solution": ["print 1", "#include <a>", "print(1)"]}
    tests = {"input": ["10\n"], "output": ["1 9\n"]}
    columns = {"public_tests": tests, "private_tests": tests, "solutions": solutions}
    return {"description": description, **columns}


def read(row, **task):
    return read_problem(row, DataConfig(train="", task=task))


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (codeforces(generated_checker=CHECKER), ["\n4 6", "1 9"], ["4 7", "four", ""]),
        (codeforces(), ["1\n9"], ["4 6", "19"]),
        (codeforces("YES\n2\n"), ["Yes 2"], ["no 2"]),
        (codeforces("Word\n"), ["Word"], ["word"]),
        (codeforces("Ann\n", output_format="Print each letter in any case."), ["aNN"], ["Bob"]),
        (code_contests(), ["1\n9"], ["9 1"]),
        (
            {
                "question": "?",
                "tests": [{"input": "", "output": "a"}],
                "checker": "def check(i, e, o): return o >= e",
            },
            ["b"],
            ["A"],
        ),
    ],
)
def test_outputs_are_judged_as_in_the_contest(verifier, row, right, wrong):
    programs = [f"print({text!r})" for text in right + wrong]
    verdicts = verifier.judge(programs, **read(row).task.model_dump())
    assert [verdict["reward"] for verdict in verdicts] == [1] * len(right) + [0] * len(wrong)


def test_the_language_is_the_rows_or_the_settings():
    assert read(codeforces(language="cpp", prompt="Use ```cpp")).task.language == "cpp"
    in_cpp, in_python = read(code_contests(), language="cpp"), read(code_contests())
    assert "```cpp block" in in_cpp.prompt[0]["content"]
    assert (in_cpp.solutions(), in_python.solutions()) == (["#include <a>"], ["print(1)"])
    assert read(codeforces("Word\n"), ignore_case=True).task.tests.ignore_case


@pytest.mark.parametrize(
    ("row", "task", "fault"),
    [
        (codeforces(language="cpp"), {"language": "python"}, "a problem in cpp"),
        (codeforces(language="python"), {"language": "cpp"}, "a problem in python"),
        (codeforces(executable=False), {}, "not executable"),
        (code_contests("If there are several answers, print any."), {}, "several right outputs"),
        ({"question": "?", "tests": ["assert f()"]}, {"language": "cpp"}, "only stdio tests"),
    ],
)
def test_rows_that_would_be_misjudged_are_left_out(row, task, fault):
    with pytest.raises(UnusableRow, match=fault):
        read(row, **task)
