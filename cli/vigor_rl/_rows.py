"""Writes rows that are in memory as JSON Lines, which the trainer then reads like any file."""

import datetime
import difflib
import hashlib
import json
import numbers
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vigor_proto import VigorError
from vigor_rl._sections import GivenFile, plain
from vigor_trainer.config.loading import Table
from vigor_trainer.data.config import MAX_ROWS, SourceConfig
from vigor_trainer.store.files import writing

_SOURCE_KEYS = ("rows", *SourceConfig.model_fields)
_A_ROW = 'a row is a dict, such as {"prompt": "…"}'
# Words with no folder and no extension: most likely one of a list of prompts, and not a path.
_SENTENCE = re.compile(r"(?s)[^/\s]++\s(?!.*\.\w+$)[^/]*+")


def replace_rows(data: Table, folder: Path) -> None:
    """Puts a `GivenFile` in `[data]` for each set of rows, and writes it in `folder`."""
    for key in ("train", "eval"):
        if key not in data:
            continue
        given = data[key]
        if isinstance(given, Mapping) and not (_is_a_source(given) or _are_columns(given)):
            if key == "train":
                raise VigorError(
                    f"data.train: give one list of rows, not a dict of {', '.join(map(str, given))}"
                )
            data[key] = {name: _path(rows, key, folder) for name, rows in given.items()}
        elif isinstance(given, list | tuple) and given and all(map(_is_a_source, given)):
            names = [f"{key}-{number}" for number in range(1, len(given) + 1)]
            data[key] = [_source(*each, folder) for each in zip(given, names, strict=True)]
        else:
            data[key] = _source(given, key, folder)


def _is_a_source(entry: Any) -> bool:
    """As opposed to a row. A misspelt key still makes a source's table, which is then refused."""
    if not isinstance(entry, Mapping):
        return isinstance(entry, Iterable | os.PathLike)
    return ("path" in entry or "rows" in entry) and all(
        difflib.get_close_matches(str(key), _SOURCE_KEYS, cutoff=0.8) for key in entry
    )


def _are_columns(given: Mapping[str, Any]) -> bool:
    """As opposed to named sets of rows."""
    lists = [column for column in given.values() if isinstance(column, list | tuple) and column]
    has_cells = any(not isinstance(column[0], Mapping) for column in lists)
    return has_cells and len(lists) == len(given)


def _source(given: Any, name: str, folder: Path) -> Any:
    if not (isinstance(given, Mapping) and _is_a_source(given)):
        return _path(given, name, folder)
    table = dict(given)
    rows = table.pop("rows" if "rows" in table else "path")
    return plain(table) | {"path": _path(rows, name, folder)}


def _path(given: Any, name: str, folder: Path) -> str | GivenFile:
    if isinstance(given, os.PathLike):
        return str(os.fspath(given))
    if not isinstance(given, str):
        return _write(_records(given, name), name, folder)
    if _SENTENCE.fullmatch(given) and not os.path.exists(given):  # noqa: PTH110
        raise VigorError(f"data.{name}: {given!r:.80} is not a file; {_A_ROW}")
    return given


def _records(rows: Any, name: str) -> Iterable[Any]:
    if isinstance(rows, Mapping) and _are_columns(rows):
        if len(lengths := {len(column) for column in rows.values()}) > 1:
            raise VigorError(f"data.{name}: its columns have the lengths {sorted(lengths)}")
        return (dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True))
    # Iterating a table of pandas, Polars or Arrow would give its columns.
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return list(rows.to_dict("records"))
    for method in ("to_dicts", "to_pylist"):
        if hasattr(rows, method):
            return list(getattr(rows, method)())
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise VigorError(f"data.{name}: give a path or a list of rows, not {rows!r:.80}")
    return rows


def _write(rows: Iterable[Any], name: str, folder: Path) -> GivenFile:
    """The source takes the file's name. Other rows get another folder, and so change the config."""
    draft, digest, number = folder / "rows.partial", hashlib.sha256(), 0
    with draft.open("wb") as file:
        for number, row in enumerate(rows, 1):
            if number > MAX_ROWS:
                raise VigorError(f"data.{name} has more than the limit of {MAX_ROWS:,} rows")
            digest.update(line := _line(row, f"data.{name}, row {number}"))
            with writing(draft):
                file.write(line)
    if not number:
        raise VigorError(f"data.{name} has no rows")
    given = GivenFile(Path("rows", short := digest.hexdigest()[:12], f"{name}.jsonl"), short)
    (folder / given.path).parent.mkdir(parents=True, exist_ok=True)
    draft.replace(folder / given.path)
    return given


def _line(row: Any, where: str) -> bytes:
    if not isinstance(row, Mapping):
        raise VigorError(f"{where}: {_A_ROW}, not {row!r:.80}")
    try:
        return _ENCODER.encode(row).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise VigorError(f"{where} cannot be written as JSON: {error}") from None


def _as_json(cell: Any) -> Any:
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if isinstance(cell, Mapping):
        return dict(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=repr)
    if isinstance(cell, numbers.Number | datetime.date | datetime.time | uuid.UUID | Path):
        return str(cell)
    raise TypeError(f"a cell holds a {type(cell).__name__}; use text, numbers, lists and dicts")


_ENCODER = json.JSONEncoder(default=_as_json)
