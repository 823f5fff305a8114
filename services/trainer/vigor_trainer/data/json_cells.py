"""Writes cells that JSON has no type for, such as dates and bytes, and reads them back."""

import base64
import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

CellPath = tuple[str | int, ...]
CellTypes = list[tuple[CellPath, str]]
"""The place and the type of each value that was converted, inner values first."""


class _Conversion(NamedTuple):
    kind: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


# `datetime` comes before `date`, which is its base class.
_CONVERSIONS = {
    "bytes": _Conversion(bytes, lambda cell: base64.b64encode(cell).decode(), base64.b64decode),
    "datetime": _Conversion(datetime, datetime.isoformat, datetime.fromisoformat),
    "date": _Conversion(date, date.isoformat, date.fromisoformat),
    "time": _Conversion(time, time.isoformat, time.fromisoformat),
    "seconds": _Conversion(timedelta, timedelta.total_seconds, lambda s: timedelta(seconds=s)),
    "decimal": _Conversion(Decimal, str, Decimal),
    "uuid": _Conversion(UUID, str, UUID),
    "tuple": _Conversion(tuple, list, tuple),
    "infinite": _Conversion(float, str, float),
}
_NAN = "nan"


def as_json(cell: Any, types: CellTypes, path: CellPath = ()) -> Any:
    """Adds to `types` what it converts. Any other object, such as an image, becomes None."""
    if cell is None or isinstance(cell, str | int):
        return cell
    if isinstance(cell, float) and math.isfinite(cell):
        return cell
    if isinstance(cell, float) and math.isnan(cell):
        types.append((path, _NAN))
        return None
    if isinstance(cell, dict):
        return {key: as_json(value, types, (*path, key)) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        items = [as_json(item, types, (*path, place)) for place, item in enumerate(cell)]
        if isinstance(cell, list):
            return items
        cell = tuple(items)
    for name, conversion in _CONVERSIONS.items():
        if isinstance(cell, conversion.kind):
            types.append((path, name))
            return conversion.write(cell)
    return None


def restore_types(columns: dict[str, Any], types: CellTypes) -> None:
    """In place. A cell that the user has removed or rewritten since is left as it is."""
    for path, name in types:
        try:
            holder: Any = columns
            for key in path[:-1]:
                holder = holder[key]
            cell = holder[path[-1]]
            is_nan = name == _NAN and cell is None
            holder[path[-1]] = math.nan if is_nan else _CONVERSIONS[name].read(cell)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
            continue
