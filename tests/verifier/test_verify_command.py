import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.math_sets import boxed, is_right
from tests.support.processes import ROOT, VIGOR
from vigor_cli.completion_files import read_completion_rows
from vigor_proto import VigorError
from vigor_trainer.data import DataConfig


def entries(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return list(read_completion_rows(str(tmp_path / name), DataConfig(train=name)))


def test_grades_each_completion_and_reports_rows_that_it_cannot(tmp_path):
    rows = [
        {"answer": "1/2", "completions": ["\\boxed{0.5}", "0.5"]},
        {"answer": "3"},
        {"tests": ["assert f() == 1"], "response": "def f(): return 1"},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n{oops\n")
    command = [*VIGOR, "verify", tmp_path / "rows.jsonl", "--format", "boxed", "--workers", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    verdicts = map(json.loads, done.stdout.splitlines())
    assert [(v["row"], v["completion"], v["reward"]) for v in verdicts] == [
        (1, 0, 1),
        (1, 1, 0),
        (2, 0, None),
        (3, 0, 1),
        (4, 0, None),
    ]
    assert (done.returncode, done.stderr) == (1, "correct: 2, wrong: 1, invalid_task: 2\n")


def test_reads_spreadsheets_and_messages(tmp_path):
    first, ambiguous = entries(tmp_path, "a.csv", "\ufeffAnswer;Completion\r\n7;\r\n3,5;3.5\r\n")
    assert (first.item.task.answer, first.item.completions) == ("7", [""])
    assert "decimal mark" in ambiguous.item
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "7"}]
    [entry] = entries(tmp_path, "a.jsonl", json.dumps({"solution": 7, "completions": [chat, "8"]}))
    assert entry.item.completions == ["7", "8"]


def test_a_file_without_completions_is_refused(tmp_path):
    with pytest.raises(VigorError, match="no header has one of the columns completion"):
        entries(tmp_path, "a.csv", "question,answer\n1 + 1,2\n")


def test_the_manuals_examples_print_what_they_say(verifier, capsys):
    for example in examples("docs/verifier.md", "python"):
        exec(example.replace("http://127.0.0.1:8701", verifier.server.url), {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"print.*  # (.*)", example)


def test_the_manuals_pairs_of_answers_compare_as_it_says():
    section = (ROOT / "docs/verifier.md").read_text().partition("### Comparing it")[2]
    rows = [line.split(" | ") for line in section.split("\n\n")[1].splitlines()[2:]]
    assert rows
    for _, *cells in rows:
        for cell, is_equal in zip(cells, (True, False), strict=True):
            pairs = re.findall("`(.+?)` and `(.+?)`", cell)
            assert {is_right(gold, boxed(answer)) for gold, answer in pairs} == {is_equal}, cell


def test_the_manuals_commands_run(tmp_path):
    [grading] = examples("docs/verifier.md", "sh")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", grading], cwd=tmp_path, env=path, check=True, timeout=300)
    verdicts = map(json.loads, (tmp_path / "verdicts.jsonl").read_text().splitlines())
    assert [verdict["reward"] for verdict in verdicts] == [1, 0]
