"""A made-up row in the columns of each public dataset, with a right and a wrong completion."""

import base64
import json
import pickle
import zlib
from typing import NamedTuple


class Layout(NamedTuple):
    cells: dict
    completions: tuple[str, str]
    shown: tuple[str, ...]
    """What the prompt must hold."""


def user(text):
    return [{"role": "user", "content": text}]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def fenced(*programs):
    return tuple(f"```python\n{program}\n```" for program in programs)


SUM = "A shelf holds 13 books. How many books are on 4 shelves?"
WORKED = r"Each holds 13, so there are $\boxed{52}$."
DOUBLE = "Return the list with every item doubled."
ECHO = "Read two integers on one line, and print the larger."
PLANET = "Which planet has the shortest year?"
PLANETS = ["Venus", "Neptune", "Mercury", "Mars"]

DEFINITION = "def twice(xs):\n    return [2 * x for x in xs]"
METHOD = "class Solution:\n    def twice(self, xs: List[int]):\n        return "
STARTER = "class Solution:\n    def twice(self, xs: List[int]):\n        "
LARGER = "print(max(map(int, input().split())))"
# The wrong programs pass the first test, so they fail only if every test is run.
ASSERTS = ["assert twice([2]) == [4]", "assert twice([1, 3]) == [2, 6]"]
CHECK = "def check(candidate):\n" + "".join(
    f"    {line.replace('twice', 'candidate')}\n" for line in ASSERTS
)
PYTEST = [f"def test_{n}():\n    {line}\n" for n, line in enumerate(ASSERTS)]
UNITTEST = (
    "import unittest\nclass TestCases(unittest.TestCase):\n    def test_all(self):\n"
    "        self.assertEqual(twice([2]), [4])\n        self.assertEqual(twice([1, 3]), [2, 6])\n"
)
STREAMS = {"inputs": ["5 2\n", "1 8\n"], "outputs": ["5\n", "8\n"]}
CASES = [{"input": i, "output": o} for i, o in zip(*STREAMS.values(), strict=True)]
FUNCTIONAL = [
    {"input": "[2]", "output": "[4]", "testtype": "functional"},
    {"input": "[1, 3]", "output": "[2, 6]", "testtype": "functional"},
]
CALLS = [
    {"type": "function_call", "fn_name": "twice", "input": [[2]], "output": [[4]]},
    {"type": "function_call", "fn_name": "twice", "input": [[1, 3]], "output": [[2, 6]]},
]


def math(*shown, **cells):
    return Layout(cells, (r"So \boxed{52}.", r"So \boxed{17}."), (SUM, *shown))


def function(*shown, **cells):
    wrong = "def twice(xs):\n    return [x * x for x in xs]"
    return Layout(cells, fenced(DEFINITION, wrong), (DOUBLE, *shown))


def method(*shown, **cells):
    programs = fenced(METHOD + "[2 * x for x in xs]", METHOD + "[x * x for x in xs]")
    return Layout(cells, programs, (DOUBLE, *shown))


def stdio(*shown, **cells):
    return Layout(cells, fenced(LARGER, "print(input().split()[0])"), (ECHO, *shown))


def choice(**cells):
    return Layout(cells, ("Answer: C", "Answer: B"), (PLANET, "A. Venus\nB. Neptune\nC. Mercury"))


def verl(prompt, gold, ability):
    reward_model = {"style": "rule", "ground_truth": gold}
    return {"prompt": user(prompt), "ability": ability, "reward_model": reward_model}


