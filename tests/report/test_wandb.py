"""The real `wandb` package, offline. The test reads back what it would upload."""

import json
import struct
import sys

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.written_runs import WrittenRun, chat, group, rollout, sums
from vigor_trainer.loop import wandb_sink

_BLOCK, _HEADER = 32768, 7
_WHOLE, _LAST = 1, 4


def records(path):
    """A `.wandb` file is a log in LevelDB's format, after a header of its own."""
    data, at, pieces = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        if (room := -at % _BLOCK) < _HEADER:
            at += room
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + _HEADER : at + _HEADER + size]
        at += _HEADER + size
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def test_every_step_has_its_metrics_and_ever_fewer_have_a_table(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= dict.fromkeys(("DATA_DIR", "CACHE_DIR", "CONFIG_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(wandb_sink, "_GROWTH", 2)
    monkeypatch.setattr(sys, "argv", [sys.argv[0], "--engine.env.HF_TOKEN=hunter2"])
    run = WrittenRun(tmp_path / "run", logging={"wandb_project": "sums"})
    # Golds of three types, and a part that only one rollout has.
    odd = group("odd", chat("?"), [rollout(0, "<b>", True, rewards={"style": 0.5})])
    with wandb_sink.wandb_sink(run.config, run.record, pytest.fail) as log:
        log({"step": 0, "eval_reward": 0.25})
        for step in range(1, 7):
            log(run.add_step([sums(step, [2 * step, None]), (odd, [1]), (sums(9, [0])[0], 18)]))

    [stored] = run.folder.path.glob("wandb/offline-run-*/*.wandb")
    written = list(records(stored))
    assert not any("hunter2" in str(each) for each in written)
    history = [values(each.history.item) for each in written if each.HasField("history")]
    assert [each["_step"] for each in history] == list(range(7))
    assert (history[0]["eval_reward"], history[6]["time/train"]) == (0.25, 0.5)
    assert [each["_step"] for each in history if "samples.path" in each] == [1, 2, 4]
    summary = {k: v for each in written for k, v in values(each.summary.update).items()}
    table = json.loads((stored.parent / "files" / summary["samples"]["path"]).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["answer"], row["rewards/style"]) for row in rows] == [
        *(("12", None), ("12", None), ("[1]", 0.5), ("18", None))
    ]
    first = {"step": 6, "question": "What is 6 + 6?", "completion": "It is 12.", "advantage": 0.5}
    assert rows[0].items() >= (first | {"found_answer": "12", "detail": "answer: 12"}).items()
