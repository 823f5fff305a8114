"""The table of dataset layouts, an entry for each family. The first that fits a row reads it."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

from vigor_proto.golds import gold_answer, states_answer
from vigor_proto.gym import DATASET_NAMES, why_refused
from vigor_trainer.data import choices, contests
from vigor_trainer.data import code_families as code
from vigor_trainer.data.code_tests import code_task, looks_like_tests, read_tests
from vigor_trainer.data.family import (
    BareQuestion,
    DatasetFamily,
    RowPrompt,
    TaskFields,
    as_question,
    as_user_turn,
    usual_prompt,
)
from vigor_trainer.data.messages import read_messages, user_turn
from vigor_trainer.data.rows import Cells, UnusableRow, first_filled, listed, structured, table

ANSWERS = ("answer", "final_answer", "ground_truth", "expected_answer", "solution")
_NEEDS_A_FUNCTION = 'give it a reward function, with [data] task = { type = "custom", name = "…" }'
_SENTENCE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(?: [A-Za-z]+){3}")
_LATER_TURN = re.compile(r"\n(?:user|assistant|system): ")


def _math(gold: Any) -> TaskFields:
    return {"type": "math", "answer": gold_answer(gold)}


def _plain(cells: Cells) -> TaskFields:
    # A row whose answer is mapped comes here, and `[data] columns` applies to a whole mix.
    if "answer" in cells and _gym_metadata(cells):
        return _reasoning_gym(cells)
    # An empty `answer` is a missing one: a `solution` beside it may be prose.
    for name in ANSWERS:
        if name in cells:
            gold = cells[name]
            if name == "solution" and _SENTENCE.search(str(gold)) and not states_answer(str(gold)):
                raise UnusableRow("a worked solution with no \\boxed answer")
            return _math(gold)
    raise UnusableRow(
        f"no answer or tests among the columns {listed(cells)}; "
        'name yours, as in [data] columns = { answer = "…" }'
    )


def _worked_solution(cells: Cells) -> Any:
    """Only beside a separate answer, since a gold always agrees with itself."""
    has_answer = first_filled(cells, (*ANSWERS[:-1], "reward_model"))
    given = table(cells.get("extra_info"))
    return has_answer and (cells.get("solution") or given.get("solution") or given.get("reference"))


def _own_task(cells: Cells) -> TaskFields:
    return table(structured(cells["task"]))


def _has_own_task(cells: Cells) -> bool:
    given = cells["task"]
    return isinstance(given, dict) or (isinstance(given, str) and given.lstrip().startswith("{"))


def _verl(cells: Cells) -> TaskFields:
    reward_model = structured(cells["reward_model"])
    gold = reward_model["ground_truth"]
    if looks_like_tests(gold) or str(cells.get("ability")).lower() in ("code", "coding"):
        return code.tests_as_gold(gold, cells)
    if isinstance(gold, dict) or reward_model.get("style") == "model":
        raise UnusableRow(
            f"a ground_truth that is neither an answer nor tests; {_NEEDS_A_FUNCTION}"
        )
    return _math(gold)


def _open_instruct(cells: Cells) -> TaskFields:
    """`dataset` names the verifier for each of the golds in `ground_truth`."""
    verifiers, gold = _verifiers(cells), cells["ground_truth"]
    if len(verifiers) == 1 and verifiers[0] in ("math", "gsm8k", "strict_math"):
        return _math(gold)
    if len(verifiers) == 1 and verifiers[0].startswith("code"):
        is_listed = isinstance(gold, list) and len(gold) == 1
        return code_task(read_tests(gold[0] if is_listed else gold))
    raise UnusableRow(f"a row for the verifier {'+'.join(verifiers)[:40]!r}; {_NEEDS_A_FUNCTION}")


def _verifiers(cells: Cells) -> list[str]:
    """In a file of one's own, `dataset` may be any name, so text counts only if it is known."""
    names = cells["dataset"]
    if isinstance(names, str) and names.startswith("["):
        names = structured(names)
    if isinstance(names, list):
        return [str(name).lower() for name in names]
    is_known = re.fullmatch(
        r"math|gsm8k|ifeval|code(_stdio)?|general-.*", name := str(names).lower()
    )
    return [name] if is_known else []