READ = {
    "aime_integer": math(problem=SUM, answer=52, year=2024),
    "aime_padded": math(problem=SUM, answer="052", solution=WORKED),
    "amc_float": math(question=SUM, answer=52.0),
    "big_math": math(problem=SUM, answer="52", source="orca", llama8b_solve_rate=0.5),
    "deepmath": math(question=SUM, final_answer="52", r1_solution_1=WORKED),
    "deepscaler": math(problem=SUM, answer="52", solution=""),
    "gsm8k": math(question=SUM, answer="4 * 13 = <<4*13=52>>52\n#### 52"),
    "numina_cot": math(
        problem=SUM,
        solution=WORKED,
        messages=[*user(SUM), {"role": "assistant", "content": WORKED}],
    ),
    "numina15": math(problem=SUM, answer="52", problem_is_valid="Yes", solution_is_valid="Yes"),
    "openr1_math": math(problem=SUM, solution=WORKED, answer="52", messages=user(SUM)),
    "olympiadbench": math("A library", context="A library.", question=SUM, final_answer=["52"]),
    "mgsm": math(question=SUM, answer=None, answer_number=52),
    "slime_label": math(prompt=user(SUM), label="52"),
    "content_parts": math(prompt=user([{"type": "text", "text": SUM}]), answer="52"),
    "eurus2": math(**verl(SUM, "52", "math")),
    "skywork_or1_math": math(**verl(SUM, '["52"]', "math")),
    "dapo_processed": math(
        r"\boxed{}", **verl(SUM, "52", "MATH") | {"prompt": SUM}, source_prompt=user(SUM)
    ),
    "dolci_math": math(r"\boxed{}", prompt=f"user: {SUM}", ground_truth=["52"], dataset=["math"]),
    "rlvr_gsm_math": math(
        messages=user(SUM), ground_truth="52", dataset="gsm8k", constraint_type=None
    ),
    "nemotron_rl_math": math(responses_create_params={"input": user(SUM)}, expected_answer="52"),
    "mmlu": choice(question=PLANET, subject="astronomy", choices=PLANETS, answer=2),
    "mmlu_pro": choice(question=PLANET, options=PLANETS, answer="C", answer_index=2),
    "mmlu_columns": choice(question=PLANET, **dict(zip("abcd", PLANETS, strict=True)), answer="C"),
    "arc": choice(question=PLANET, choices={"text": PLANETS, "label": [*"1234"]}, answerkey="3"),
    "aqua": choice(
        question=PLANET,
        options=[f"{letter}){text}" for letter, text in zip("ABCD", PLANETS, strict=True)],
        correct="C",
    ),
    "gpqa": Layout(
        {"question": PLANET, "correct_answer": "Mercury"}
        | {f"incorrect_answer_{n}": text for n, text in enumerate(["Venus", "Mars", "Pluto"], 1)},
        ("Answer: Mercury", "Answer: Mars"),
        (PLANET, ". Mercury", ". Pluto"),
    ),
    "humanevalplus": function(
        prompt=f'def twice(xs):\n    """{DOUBLE}"""\n',
        canonical_solution="    return [2 * x for x in xs]",
        entry_point="twice",
        test=CHECK,
    ),
    "mbpp": function(ASSERTS[0], text=DOUBLE, code=DEFINITION, test_list=ASSERTS),
    "mbpp_sanitized_imports": function(
        "twice([2])",
        prompt=DOUBLE,
        code=DEFINITION,
        test_imports=["import math"],
        test_list=[ASSERTS[0], "assert math.isclose(twice([1.5])[0], 3)"],
    ),
    "mbppplus": function(
        ASSERTS[0],
        prompt=DOUBLE,
        code=DEFINITION,
        test_imports=[],
        test_list=ASSERTS[:1],
        test="for x in range(5):\n    assert twice([x]) == [2 * x]\n",
    ),
    "acecode": function(ASSERTS[0], question=DOUBLE, test_cases=ASSERTS),
    "pytest_functions_in_tests": function("twice([2])", question=DOUBLE, tests=PYTEST),
    "kodcode": function(
        "def twice(xs):",
        question=DOUBLE,
        solution=DEFINITION,
        test="from solution import twice\n\n" + "\n".join(PYTEST),
        test_info=[{"function_declaration": "def twice(xs):", "function_name": "twice"}],
    ),
    "bigcodebench": function(
        instruct_prompt=f"{DOUBLE} Start with def twice(xs):",
        complete_prompt="def twice(xs):\n",
        code_prompt="def twice(xs):\n",
        canonical_solution="    return [2 * x for x in xs]",
        entry_point="twice",
        test=UNITTEST,
    ),
    "dolci_code": function(
        "twice([2])", prompt=f"user: {DOUBLE}", ground_truth=[json.dumps(ASSERTS)], dataset=["code"]
    ),
    "deepcoder_primeintellect_call": function(
        "`twice`", problem=DOUBLE, solutions=list(fenced(DEFINITION)), tests=json.dumps(CALLS)
    ),
    "code_r1_pytest": function(**verl(DOUBLE, json.dumps({"pytest": "\n".join(PYTEST)}), "coding")),
    "code_r1_functional": method(
        **verl(DOUBLE, json.dumps({"functional": f"{CHECK}\ncheck(Solution().twice)"}), "coding")
    ),
    "skywork_or1_leetcode": method(
        **verl(
            DOUBLE,
            json.dumps(
                {
                    "import_prefix": "from typing import *\n",
                    "test_code": CHECK,
                    "entry_point": "Solution().twice",
                }
            ),
            "code",
        )
    ),
    "leetcodedataset": method(
        "def twice",
        problem_description=DOUBLE,
        starter_code=STARTER,
        prompt="from typing import *\n",
        completion=METHOD + "[2 * x for x in xs]",
        entry_point="Solution().twice",
        test=CHECK,
        input_output=[{"input": "xs = [2]", "output": "[4]"}],
    ),
    "deepcoder_lcbv5_functional": method(
        "def twice",
        problem=DOUBLE,
        starter_code=STARTER,
        tests=json.dumps(FUNCTIONAL),
        metadata={"func_name": "twice"},
    ),
    "livecodebench": method(
        "def twice",
        question_content=DOUBLE,
        starter_code=STARTER,
        public_test_cases=json.dumps(FUNCTIONAL[:1]),
        private_test_cases=packed(json.dumps(FUNCTIONAL[1:])),
        metadata='{"func_name": "twice"}',
    ),
    "taco": stdio(question=ECHO, solutions=json.dumps([LARGER]), input_output=json.dumps(STREAMS)),
    "deepcoder_taco": stdio(problem=ECHO, tests=json.dumps(STREAMS), solutions=[LARGER]),
    "deepcoder_primeintellect_stdin": stdio(
        problem=ECHO, tests=json.dumps([case | {"type": "stdin_stdout"} for case in CASES])
    ),
    "skywork_or1_code": stdio(**verl(ECHO, json.dumps(STREAMS), "code")),
    "dolci_stdio": stdio(
        prompt=f"user: {ECHO}", ground_truth=[packed(CASES)], dataset=["code_stdio"]
    ),
    "nemotron_rl_code": stdio(
        responses_create_params={"input": user(ECHO)}, verifier_metadata={"unit_tests": STREAMS}
    ),
    "verifiable_coding_problems": stdio(
        prompt=ECHO,
        gold_standard_solution=fenced(LARGER)[0],
        verification_info=repr({"test_cases": CASES, "language": "python"}),
    ),
    "code_contests": stdio(
        description=ECHO,
        public_tests={"input": ["5 2\n"], "output": ["5\n"]},
        private_tests={"input": [], "output": []},
        generated_tests={"input": ["1 8\n"], "output": ["8\n"]},
        solutions={"language": [2, 3], "solution": ["int main() {}", LARGER]},
    ),
    "openr1_codeforces": stdio(
        "Both are below 10.",
        "One integer.",
        "5 2",
        description=ECHO,
        input_format="Both are below 10.",
        output_format="One integer.",
        examples=CASES[:1],
        official_tests=CASES,
        official_tests_complete=True,
        generated_checker=None,
    ),
}

