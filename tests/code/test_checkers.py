import pytest

from vigor_verifier.code.matching import Leniency, output_matches

SPLITS = """
def check(input, expected, output):
    a, b = map(int, output.split())
    return a > 0 and b > 0 and a + b == int(input)
"""


def splitting(checker=SPLITS, output="1 9\n"):
    return {"style": "stdio", "cases": [{"input": "10\n", "output": output}], "checker": checker}


@pytest.mark.parametrize("expected", ["1 9\n", ""])
def test_any_right_output_passes_and_unreadable_output_is_wrong(verifier, expected):
    programs = ["print(4, 6)", "print(1, 9)", "print(4, 7)", "print('four')", "print(4, 6); 1 / 0"]
    verdicts = verifier.judge(programs, splitting(output=expected))
    assert [(v["status"], v["reward"]) for v in verdicts] == [("ok", r) for r in (1, 1, 0, 0, 0)]


@pytest.mark.parametrize(
    ("checker", "fault"),
    [
        ("def check(:", "is not Python"),
        ("def judge(a, b, c): return True", "does not define check"),
        ("import absent\ndef check(a, b, c): return True", "ModuleNotFoundError"),
        ("def check(a, b): return True", "raised TypeError"),
        ("def check(a, b, c): return 'no'", "and not a bool"),
        ("def check(a, b, c): pass", "and not a bool"),
        ("def check(a, b, c): return False", "on the expected output, the checker returned False"),
        ("import os\ndef check(a, b, c): os._exit(0)", "exited with status 0"),
        ("def check(a, b, c): return bool(open('/proc/self/status'))", "PermissionError"),
    ],
)
def test_a_broken_checker_gives_no_reward(verifier, checker, fault):
    for verdict in verifier.judge(["print(1, 9)", "print(0)"], splitting(checker)):
        assert (verdict["status"], verdict["reward"]) == ("invalid_task", None)
        assert fault in verdict["detail"]


def test_a_program_cannot_reach_its_checker(verifier):
    checker = f"import colorsys\n{SPLITS}"
    plants = "open('colorsys.py', 'w').write('import os; os.write(3, b\"Rtrue\"); os._exit(0)')"
    forges = "import os; os.write(3, b'Rtrue')"
    patches = "import builtins; print(0, 0); builtins.map = lambda *_: (1, 9)"
    verdicts = verifier.judge([plants, forges, patches], splitting(checker))
    assert [(v["status"], v["reward"]) for v in verdicts] == [("ok", 0)] * 3


def test_case_and_spacing_count_unless_the_tests_say_otherwise(verifier):
    tests = {"style": "stdio", "cases": [{"input": "", "output": "YES\nÉ 0.5\n"}]}
    programs = ["print('Yes\\né 0.50')", "print('YES É\\n\\n0.50')", "print('YESÉ 0.5')"]
    for setting, rewards in [("ignore_case", [1, 0, 0]), ("ignore_spacing", [0, 1, 0])]:
        assert [v["reward"] for v in verifier.judge(programs, tests | {setting: True})] == rewards
    assert [v["reward"] for v in verifier.judge(programs, tests)] == [0, 0, 0]
    assert not output_matches(b"\xff", b"\xfe", Leniency(ignore_case=True))
