"""A JSON Lines file whose lines are in the order of their `step`."""

import bisect
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vigor_trainer.store.files import replacing, writing

Line = dict[str, Any]
_COPY_BYTES = 2**20


class StepLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, lines: Iterable[Line]) -> None:
        """Syncs the lines to the disk, so that a later checkpoint is never ahead of the log."""
        with writing(self.path), self.path.open("a", encoding="ascii") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())

    def read(self) -> list[Line]:
        return [line for line, _ in self.read_from(0)]

    def read_from(self, offset: int) -> Iterator[tuple[Line, int]]:
        """Each whole line after that byte, with the offset of its end. Damaged ones are skipped."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for text in file:
                offset += len(text)
                if text.endswith(b"\n") and (line := _parsed(text)):
                    yield line, offset

    def has_damaged_end(self) -> bool:
        """Whether anything but white space follows the last whole line."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            file.seek(self._start_of(sys.maxsize))
            return bool(file.read(_COPY_BYTES).strip())

    def since(self, step: int) -> Iterator[Line]:
        """The lines of that step and of later ones, found without reading the earlier ones."""
        return (line for line, _ in self.read_from(self._start_of(step)))

    def of_step(self, step: int) -> Iterator[Line]:
        return itertools.takewhile(lambda line: line["step"] == step, self.since(step))

    def put(self, line: Line) -> None:
        """Rewrites the line of its step, or adds it. Earlier lines keep their offsets.

        The earlier lines are copied, unparsed, to a new file: a kill during a write in place could
        lose a step that a checkpoint already holds.
        """
        left, later = self._start_of(line["step"]), list(self.since(line["step"] + 1))
        with replacing(self.path) as draft, draft.open("wb") as new, self.path.open("ab+") as old:
            old.seek(0)
            while chunk := old.read(min(left, _COPY_BYTES)):
                left -= new.write(chunk)
            new.writelines(json.dumps(each).encode() + b"\n" for each in (line, *later))

    def forget_after(self, step: int) -> None:
        """Drops the steps that a resume will take again, and a line that a kill cut short."""
        if self.path.exists():
            with writing(self.path):
                os.truncate(self.path, self._start_of(step + 1))

    def _start_of(self, step: int) -> int:
        """Where the last whole line of an earlier step ends, by binary search."""

        def is_past(offset: int) -> bool:
            # The rest of a line is never valid JSON, so reading from its middle skips it.
            found = next(self.read_from(offset), None)
            return found is None or found[0]["step"] >= step

        size = self.path.stat().st_size if self.path.exists() else 0
        past = bisect.bisect_left(range(size), True, key=is_past)
        return next(self.read_from(past - 1))[1] if past else 0


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
        step = int(line["step"])  # A data frame may have saved it as 3.0.
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return dict(line, step=step) if step == line["step"] else None


def numbers_in(line: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Its numbers, with nested ones named like `time/push`."""
    flat: dict[str, float] = {}
    for name, value in line.items():
        if isinstance(value, int | float):
            flat[prefix + name] = value
        elif isinstance(value, dict):
            flat |= numbers_in(value, f"{prefix}{name}/")
    return flat