# Each with a word of the message that it must get.
REFUSED = {
    "numina15_sentinels": (READ["numina15"].cells | {"answer": "notfound"}, "missing value"),
    "numina15_proof": (READ["numina15"].cells | {"question_type": "proof"}, "proof"),
    "numina15_incomplete": (READ["numina15"].cells | {"problem_is_valid": "Incomplete"}, "valid"),
    "countdown": ({"target": 14, "nums": [2, 3, 4]}, "reward function"),
    "tinyzero_countdown": (verl("Make 14.", {"target": 14, "numbers": [2, 7]}, "math"), "function"),
    "reasoning_gym": (
        {"question": "Sort: b, a", "answer": "a, b", "metadata": {"source_dataset": "puzzle24"}},
        "puzzle24 is refused",
    ),
    "rlvr_ifeval": (
        {"messages": user("Shout."), "ground_truth": '{"func_name": "up"}', "dataset": "ifeval"},
        "reward function",
    ),
    "dolci_chat": (READ["dolci_math"].cells | {"dataset": ["general-quality"]}, "reward function"),
    "dolci_turns": (READ["dolci_math"].cells | {"prompt": "user: a\nassistant: b"}, "turns"),
    "skywork_several_golds": (verl(SUM, '["52", "53"]', "math"), "a list"),
    "verl_images": (verl("<image>Find x.", "52", "math") | {"images": [{"path": "a"}]}, "images"),
    "image_part": ({"prompt": user([{"type": "image"}]), "answer": "1"}, "image"),
    "codeforces_java": (READ["openr1_codeforces"].cells | {"language": "java"}, "only Python"),
}
