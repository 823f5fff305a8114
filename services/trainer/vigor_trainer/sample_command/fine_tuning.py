"""`--sft`: the correct completions as prompt and completion pairs, in the form that TRL reads."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vigor_proto import VigorError
from vigor_trainer.data.sampled_rows import EPISODES
from vigor_trainer.sample_command.store import SampleStore, checksum_of
from vigor_trainer.store.files import replacing, writing

Pair = dict[str, Any]


def require_own_export(path: Path, store: SampleStore) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (path.exists() and (size := path.stat().st_size)):
            return
        with path.open("rb") as file:
            if checksum_of(file, size) not in store.state.exports:
                raise VigorError(f"{path} exists; choose another --sft, or delete that file")


def export_pairs(path: Path, store: SampleStore) -> int:
    """Returns how many were written."""
    require_own_export(path, store)
    count = checksum = 0
    with replacing(path) as draft:
        with draft.open("wb") as file:
            for row, facts in _rows_with_facts(store):
                for line in dict.fromkeys(map(json.dumps, _pairs(row, facts))):
                    file.write(encoded := line.encode() + b"\n")
                    count, checksum = count + 1, zlib.crc32(encoded, checksum)
        store.state.exports = list({*store.state.exports, checksum})
        store.commit()
    return count


def _rows_with_facts(store: SampleStore) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    with store.output.open("rb") as file:
        lines = enumerate(file, 1)
        for wanted, facts in store.fine_tuning_facts():
            line = next(line for number, line in lines if number == wanted)
            yield json.loads(line), json.loads(facts)


def _pairs(row: dict[str, Any], facts: dict[str, Any]) -> Iterator[Pair]:
    for place in facts["whole"]:
        if EPISODES in row:
            yield from _turn_pairs(row[EPISODES][place])
        else:
            yield _pair(facts["prompt"], row["correct_completions"][place], facts["options"])


def _pair(prompt: str | list[dict[str, Any]], completion: str, options: dict[str, Any]) -> Pair:
    if isinstance(prompt, str):
        return {"prompt": prompt, "completion": completion}
    if prompt[-1]["role"] == "assistant":  # The row began the reply, and the model continued it.
        prompt, completion = prompt[:-1], prompt[-1]["content"] + completion
    pair: Pair = {"prompt": prompt, "completion": [{"role": "assistant", "content": completion}]}
    others = {name: value for name, value in options.items() if name != "tools"}
    columns = {"tools": options.get("tools"), "chat_template_kwargs": others}
    return pair | {name: value for name, value in columns.items() if value}


def _turn_pairs(turns: list[dict[str, Any]]) -> Iterator[Pair]:
    """One for each turn, with exactly the text that the model saw and wrote."""
    so_far: list[str] = []
    for turn in turns:
        prompt = ("" if turn["parent"] is None else so_far[turn["parent"]]) + turn["context"]
        so_far.append(prompt + turn["reply"])
        if turn["finish_reason"] == "stop":
            yield {"prompt": prompt, "completion": turn["reply"]}
