"""`[rewards]`, from a config to the run's files."""

import json

import pytest

from tests.support.training import PLUGIN, steps
from tests.support.written_runs import shown_run
from vigor_proto import MathTask, VigorError
from vigor_trainer.config import load_config
from vigor_trainer.data import Example
from vigor_trainer.inputs import Inputs, check_data, check_reward_files
from vigor_trainer.rewards import task_of
from vigor_trainer.store.folder import RunFolder

JUDGE = '[judge]\nurl = "http://127.0.0.1:9/v1"\nmodel = "m"\n'


@pytest.fixture
def load(tmp_path, tiny_model):
    (tmp_path / "sums.jsonl").write_text('{"prompt": "1 + 1?", "answer": "2", "hint": "two"}')
    (tmp_path / "poems.jsonl").write_text('{"prompt": "Write a poem."}')
    (tmp_path / "reward.py").write_text("def mine(prompt, completions, data): ...")

    def load(text, *overrides, data="sums"):
        head = f'[model]\nname = "{tiny_model}"\n[data]\ntrain = "{data}.jsonl"\n'
        (tmp_path / "c.toml").write_text(head + text)
        return load_config(tmp_path / "c.toml", overrides)

    return load


def test_each_part_reaches_the_runs_files(experiment, capsys):
    parts = ["--rewards.length.overlong-buffer=3", "--rewards.length.weight=0.5"]
    parts += [f"--rewards.again.function={PLUGIN}", "--rewards.again.weight=0"]
    folder = experiment.train("parts", "--run.steps=1", *parts)
    [line] = steps(folder)
    means = line["rewards"]
    assert 0 < means["correct"] == means["again"] == line["correct"] < 1
    assert line["reward"] == pytest.approx(means["correct"] + 0.5 * means["length"])
    held_out = line["eval"]["eval"]
    assert held_out["mean@1"] == held_out["pass@1"] > held_out["reward"] == line["eval_reward"]

    for sample in folder.samples.read():
        number = int(sample["prompt_id"].removeprefix("row-")) - 1
        assert sample["answer"] == str(2 * number)
        assert sample["correct"] == sample["rewards"]["correct"] > sample["reward"]
        assert {"detail", "finish_reason", "advantage"} <= sample.keys()
    [history] = folder.history.read()
    assert {value for prompt in history["prompts"] for value in prompt["correctness"]} == {0, 1}
    assert "rewards/length" in shown_run(folder)["training"]["values"]
    assert "length -" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[rewards.correct]\nweight = "heavy"', "rewards.correct.weight"),
        ("[rewards.correct]\nweight = true", "rewards.correct.weight"),
        ("[rewards.correct]\nweight = nan", "rewards.correct.weight"),
        ("[rewards.correct]\nweight = 0", "every weight is 0"),
        ("[rewards.corect]", "rewards.corect: give it a function"),
        ("[rewards]\nstyle = 0.1", "must be a section, [rewards.style]"),
        ('[rewards.a]\nformat = "boxed"\nwieght = 1', "did you mean rewards.a.weight?"),
        ('[rewards.a]\nformat = "boxed"\nrubric = "r"', "rubric and format each need a part"),
        ('[rewards.a]\nformat = "boxed"\nsources = "math"', "there is no 'math' among sums"),
        ('[rewards.a]\nfunction = "reward.py"', "rewards.a.function"),
        ('[rewards.a]\nfunction = "absent.py:f"', "rewards.a.function: there is no absent.py"),
        ('[rewards.a]\nrubric = "r"', "rewards.a: a rubric needs [judge]"),
        ("[rewards.a]\noverlong_buffer = 5000", "exceeds sampling.max_tokens"),
        (f'{JUDGE}[rewards.a]\nrubric = "r"\nreference_column = "x"', "no column 'x' among"),
        ('[judge]\nmodel = "m"', "give both url and model"),
    ],
)
def test_a_bad_part_is_named_before_any_service_starts(load, text, cause):
    with pytest.raises(VigorError) as refusal:
        check_reward_files(config := load(text))
        Inputs(config).train_set()
    assert cause in str(refusal.value)


def test_a_part_gets_the_row_and_may_be_for_some_sources(load):
    config = load(
        f'{JUDGE}second_opinion = true\n[rewards.mine]\nfunction = "reward.py:mine"\n'
        '[rewards.near]\nrubric = "r"\nreference_column = "hint"\nsources = ["sums"]'
    )
    [example] = Inputs(config).train_set().examples
    parts = {name: part.task for name, part in task_of(config, example).parts.items()}
    assert parts["correct"].second_opinion
    assert (parts["mine"].prompt, parts["mine"].data["hint"]) == ("1 + 1?", "two")
    assert parts["near"].reference == "two"
    assert "near" not in task_of(config, example, "another").parts


def test_with_no_parts_the_task_is_the_rows_own(load):
    example = Example("a", b"", MathTask(answer="2"))
    assert task_of(load("[rewards.correct]"), example) is example.task


def test_rows_with_no_answer_need_a_part_named_correct(load):
    with pytest.raises(VigorError, match=r"in \[rewards.correct\]"):
        check_data(load(f'{JUDGE}[rewards.polite]\nrubric = "r"', data="poems"))
    check_data(config := load(f'{JUDGE}[rewards.correct]\nrubric = "r"', data="poems"))
    [example] = Inputs(config).train_set().examples
    assert task_of(config, example).type == "judge"


def test_a_source_or_a_row_may_have_a_judge_or_parts_as_its_task(load, tmp_path):
    own = 'task = { type = "judge", rubric = "r" }\ncolumns = { solution = "hint" }\n'
    with pytest.raises(VigorError, match=r"sums needs \[judge\]"):
        load(own)
    [example] = Inputs(load(own + JUDGE)).train_set().examples
    assert (example.task.rubric, example.task.reference) == ("r", "two")

    parts = {"correct": {"task": {"type": "math", "answer": "2"}, "weight": 3}}
    row = {"prompt": "1 + 1?", "task": {"type": "parts", "parts": parts}}
    (tmp_path / "own.jsonl").write_text(json.dumps(row))
    config = load('[rewards.correct]\nweight = 2\n[rewards.form]\nformat = "hash"', data="own")
    [example] = Inputs(config).train_set().examples
    weights = {name: part.weight for name, part in task_of(config, example).parts.items()}
    assert weights == {"correct": 6, "form": 1}


def test_a_changed_reward_is_noticed_at_a_resume(load, tmp_path, monkeypatch):
    text = f'{JUDGE}[rewards.mine]\nfunction = "reward.py:mine"\n[rewards.near]\nrubric = "r"'
    folder = RunFolder(tmp_path / "run")
    with folder.claimed():
        folder.begin(load(text), "data")
        monkeypatch.setattr(type(folder.checkpoints), "steps", lambda _: [1])
        assert folder.begin(load(text), "data")[1] == []
        (tmp_path / "reward.py").write_text("def mine(prompt, completions, data): return 0")
        changes = ["--rewards.mine.weight=2", "--rewards.near.rubric=s", "--judge.model=n"]
        warnings = json.dumps(folder.begin(load(text, *changes), "data")[1])
    for named in ("rewards.mine.weight", "rewards.near.rubric", "judge.model", "reward.py:mine"):
        assert named in warnings
