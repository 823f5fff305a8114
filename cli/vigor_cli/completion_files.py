"""Reads a file of completions. Its tasks are in any layout that training data may have."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from vigor_proto.errors import VigorError, describe_faults, field_faults
from vigor_proto.verify import VerifyItem
from vigor_trainer.data import DataConfig
from vigor_trainer.data.layouts import read_task
from vigor_trainer.data.rows import Row, UnusableRow, structured
from vigor_trainer.data.sources import read_rows

_ONE = ("completion", "response", "output", "generation")
_SEVERAL = tuple(name + "s" for name in _ONE)


class Entry(NamedTuple):
    row: int
    item: VerifyItem | str
    """Or why the row cannot be graded."""


def read_entries(source: str, config: DataConfig) -> Iterator[Entry]:
    for row in _rows(source, config.encoding):
        try:
            yield Entry(row.number, _item(row, config))
        except UnusableRow as fault:
            yield Entry(row.number, str(fault))
        except ValidationError as error:
            yield Entry(row.number, describe_faults(field_faults(error.errors())))


def _rows(source: str, encoding: str | None) -> Iterator[Row]:
    try:
        yield from read_rows(source, _ONE + _SEVERAL, encoding)
    except VigorError as error:
        # The reader's examples are lines of a training config, which this command has none of.
        raise VigorError(re.sub(r"(; name yours)?, as in \[data\].*", "", str(error))) from None


def _item(row: Row, config: DataConfig) -> VerifyItem:
    if isinstance(row.cells, UnusableRow):
        raise row.cells
    column = next((name for name in _ONE + _SEVERAL if row.cells.get(name) is not None), None)
    if column is None:
        raise UnusableRow(f"no completion: name its column {', '.join(_ONE)} or a plural of one")
    cell = structured(row.cells[column]) if column in _SEVERAL else row.cells[column]
    task = read_task(row.cells, config, row.written)
    if row.semicolons and task.type == "math" and re.fullmatch(r"-?[\d. ]*\d,\d+", task.answer):
        raise UnusableRow(f"the comma in {task.answer!r} may be a decimal mark; write 3.5 or 3, 5")
    return VerifyItem(task=task, completions=_texts(cell), prompt=row.cells.get("prompt"))


def _texts(cell: Any) -> list[str]:
    match cell:
        case str() | int() | float():
            return [str(cell)]
        case [*_, {"role": _, "content": str(reply)}]:
            return [reply]
        case [_, *_]:
            return [text for part in cell for text in _texts(part)]
    raise UnusableRow("a completion that is neither text nor messages")
