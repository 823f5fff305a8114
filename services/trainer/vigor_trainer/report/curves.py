"""Every number of `metrics.jsonl` as a curve, in memory that does not grow with the run."""

import base64
import math
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

AXES = ("step", "total_rollouts", "total_s")
MOST_POINTS = 8192
MOST_CURVES = 600
_LONGEST_NAME = 300


class Curves:
    """Past `MOST_POINTS` lines, a point is the mean of two lines, then of four, and so on."""

    def __init__(self) -> None:
        self.lines = 0
        self.has_too_many = False
        self._lines_per_point = 1
        self._sums: dict[str, array[float]] = {}
        self._counts: dict[str, array[float]] = {}

    @property
    def numbers(self) -> int:
        return math.ceil(self.lines / self._lines_per_point) * len(self._sums)

    def add(self, values: Mapping[str, float]) -> None:
        """`values` has each of `AXES`, and only finite numbers."""
        if self.lines == MOST_POINTS * self._lines_per_point:
            self._lines_per_point *= 2
            for columns in (self._sums, self._counts):
                columns |= {k: array("d", _merged(c, 2).tobytes()) for k, c in columns.items()}
        point = self.lines // self._lines_per_point
        self.lines += 1
        for name, value in values.items():
            if name not in self._sums:
                if len(self._sums) == MOST_CURVES or len(name) > _LONGEST_NAME:
                    self.has_too_many = True
                    continue
                self._sums[name], self._counts[name] = array("d"), array("d")
            sums, counts = self._sums[name], self._counts[name]
            if (missing := point + 1 - len(sums)) > 0:
                sums.frombytes(bytes(8 * missing))
                counts.frombytes(bytes(8 * missing))
            sums[point] += value
            counts[point] += 1

    def for_page(self, most_numbers: int) -> dict[str, Any]:
        """Curves are base64 of 32-bit floats, with NaN for no value. Axes need 64 bits."""
        merge = max(1, math.ceil(self.numbers / most_numbers))
        width = self._lines_per_point * merge
        encoded = {}
        for name in self._sums:
            means = np.full(math.ceil(self.lines / width), np.nan)
            with np.errstate(all="ignore"):
                found = _merged(self._sums[name], merge) / _merged(self._counts[name], merge)
                means[: len(found)] = found
                packed = means.astype("<f8" if name in AXES else "<f4").tobytes()
            encoded[name] = base64.b64encode(packed).decode()
        axes = {name: encoded.pop(name, "") for name in AXES}
        return {"axes": axes, "values": encoded, "lines_per_point": width}


def _merged(column: "array[float]", size: int) -> Any:
    """The sums of each `size` neighbours."""
    return np.add.reduceat(np.array(column), np.arange(0, len(column), size))
