"""reasoning-gym, from a source's rows to verdicts. `benchmarks/gym_scorers.py` tries every set."""

import json

import pytest

from tests.support.programs import code_verifier
from vigor_proto import GymTask, VerifyItem, VigorError
from vigor_trainer.data import DataConfig
from vigor_trainer.data.layouts import read_problem
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.data.rows import UnusableRow
from vigor_verifier.gym.answers import answer_in
from vigor_verifier.gym.grader import GymGrader

COUNTDOWN = {"answer": "4*9 + 2", "metadata": {"numbers": [4, 9, 2], "target": 38}}


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    with code_verifier(tmp_path_factory.mktemp("scratch"), "--code-workers", 1) as verifier:

        def score(dataset, entry, answers, field="reward", **task):
            task = {"type": "gym", "dataset": dataset, "entry": entry, **task}
            completions = [
                f"<think><answer>0</answer></think><answer>{a}</answer>" for a in answers
            ]
            (verdicts,) = verifier.verify([{"task": task, "completions": completions}])
            return [verdict[field] for verdict in verdicts]

        yield score


def problems(source, config):
    return [problem for _, _, problem in SourceReader(source, config).problems()]


def test_a_source_is_graded_by_its_scorer(score):
    config = DataConfig(train="", gym={"size": 3, "min_numbers": 3, "max_numbers": 3})
    rows = problems("gym:countdown", config)
    assert len({problem.task.entry["question"] for problem in rows}) == 3
    for problem in rows:
        task = problem.task
        assert problem.prompt[0]["content"].endswith("between <answer> and </answer>.")
        assert (len(task.entry["metadata"]["numbers"]), task.settings["max_numbers"]) == (3, 3)
        answers = [f"({task.entry['answer']})", task.entry["metadata"]["target"]]
        assert score(task.dataset, task.entry, answers, settings=task.settings) == [1, 0]


def test_held_out_problems_have_seeds_of_their_own():
    source = {"name": "a", "path": "gym:countdown", "gym": {"size": 9, "seed": 1, "shuffle": False}}
    held_out = DataConfig(train=[source], eval={"a": "gym:countdown"}).eval_sets["a"]
    assert held_out.config.gym == {"size": 200, "seed": 10**9 + 1, "shuffle": False}


def test_a_misspelt_dataset_is_named():
    with pytest.raises(VigorError, match="no dataset 'contdown'; did you mean countdown"):
        problems("gym:contdown", DataConfig(train=""))


def test_partial_credit_is_given_only_if_asked_for(score):
    entry = {"answer": "1", "metadata": {}}
    assert score("gcd", entry, ["1", "12", "3"]) == [1, 0, 0]
    assert score("gcd", entry, ["1", "12", "3"], partial_credit=True) == [1, 0.5, 0]


def test_an_answer_is_never_run_as_code(score):
    forges = "__import__('os').write(3, b'R[1, 1, 1, 1]') and __import__('os')._exit(0)"
    assert score("countdown", COUNTDOWN, ["2 + 9*4", forges, "9**4**22"]) == [1, 0, 0]
    spiral = {"answer": "1 2", "metadata": {}}
    steals = "entry['answer'].split()"
    assert score("spiral_matrix", spiral, ["[1, 2]", steals], partial_credit=True) == [0.1, 0]
    integral = {"answer": "x**2 + C", "metadata": {"variable": "x", "integrand": "2*x"}}
    answers = ["x*x + 1", "integrate(2*x, x)", "Integral(2*x)", "x**2 or x", "x.diff()"]
    assert score("simple_integration", integral, answers) == [1, 0, 0, 0, 0]


def test_answers_that_a_scorer_would_wrongly_accept_score_0(score):
    entry = {"answer": "1.0 + 2.0i", "metadata": {"result": [1, 2]}}
    assert score("complex_arithmetic", entry, ["1 + 2i", "nan"]) == [1, 0]
    assert score("gsm_symbolic", {"answer": "5", "metadata": {}}, ["$5.00", "-5"]) == [1, 0]
    entry = {"answer": "['1.5', '3.0']", "metadata": {"direction": "ascending"}}
    assert score("number_sorting", entry, ["[1.5, 3]", "[2, 3]", "[3, 1.5]"]) == [1, 0, 0]