def _open_instruct_prompt(cells: Cells) -> RowPrompt | None:
    """Dolci's `prompt` is the conversation written out, as in `user: What is…`."""
    prompt = usual_prompt(cells)
    if not (isinstance(prompt, str) and prompt.startswith(("user: ", "system: "))):
        return as_question(cells) if isinstance(cells["dataset"], list) else prompt
    if prompt.startswith("system: ") or _LATER_TURN.search(prompt):
        raise UnusableRow("several turns written out as one text; give them as messages")
    return BareQuestion(prompt.removeprefix("user: "), needs_instruction=True)


def _nemo_gym(cells: Cells) -> TaskFields:
    if tests := table(cells.get("verifier_metadata")).get("unit_tests"):
        return code_task(read_tests(tests))
    return choices.choice_task(cells, None) if choices.option_columns(cells) else _plain(cells)


def _nemo_gym_prompt(cells: Cells) -> RowPrompt:
    request = table(cells["responses_create_params"])
    given, system = request["input"], request.get("instructions")
    messages = user_turn(given) if isinstance(given, str) else read_messages(given)
    return [{"role": "system", "content": system}, *messages] if system else messages


def _verification_info(cells: Cells) -> TaskFields:
    given, kind = table(cells["verification_info"]), str(cells.get("task_type") or "math")
    if "test_cases" not in given:
        if "math" not in kind:
            raise UnusableRow(f"a row for the verifier {kind[:40]!r}; {_NEEDS_A_FUNCTION}")
        return _math(given["ground_truth"])
    return code.in_language(code_task(read_tests(given)), given.get("language"))


def _numina(cells: Cells) -> TaskFields:
    if cells.get("question_type") == "proof":
        raise UnusableRow("a proof, which has no answer to compare")
    if {cells["problem_is_valid"], cells.get("solution_is_valid")} - {"Yes", None}:
        raise UnusableRow("a problem or solution that the dataset marks as not valid")
    return _plain(cells)


def _after_context(cells: Cells) -> RowPrompt:
    return BareQuestion(f"{cells['context']}\n\n{cells['question']}")


def _gpqa(cells: Cells) -> TaskFields:
    wrong = [str(cells[name]) for name in _WRONG_OPTIONS if first_filled(cells, [name])]
    if not first_filled(cells, ["correct_answer"]):
        raise UnusableRow("no answer")
    return choices.shuffled_task(str(cells.get("question")), str(cells["correct_answer"]), wrong)


def _refusal(why: str) -> Callable[[Cells], NoReturn]:
    def refuse(_: Cells) -> NoReturn:
        raise UnusableRow(f"{why}; {_NEEDS_A_FUNCTION}")

    return refuse


def _gym_metadata(cells: Cells) -> dict[str, Any] | None:
    found = (table(cells.get(name)) for name in ("metadata", "extra_info"))
    return next(filter(_is_from_gym, found), None)


def _is_from_gym(metadata: dict[str, Any]) -> bool:
    """Other datasets have a `source_dataset` too, and the library's older rows have none."""
    return bool(
        str(metadata.get("source_dataset")) in DATASET_NAMES
        or (metadata.get("source_index") is not None and table(metadata.get("difficulty")))
        or (metadata.get("numbers") and metadata.get("target") is not None)
    )


def _reasoning_gym(cells: Cells) -> TaskFields:
    metadata = _gym_metadata(cells) or {}
    if (dataset := metadata.get("source_dataset")) not in DATASET_NAMES:
        raise UnusableRow(
            f"a row like reasoning-gym's, whose source_dataset ({dataset!r:.40}) names no scorer; "
            "set it, or to grade the answer as math, list the metadata in [data] ignore_columns"
        )
    if refusal := why_refused(dataset):
        raise UnusableRow(refusal)
    # Without its place, a problem that was generated twice is seen to be a repeat.
    metadata.pop("source_index", None)
    answer = cells["answer"]
    entry = {
        "question": cells.get("question"),
        "answer": None if answer in (None, "") or answer != answer else str(answer),
        "metadata": metadata,
    }
    return {"type": "gym", "dataset": dataset, "entry": entry}


def _filled(*names: str) -> Callable[[Cells], Any]:
    return lambda cells: first_filled(cells, names)


_WRONG_OPTIONS = tuple(
    f"{stem}{number}" for stem in ("incorrect_answer_", "distractor") for number in range(1, 10)
)
_FIRST_OPTIONS = [
    f"{stem}{gap}{first}"
    for stem in ("option", "choice", "answer")
    for gap in ("", "_")
    for first in "a01"
]
_OPTIONS = "|".join((*choices.OPTION_LISTS, "a", *_FIRST_OPTIONS))

