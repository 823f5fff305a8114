"""A row that `vigor sample` has written reads back into the prompt and the task that it had."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.layout_rows import READ
from tests.support.written_runs import sums
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.data import DataConfig, rendering
from vigor_trainer.data.loading import Loader
from vigor_trainer.sample_command.fine_tuning import _pairs
from vigor_trainer.sample_command.results import ResultMaker

RESULTS = {"pass_rate": 0.5, "rollouts": 2, "correct_completions": ["It is 52."]}
CUSTOM = {"type": "custom", "name": "reward"}


class Characters:
    chat_template = None

    def encode(self, text, **_):
        return list(map(ord, text))


def read(config):
    return list(Loader(config.train_sources, Characters(), None, keep_rows=True).rows(set()))


def meaning(rows):
    """As text, in which NaN equals itself."""
    return [repr((row.example.tokens, row.example.task, row.example.written)) for row in rows]


def write(path, rows):
    path.write_text("".join(json.dumps(row, allow_nan=False) + "\n" for row in rows))
    return str(path)


def sampled(config, path):
    is_mix = len(config.train_sources) > 1
    columns = (row.original.columns(row.example.source if is_mix else None) for row in read(config))
    return config.model_copy(update={"train": write(path, (row | RESULTS for row in columns))})


def assert_round_trip(config, folder):
    """Returns the rows as first written."""
    once = sampled(config, folder / "once.jsonl")
    assert meaning(read(once)) == meaning(read(config))
    sampled(once, folder / "twice.jsonl")
    assert (folder / "twice.jsonl").read_text() == (folder / "once.jsonl").read_text()
    return list(map(json.loads, (folder / "once.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", READ)
def test_every_layout_comes_back_with_only_its_results_added(name, tmp_path):
    cells = READ[name].cells
    config = DataConfig(train=write(tmp_path / "rows.jsonl", [cells, cells]))
    assert assert_round_trip(config, tmp_path) == [cells | RESULTS]


def test_a_reward_function_gets_the_same_row_and_no_correct_completion(tmp_path):
    row = {"Question": "Name a prime.", "turns": [{"text": "a"}], "pass_rate": "low"}
    config = DataConfig(train=write(tmp_path / "rows.jsonl", [row, row]), task=CUSTOM)
    [written] = assert_round_trip(config, tmp_path)
    assert written["pass_rate"] == 0.5


def test_a_template_may_ask_for_a_result(tmp_path):
    train = write(tmp_path / "rows.jsonl", [{"prompt": "1 + 1", "answer": "2"} | RESULTS])
    [row] = read(DataConfig(train=train, template="{prompt} ({pass_rate})"))
    assert row.example.prompt == "1 + 1 (0.5)"


def test_parquet_cells_that_json_lacks_come_back_as_they_were(tmp_path):
    row = {
        "question": "When?",
        "blob": b"\xff\x00",
        "day": date(2024, 2, 29),
        "inner": [{"at": datetime(2024, 2, 29, 1, 2, 3), "clock": time(4, 5)}],
        "took": timedelta(seconds=1.5),
        "price": Decimal("1.50"),
        "scores": [float("nan"), float("-inf"), 0.5],
    }
    table = pyarrow.Table.from_pylist([row])
    pairs = pyarrow.array([[("a", b"1")]], pyarrow.map_(pyarrow.string(), pyarrow.binary()))
    pyarrow.parquet.write_table(table.append_column("pairs", pairs), tmp_path / "rows.parquet")
    train, template = str(tmp_path / "rows.parquet"), "{prompt} {inner} {day}"
    config = DataConfig(train=train, template=template, task={"type": "episode"})
    [written] = assert_round_trip(config, tmp_path)
    assert (written["day"], written["blob"], written["price"]) == ("2024-02-29", "/wA=", "1.50")


def test_a_spreadsheets_decimal_commas_keep_their_meaning(tmp_path):
    (tmp_path / "rows.csv").write_bytes("Question;Answer\nCafé?;3,5\nB?;1.250\n".encode("cp1252"))
    config = DataConfig(train=str(tmp_path / "rows.csv"), decimal_comma=True, encoding="cp1252")
    assert [row.example.task.answer for row in read(config)] == ["3.5", "1250"]
    assert assert_round_trip(config, tmp_path)[0]["Answer"] == "3,5"


def test_rows_without_columns_stay_distinct(tmp_path):
    config = DataConfig(train="seeds:3").for_agent(may_score=True)
    assert assert_round_trip(config, tmp_path) == [RESULTS] * 3


def test_generated_problems_keep_their_settings(tmp_path):
    pytest.importorskip("reasoning_gym")
    gym = {"size": 2, "max_numbers": 4}
    config = DataConfig(train=[{"path": "gym:countdown", "gym": gym}])
    assert len(assert_round_trip(config, tmp_path)) == 2


@pytest.fixture
def tables(tmp_path):
    sums = write(tmp_path / "sums.jsonl", [{"q": "1 + 1?", "a": "2"}] * 2)
    words = write(tmp_path / "words.jsonl", [{"question": "Say hi."}])
    own = {
        "columns": {"question": "q", "answer": "a"},
        "instruction": "Box it.",
        "keep_repeats": True,
    }
    return [
        {"name": "sums", "path": sums, "weight": 3, **own},
        {"name": "words", "path": words, "task": CUSTOM, "system_prompt": ""},
    ]


def test_a_mix_reads_back_as_one_file_or_as_its_sources(tables, tmp_path):
    config = DataConfig(train=tables, system_prompt="Be brief.")
    assert len(assert_round_trip(config, tmp_path)) == 3
    moved = [table | {"path": str(tmp_path / "twice.jsonl")} for table in tables]
    again = read(DataConfig(train=moved, system_prompt="Be brief."))
    assert meaning(again) == meaning(read(config))
    assert [row.example.source for row in again] == ["sums", "sums", "words"]


def test_a_table_that_reads_a_sampled_mix_has_the_last_word(tables, tmp_path):
    path = sampled(DataConfig(train=tables), tmp_path / "once.jsonl").train
    rows = read(DataConfig(train=[{"name": "sums", "path": path, "instruction": "Hurry."}]))
    assert [row.example.prompt[-1]["content"] for row in rows] == ["1 + 1?\n\nHurry."] * 2
    with pytest.raises(VigorError, match="sampled sources sums, words, and a table with a name"):
        read(DataConfig(train=[{"name": "all", "path": path}]))


@pytest.mark.parametrize("origin", ["{", '{"settings": {"instruction": 3}}', '{"types": 1}'])
def test_a_damaged_origin_costs_its_row(origin, tmp_path):
    row = {"question": "1 + 1?", "answer": "2", "vigor_origin": origin}
    with pytest.raises(VigorError, match="its column vigor_origin is damaged"):
        read(DataConfig(train=write(tmp_path / "rows.jsonl", [row])))


def test_a_fine_tuning_pair_has_all_that_its_row_gave_the_chat_template(tmp_path, monkeypatch):
    monkeypatch.setattr(Characters, "chat_template", "any")
    template = SimpleNamespace(render=lambda messages, options: "Add.")
    monkeypatch.setattr(rendering, "ChatTemplate", lambda *_: template)
    tools, asked = [{"name": "add"}], [{"role": "user", "content": "Add."}]
    cells = {"prompt": asked, "tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
    data = {"train": write(tmp_path / "rows.jsonl", [cells]), "task": CUSTOM}
    data["chat_template_kwargs"] = {"enable_thinking": True, "effort": "low"}
    config = Config.model_validate({"model": {"name": "any"}, "data": data})
    maker = ResultMaker(config, SimpleNamespace(until_correct=None), None)
    result = maker.of(*read(config.data), sums(1, [2])[0])
    [pair] = _pairs(json.loads(result.line), json.loads(result.for_fine_tuning))
    assert pair["tools"] == tools
    assert pair["chat_template_kwargs"] == {"enable_thinking": False, "effort": "low"}
