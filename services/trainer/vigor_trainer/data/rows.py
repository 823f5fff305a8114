"""A row of a dataset, before anyone knows what its columns mean."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any


class UnusableRow(ValueError):
    """One row is at fault. It is reported, and the others go on."""


@dataclass(frozen=True)
class Row:
    number: int
    """Where a person finds it: the line of a text file, or else its place, from 1."""
    cells: dict[str, Any] | UnusableRow
    written: dict[str, Any] = field(default_factory=dict)
    """The same cells, under the names as the file spells them."""
    semicolons: bool = False
    """It came from a CSV file with semicolons, where a comma may be the decimal mark."""


def column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise UnusableRow(f"not JSON: {getattr(error, 'msg', error)}") from None


def structured(cell: Any) -> Any:
    """A list or table, also where the file holds it as JSON text or, from pandas, as a repr."""
    if not isinstance(cell, str):
        return cell
    try:
        return parse_json(cell)
    except UnusableRow as not_json:
        try:
            return ast.literal_eval(cell)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise not_json from None
