"""A JSON Lines file whose lines are in the order of their `step`."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vigor_trainer.store.files import replace_text, writing


class StepLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, lines: Iterable[dict[str, Any]]) -> None:
        """Syncs the lines to the disk, so that a later checkpoint is never ahead of the log."""
        with writing(self.path), self.path.open("a", encoding="ascii") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())

    def read(self) -> list[dict[str, Any]]:
        return [line for line, _ in self._lines_and_ends()]

    def put(self, line: dict[str, Any]) -> None:
        """Rewrites the line of its step, or adds it."""
        lines = {each["step"]: each for each in [*self.read(), line]}.values()
        replace_text(self.path, "".join(json.dumps(each) + "\n" for each in lines))

    def forget_after(self, step: int) -> None:
        """Drops the steps that a resume will take again, and a line that a kill cut short."""
        kept = max((end for line, end in self._lines_and_ends() if line["step"] <= step), default=0)
        if self.path.exists():
            with writing(self.path):
                os.truncate(self.path, kept)

    def _lines_and_ends(self) -> Iterator[tuple[dict[str, Any], int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                except ValueError:
                    continue
                if text.endswith(b"\n") and isinstance(line, dict) and "step" in line:
                    yield line, file.tell()