OWN_TASK = DatasetFamily("your own task", ("task",), _own_task, when=_has_own_task)
TESTS = DatasetFamily(
    "APPS, TACO, DeepCoder, AceCode, SandboxFusion",
    ("|".join(code.TESTS),),
    code.usual_tests,
    when=lambda cells: isinstance(
        cells.get(first_filled(cells, code.TESTS) or ""), str | list | dict
    ),
)
CHOICE = DatasetFamily("MMLU, MMLU-Pro, ARC", (_OPTIONS,), None, when=choices.option_columns)
PLAIN = DatasetFamily("plain", (), _plain, solution=_worked_solution)
VERL = DatasetFamily(
    "verl", ("reward_model",), _verl, when=_filled("reward_model"), solution=_worked_solution
)

FAMILIES = (
    OWN_TASK,
    DatasetFamily(
        "reasoning-gym",
        ("metadata|extra_info", "answer"),
        _reasoning_gym,
        as_question,
        when=_gym_metadata,
    ),
    # These have a gold, but comparing a reply with it would pay for wrong replies.
    DatasetFamily(
        "Countdown",
        ("target", "nums|numbers"),
        _refusal("a Countdown puzzle, whose answer must use the given numbers"),
    ),
    DatasetFamily(
        "IFEval",
        ("instruction_id_list|constraint_type",),
        _refusal("an IFEval row, whose gold is a rule to obey"),
        when=_filled("instruction_id_list", "constraint_type"),
    ),
    # These may hold math or code.
    DatasetFamily(
        "NeMo Gym", ("responses_create_params",), _nemo_gym, _nemo_gym_prompt, known=("options",)
    ),
    DatasetFamily(
        "Dolci, RLVR",
        ("ground_truth", "dataset"),
        _open_instruct,
        _open_instruct_prompt,
        when=_verifiers,
    ),
    DatasetFamily("DAPO-Processed", ("source_prompt", "reward_model"), _verl, as_question),
    VERL,
    DatasetFamily(
        "verifiable problems",
        ("verification_info",),
        _verification_info,
        as_question,
        when=_filled("verification_info"),
    ),
    # Code.
    DatasetFamily(
        "BigCodeBench",
        ("instruct_prompt", "code_prompt", "test"),
        code.bigcodebench,
        as_user_turn("instruct_prompt"),
        solution=code.bigcodebench_solution,
    ),
    DatasetFamily(
        "LeetCodeDataset",
        ("entry_point", "test", "query|problem_description"),
        code.humaneval,
        code.leetcode_prompt,
        solution=lambda cells: cells.get("completion"),
        known=("input_output",),
    ),
    DatasetFamily(
        "HumanEval",
        ("entry_point|declaration", "test"),
        code.humaneval,
        when=lambda cells: first_filled(cells, ("entry_point", "declaration")) and cells["test"],
        solution=code.humaneval_solution,
        known=("example_test",),
    ),
    DatasetFamily(
        "MBPP",
        ("test_list",),
        code.mbpp,
        code.mbpp_prompt,
        when=_filled("test_list"),
        known=("test", "challenge_test_list"),
    ),
    DatasetFamily(
        "LiveCodeBench", ("public_test_cases",), code.livecodebench, known=("private_test_cases",)
    ),
    DatasetFamily(
        "CodeContests",
        ("public_tests", "private_tests"),
        contests.code_contests,
        solution=contests.code_contests_solutions,
        known=("generated_tests",),
    ),
    DatasetFamily(
        "Codeforces", ("official_tests",), contests.codeforces, contests.codeforces_prompt
    ),
    DatasetFamily(
        "KodCode", ("test_info", "test", "question"), code.usual_tests, code.kodcode_prompt
    ),
    TESTS,
    # Multiple choice.
    DatasetFamily(
        "GPQA, SciQ",
        ("correct_answer", "incorrect_answer_1|distractor1"),
        _gpqa,
        known=_WRONG_OPTIONS,
    ),
    CHOICE,
    # Math.
    DatasetFamily("NuminaMath-1.5", ("problem_is_valid",), _numina, solution=_worked_solution),
    DatasetFamily("MGSM", ("answer_number",), lambda cells: _math(cells["answer_number"])),
    DatasetFamily(
        "OlympiadBench",
        ("context", "question", "final_answer"),
        _plain,
        _after_context,
        when=_filled("context"),
    ),
    DatasetFamily(
        "slime",
        ("prompt", "label"),
        lambda cells: _math(cells["label"]),
        when=lambda cells: not (cells.keys() & ANSWERS or isinstance(cells["label"], bool)),
    ),
    PLAIN,
)
