"""The rows that `vigor sample` writes, which must read back into the same prompts and tasks.

Such a row has its original columns and its results. Reading takes the results off again, so that
no reward function or agent is shown the correct completions. Where the columns alone would read
differently, one more column holds a `RowOrigin`.
"""

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import ValidationError

from vigor_proto.base import Reply
from vigor_trainer.data.config import MAX_SOURCES, DataConfig, SourceConfig
from vigor_trainer.data.json_cells import CellTypes, as_json, restore_types
from vigor_trainer.data.rows import Cells, SourceRow, UnusableRow, column_name, is_empty

ORIGIN = "vigor_origin"
RESULTS = ("pass_rate", "rollouts", "correct_completions")
EPISODES = "correct_episodes"
_ADDED = (*RESULTS, EPISODES, ORIGIN)
_NOT_ABOUT_ROWS = {"path", "name", "weight", "encoding"}


class RowOrigin(Reply):
    """Stored as JSON text, which passes unchanged through CSV, Parquet and pandas."""

    source: str | None = None
    """The name of its source, if it came from one of several."""
    settings: dict[str, Any] = {}
    """The keys that its source set for itself, such as `instruction`."""
    delimiter: str | None = None
    """Of the CSV file that it came from, if that decides how its numbers are read."""
    replaced: dict[str, Any] = {}
    """Its own columns that had the name of a result."""
    types: CellTypes = []


class OriginalRow(NamedTuple):
    """A row as it was before it was ever sampled."""

    row: SourceRow
    config: DataConfig
    """The settings to read it with."""
    origin: RowOrigin = RowOrigin()
    results: Cells = {}
    """The columns that were taken off."""

    def results_key(self) -> str:
        """A short digest of its earlier results. Empty if it has none."""
        return f"{zlib.crc32(ascii(self.results).encode()):08x}" if self.results else ""

    def columns(self, source: str | None) -> dict[str, Any]:
        """To write beside new results. `source` names its source, if that is one of several."""
        types: CellTypes = []
        columns: dict[str, Any] = as_json(self.row.written, types)
        table = self.config.table
        own = table.model_dump(mode="json", exclude=_NOT_ABOUT_ROWS) if table else {}
        origin = RowOrigin(
            source=self.origin.source or source,
            settings=self.origin.settings | own,
            delimiter=self.row.delimiter if self.config.decimal_comma else None,
            replaced={name: columns.pop(name) for name in _ADDED if name in columns},
            types=types,
        ).model_dump_json(exclude_defaults=True)
        return columns if origin == "{}" else columns | {ORIGIN: origin}


class RowRestorer:
    """For one source. A row that was never sampled passes through it unchanged."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._config_for = lru_cache(MAX_SOURCES)(self._with_settings)

    def original(self, row: SourceRow) -> OriginalRow:
        written = row.written
        if ORIGIN not in written and not all(name in written for name in RESULTS):
            return OriginalRow(row, self._config)
        try:
            stored = written.get(ORIGIN)
            origin = RowOrigin() if is_empty(stored) else RowOrigin.model_validate_json(str(stored))
            config = self._config_for(origin.model_dump_json(include={"settings"}))
        except ValidationError:
            raise UnusableRow(f"its column {ORIGIN} is damaged") from None
        hidden = set(_ADDED) - config.named_columns()
        columns = {name: cell for name, cell in written.items() if name not in hidden}
        columns |= origin.replaced
        restore_types(columns, origin.types)
        cells = {column_name(name): cell for name, cell in columns.items()}
        restored = SourceRow(row.number, cells, columns, origin.delimiter or row.delimiter)
        return OriginalRow(restored, config, origin, {name: written.get(name) for name in RESULTS})

    def is_of_another_source(self, original: OriginalRow) -> bool:
        """A table with a name takes its own rows from a sampled mix, so the mix stays as it was."""
        name = self._config.table and self._config.table.name
        return bool(name) and original.origin.source not in (None, name)

    def _with_settings(self, origin: str) -> DataConfig:
        """The row's settings outrank those of `[data]`, and the table being read outranks both."""
        stored = RowOrigin.model_validate_json(origin).settings
        settings = SourceConfig.model_validate(stored | {"path": ""}).own_settings()
        table = self._config.table
        return self._config.model_copy(update=settings | (table.own_settings() if table else {}))
