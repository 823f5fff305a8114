"""Reads rows from files, from Hugging Face datasets and from reasoning-gym."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import IO, Any, cast

from vigor_proto import VigorError
from vigor_proto.errors import first_line
from vigor_trainer.data.config import GYM_PREFIX, HUB_PREFIX, MAX_ROWS, SEEDS_PREFIX
from vigor_trainer.data.gym_source import DEFAULT_SIZE, gym_rows
from vigor_trainer.data.rows import SourceRow, UnusableRow, column_name, parse_json
from vigor_trainer.data.sampled_rows import RESULTS

MAX_ROW_CHARS = 512 * 2**20
MAX_DOCUMENT_CHARS = 2 * 2**30
_LINES_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"


class Source:
    """The rows of a file or dataset.

    A CSV file's header is the first line with a `key_column`. If none is needed, a line that is as
    wide as the rows will do too.
    """

    def __init__(
        self,
        name: str,
        key_columns: Collection[str],
        encoding: str | None,
        gym: Mapping[str, Any] = {},
        needs_key_column: bool = True,
    ) -> None:
        self._gym, self._needs_key_column = gym, needs_key_column
        self._name, self._key_columns, self._encoding = name, key_columns, encoding
        self._rows_read = 0
        self._row_count = 0
        self._text_file: IO[bytes] | None = None

    def __iter__(self) -> Iterator[SourceRow]:
        try:
            for row in self._read():
                self._rows_read += 1
                if self._rows_read > MAX_ROWS:
                    raise VigorError(f"{self._name} has more than the limit of {MAX_ROWS:,} rows")
                yield row
        except UnicodeError:
            raise VigorError(
                f"{self._name} is not {self._encoding or 'UTF-8'} text; "
                'save it as UTF-8, or name its encoding, as in [data] encoding = "cp1252"'
            ) from None
        except (OSError, EOFError, ValueError, zlib.error, csv.Error) as error:
            raise VigorError(
                f"cannot read {self._name}: {getattr(error, 'strerror', 0) or error}"
            ) from None

    def share_read(self) -> float:
        """How much of the source has been read, from 0 to 1."""
        if self._text_file is None:
            return self._rows_read / max(1, self._row_count)
        if self._text_file.closed:
            return 1.0
        return self._text_file.tell() / max(1, Path(self._name).stat().st_size)

    def _read(self) -> Iterator[SourceRow]:
        if self._name.startswith(GYM_PREFIX):
            self._row_count = self._gym.get("size", DEFAULT_SIZE)
            yield from _numbered(gym_rows(self._name.removeprefix(GYM_PREFIX), self._gym))
            return
        if self._name.startswith(SEEDS_PREFIX):
            self._row_count = _seed_count(self._name.removeprefix(SEEDS_PREFIX))
            yield from _numbered({} for _ in range(self._row_count))
            return
        path = Path(self._name)
        if self._name.startswith(HUB_PREFIX) or path.is_dir():
            dataset = _hugging_face(self._name)
            self._row_count = len(dataset)
            yield from _numbered(dataset)
            return
        with path.open("rb") as file:
            magic = file.peek(4)[:4]
            if magic == b"PAR1":
                yield from _numbered(self._parquet(path))
            elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise VigorError(
                    f"{path} is a workbook or an archive; save it as CSV or JSON Lines"
                )
            else:
                self._text_file = file
                is_gzip = magic.startswith(b"\x1f\x8b")
                yield from self._text(gzip.GzipFile(fileobj=file) if is_gzip else file, path)

    def _text(self, data: gzip.GzipFile | io.BufferedReader, path: Path) -> Iterator[SourceRow]:
        with io.TextIOWrapper(data, self._encoding or json.detect_encoding(data.peek(4))) as text:
            looks_like_json = text.read(4096).lstrip().startswith(("{", "["))
            text.seek(0)
            is_json = looks_like_json or {".json", ".jsonl", ".ndjson"} & set(path.suffixes)
            if is_json:
                yield from _json(text, self._key_columns)
            else:
                yield from _csv(text, self._key_columns, self._needs_key_column)

    def _parquet(self, path: Path) -> Iterator[dict[str, Any]]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path) as file:
            self._row_count = file.metadata.num_rows
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()


def _seed_count(count: str) -> int:
    if not (count.isdecimal() and 1 <= int(count) <= MAX_ROWS):
        raise ValueError(f"write {SEEDS_PREFIX}N, with N from 1 to {MAX_ROWS:,}")
    return int(count)


def _row(number: int, record: Any, delimiter: str | None = None) -> SourceRow:
    if not isinstance(record, dict):
        return SourceRow(number, UnusableRow("not an object with named columns"))
    cells = {column_name(name): cell for name, cell in record.items()}
    return SourceRow(number, cells, record, delimiter)


def _numbered(records: Iterable[Any]) -> Iterator[SourceRow]:
    return (_row(number, record) for number, record in enumerate(records, 1))


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_ROW_CHARS + 1):
        if len(line) > MAX_ROW_CHARS:
            raise ValueError(f"a line is over the limit of {MAX_ROW_CHARS:,} characters")
        # Files joined with `cat` keep the mark at the start of each.
        yield line.removeprefix("\ufeff")


def _json(text: IO[str], key_columns: Collection[str]) -> Iterator[SourceRow]:
    first_lines = list(islice(filter(str.strip, _lines(text)), 2))
    text.seek(0)
    if len(first_lines) == 2 and any(map(_is_one_object, first_lines)) and _opens(first_lines[0]):
        return _json_lines(text)
    document = text.read(MAX_DOCUMENT_CHARS + 1)
    if len(document) > MAX_DOCUMENT_CHARS:
        raise ValueError("a JSON document is limited to 2 GB; save it as JSON Lines")
    values = _values(document)
    return _numbered(record for value in values for record in _records(value, key_columns))


def _opens(line: str) -> bool:
    """Whether a first line can start JSON Lines: it does not open a list."""
    return "[" not in line or _is_one_object(line)


def _is_one_object(line: str) -> bool:
    try:
        return isinstance(parse_json(line), dict)
    except UnusableRow:
        return False


def _json_lines(text: IO[str]) -> Iterator[SourceRow]:
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            try:
                yield _row(number, parse_json(line))
            except UnusableRow as fault:
                yield SourceRow(number, fault)


def _values(document: str) -> Iterator[Any]:
    """One value, or several in a row, as `jq` writes them."""
    decoder, space = json.JSONDecoder(strict=False), cast(Any, json.decoder).WHITESPACE
    position = 0
    while (position := space.match(document, position).end()) < len(document):
        try:
            value, position = decoder.raw_decode(document, position)
        except RecursionError:
            raise ValueError("its JSON is nested too deeply") from None
        yield value


def _records(value: Any, key_columns: Collection[str]) -> list[Any]:
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and not value.keys() >= set(RESULTS):
        tables = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        # A wrapper such as {"data": [...]}, as opposed to one row with messages or test cases.
        if len(tables) == 1 and "role" not in (first := tables[0][0]):
            is_row = _has_any(value, key_columns) and not _has_any(first, key_columns)
            return [value] if is_row else tables[0]
    return [value]


def _has_any(record: dict[str, Any], columns: Collection[str]) -> bool:
    return any(column_name(name) in columns for name in record)


def _csv(text: IO[str], key_columns: Collection[str], needs_one: bool) -> Iterator[SourceRow]:
    csv.field_size_limit(MAX_ROW_CHARS)
    if not needs_one:
        key_columns = [*key_columns, *_last_heading(islice(_lines(text), 2 * _LINES_ABOVE_HEADER))]
        text.seek(0)
    lines = _lines(text)
    above, header, delimiter = _find_header(lines, key_columns)
    plain_header = list(map(column_name, header))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                yield SourceRow(
                    number, UnusableRow(f"more cells than the header; quote any {delimiter!r}")
                )
            elif any(map(str.strip, cells)) and list(map(column_name, cells)) != plain_header:
                named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                yield _row(number, named, delimiter)
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"the row on line {number} has a stray quote ({error})") from None


def _last_heading(lines: Iterable[str]) -> list[str]:
    """The last cell of the first line that is as wide as most, which a title is not."""
    filled = [line for line in lines if line.strip(f"{_DELIMITERS} \r\n")]
    tables = [
        list(csv.reader((line.rstrip(f"{each} \r\n") for line in filled), delimiter=each))
        for each in _DELIMITERS
    ]
    widths = [median_low(map(len, rows)) if rows else 0 for rows in tables]
    rows = tables[widths.index(max(widths))]
    return [column_name(row[-1]) for row in rows if len(row) >= max(widths)][:1]


def _find_header(lines: Iterator[str], key_columns: Collection[str]) -> tuple[int, list[str], str]:
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER + 1), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            if any(name in key_columns for name in header):
                if twice := {name for name in header if name and header.count(name) > 1}:
                    raise ValueError(f"its header has the column {min(twice)!r} twice")
                return number, [cell.strip() for cell in cells], delimiter
    raise ValueError(
        f"no header has one of the columns {', '.join(key_columns)}; "
        'name yours, as in [data] columns = { question = "…", answer = "…" }'
    )


def _hugging_face(source: str) -> Collection[dict[str, Any]]:
    import datasets

    if source.startswith(HUB_PREFIX):
        *name_and_config, split = source.removeprefix(HUB_PREFIX).split(":")
        if len(name_and_config) not in (1, 2):
            raise ValueError("write hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT")
        try:
            loaded = datasets.load_dataset(*name_and_config, split=split)
        except Exception as error:  # The hub's client raises many unrelated types.
            raise ValueError(first_line(error)) from None
    else:
        loaded = datasets.load_from_disk(source)
    if isinstance(loaded, dict):
        raise ValueError(f"it has the splits {', '.join(loaded)}; name the folder of one")
    return cast(Collection[dict[str, Any]], loaded)