@pytest.mark.parametrize(
    ("dataset", "gold", "metadata", "right", "wrong"),
    [
        (
            "countdown",
            "25*20 + 3*(77 - 77)",
            {"numbers": [25, 20, 3, 77, 77], "target": 500},
            "25*20 - (77 - 77)/3",
            "25*20 + 3/77/77",
        ),
        ("time_intervals", "00:34:28", {"task_type": "time_seconds"}, "0:34:28", "-00:34:28"),
        ("time_intervals", "00:00:01.005", {"task_type": "time_ms"}, "0:00:01.005", "00:00:01.5"),
        ("time_intervals", "5 days", {"task_type": "date"}, "5", "5 years"),
        (
            "kakurasu",
            "1 0\n0 1",
            {"n_rows": 2, "n_cols": 2, "row_sums": [1, 2], "col_sums": [1, 2]},
            "[1, 0]\n[0, 1]",
            "-1 0\n0 1",
        ),
        (
            "advanced_geometry",
            "(1.000, -2.000)",
            {"task_type": "orthocenter", "ortho": ["1", "-2"]},
            "(1, -2.0)",
            "(1, -2), (3, 4)",
        ),
        ("polynomial_equations", "0.0, 2.0", {}, "2, -0.0", "0, 2, 1/3"),
        ("number_format", "1234.567", {"solution": 1234.567}, "1,234.567000", "1234.561"),
        ("spell_backward", "noremopyh", {}, "Noremopyh", "noremopyhs"),
        ("figlet_font", "ABCDEFGHIJK", {}, "abcdefghijk", "ABCDEFGHIJX"),
        ("letter_jumble", "and may not be", {}, "and  may not be", "and may not be so"),
        ("word_sorting", "a, b", {"sorted_words": ["a", "b"]}, "a,b", "a, b, a"),
        ("game_of_life", "[[0,1]]", {}, "[[0, 1]]", "[[0, 1], [1, 1]]"),
        (
            "fraction_simplification",
            "1/2",
            {"simplified_numerator": 1, "simplified_denominator": 2},
            "$\\frac{1}{2}$",
            "\\frac{1}{2} + 1",
        ),
    ],
)
def test_a_near_miss_scores_0(score, dataset, gold, metadata, right, wrong):
    assert score(dataset, {"answer": gold, "metadata": metadata}, [right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    ("dataset", "entry", "settings", "fault"),
    [
        ("os", COUNTDOWN, {}, "has no dataset 'os'"),
        ("puzzle24", COUNTDOWN, {}, "puzzle24 is refused"),
        ("countdown", {"answer": "1"}, {}, "no metadata"),
        ("countdown", COUNTDOWN | {"metadata": {}}, {}, "the entry's own answer"),
        ("countdown", COUNTDOWN, {"colour": 1}, "colour"),
    ],
)
def test_a_task_that_cannot_be_graded_gives_no_reward(score, dataset, entry, settings, fault):
    assert score(dataset, entry, ["4*9 + 2"], "status", settings=settings) == ["invalid_task"]
    assert fault in score(dataset, entry, [""], "detail", settings=settings)[0]


def test_rows_of_a_file_are_read_or_refused_by_name():
    def row(dataset):
        metadata = json.dumps({"source_dataset": dataset})
        return {"question": "Why?", "answer": 7, "metadata": metadata}

    task = read_problem(row("gcd"), DataConfig(train="", task={"partial_credit": True})).task
    assert (task.dataset, task.entry["answer"], task.partial_credit) == ("gcd", "7", True)
    with pytest.raises(UnusableRow, match="coin_flip is refused"):
        read_problem(row("coin_flip"), DataConfig(train=""))


@pytest.mark.parametrize(
    "metadata",
    [
        COUNTDOWN["metadata"],
        {"source_index": 0, "difficulty": {"words": [3, 9]}},
        {
            "source_index": 0,
            "difficulty": {"words": [3, 9]},
            "source_dataset": "newer",
        },
    ],
)
def test_a_row_that_names_no_scorer_is_not_read_as_math(metadata):
    row = {"question": "Make 38.", "answer": "4*9 + 2", "metadata": metadata}
    with pytest.raises(UnusableRow, match="names no scorer"):
        read_problem(row, DataConfig(train=""))
    assert read_problem(row, DataConfig(train="", ignore_columns=["metadata"])).task.type == "math"


@pytest.mark.parametrize("column", ["answer", "gold"])
def test_a_mapped_answer_keeps_its_scorer(column):
    metadata = COUNTDOWN["metadata"] | {"source_dataset": "countdown"}
    row = {"question": "Make 38.", column: "4*9 + 2", "metadata": metadata}
    task = read_problem(row, DataConfig(train="", columns={"answer": column})).task
    assert (task.type, task.entry["answer"]) == ("gym", "4*9 + 2")


@pytest.mark.parametrize("name", ["gsm8k", None])
def test_a_row_from_another_source_dataset_is_math(name):
    metadata = {"source_dataset": name, "source_index": 4, "difficulty": "easy"}
    row = {"question": "What is 3 + 4?", "answer": "7", "metadata": metadata}
    assert read_problem(row, DataConfig(train="")).task.type == "math"


@pytest.mark.parametrize(
    ("reply", "is_cut_off", "answer"),
    [
        ("<answer>1</answer> or <answer>\n2 3\n</answer> and <answer>4", True, "2 3"),
        ("It is \\boxed{7}.", False, "7"),
        (" 7\n", False, "7"),
        ("7", True, ""),
    ],
)
def test_the_answer_is_found(reply, is_cut_off, answer):
    assert answer_in(reply, is_cut_off) == answer


async def test_without_the_library_the_extra_is_named(monkeypatch):
    for module in ("vigor_verifier.gym.grader", "vigor_trainer.data.gym_source"):
        monkeypatch.setattr(f"{module}.find_spec", lambda name: None)
    task = GymTask(dataset="countdown", entry=COUNTDOWN)
    async with GymGrader(1, None) as grader:
        (verdict,) = await grader.grade(task, VerifyItem(task=task, completions=["1"]))
    assert (verdict.status, verdict.failure) == ("error", "setup")
    assert "vigor-rl[gym]" in verdict.detail
    with pytest.raises(VigorError, match=r"vigor-rl\[gym\]"):
        problems("gym:countdown", DataConfig(train=""))
