"""The output file, and beside it a database that says how far the sample has come.

A result goes into the database as soon as it is known. Its line moves to the output once all
earlier rows have theirs, so the output keeps the order of the data. The database holds those bytes
before they are appended: after a kill, the output lacks only their end, and is completed.
"""

import contextlib
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Self

from pydantic import Field

from vigor_proto import VigorError
from vigor_proto.base import Reply
from vigor_trainer.config import Config
from vigor_trainer.sample_command.basis import SampleBasis, ServedWeights
from vigor_trainer.sample_command.results import RowFailure, RowResult
from vigor_trainer.sample_command.summary import SampleCounts
from vigor_trainer.store.files import writing
from vigor_trainer.store.locking import locked

_FORMAT = 1
_DATABASE = "progress.sqlite"
_BYTES_AT_ONCE = 1 << 24
# The sampling process of a command that was just killed may hold the database a moment longer.
_LOCK_WAIT_S = 30
_TABLES = {
    "state": "id INTEGER PRIMARY KEY, json TEXT, tail BLOB",
    "waiting": "position INTEGER PRIMARY KEY, line BLOB, for_fine_tuning TEXT",
    "failed": "position INTEGER PRIMARY KEY, cause TEXT",
    "fine_tuning": "line_number INTEGER PRIMARY KEY, json TEXT",
}


class SampleState(Reply):
    basis: SampleBasis
    file_stamps: list[tuple[int, int]] = Field(default_factory=list)
    served: ServedWeights | None = None
    counts: SampleCounts = Field(default_factory=SampleCounts)
    settled: int = 0
    """Each row up to this position is written, outside the band, left out, or in `failed`."""
    lines: int = 0
    size: int = 0
    checksum: int = 0
    """Of the output, as `size` is, without the bytes that are being appended."""
    open_batches: list[str] = Field(default_factory=list)
    exports: list[int] = Field(default_factory=list)
    """The checksum of each file that `--sft` has written."""


def progress_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.progress")


def require_own_file(output: Path) -> None:
    if (
        output.exists()
        and output.stat().st_size
        and not (progress_folder(output) / _DATABASE).exists()
    ):
        raise _not_ours(output)


def claimed(output: Path) -> contextlib.AbstractContextManager[None]:
    return locked(progress_folder(output), "`vigor sample`", "--output")


def checksum_of(file: IO[bytes], size: int) -> int:
    """Of the next `size` bytes."""
    checksum = 0
    while block := file.read(min(size, _BYTES_AT_ONCE)):
        checksum, size = zlib.crc32(block, checksum), size - len(block)
    return checksum


class SampleStore:
    state: SampleState

    def __init__(self, output: Path, database: sqlite3.Connection) -> None:
        self.output, self._database = output, database
        self._tail = b""
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > _FORMAT:
            raise VigorError(
                f"{progress_folder(output)} has format {version}, and this vigor-rl reads up to "
                f"{_FORMAT}; upgrade it"
            )
        database.execute("PRAGMA auto_vacuum = FULL")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA user_version = {_FORMAT}")
        for name, columns in _TABLES.items():
            database.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
        stored = database.execute("SELECT json, tail FROM state").fetchone()
        self._has_begun = stored is not None
        if stored:
            self.state, self._tail = SampleState.model_validate(json.loads(stored[0])), stored[1]

    @classmethod
    @contextlib.contextmanager
    def opened(cls, output: Path) -> Iterator[Self]:
        path = progress_folder(output) / _DATABASE
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_WAIT_S)) as database:
                yield cls(output, database)
        except sqlite3.Error as error:
            raise VigorError(f"cannot use {path}: {error}") from None

    def begin(self, basis: SampleBasis, config: Config) -> None:
        """Starts afresh or resumes. Refuses where either would lose or mix up results."""
        if self._has_begun and self.output.exists():
            self._complete_output()
            if not (changes := self.state.basis.changes(basis, config)):
                return
            if self.state.counts.rows:
                raise VigorError(
                    f"{self.output} cannot be continued, since {'; '.join(changes)}. "
                    "Choose another --output, or delete this one to start again"
                )
        if self.output.exists() and self.output.stat().st_size:
            raise _not_ours(self.output)
        for name in _TABLES:
            self._database.execute(f"DELETE FROM {name}")
        kept = self.state.model_dump(include={"exports", "open_batches"}) if self._has_begun else {}
        self.state, self._tail = SampleState(basis=basis, **kept), b""
        self.commit()
        with writing(self.output):
            self.output.touch()

    def is_done(self, position: int) -> bool:
        if self._has("waiting", position):
            return True
        return position <= self.state.settled and not self.has_failed(position)

    def has_failed(self, position: int) -> bool:
        return self._has("failed", position)

    @property
    def is_finished(self) -> bool:
        is_waiting = self._database.execute("SELECT 1 FROM waiting LIMIT 1").fetchone()
        has_all = self.state.settled >= self.state.basis.rows
        return has_all and not is_waiting and not self.failures()[0]

    def failures(self) -> tuple[int, str | None]:
        """How many rows could not be scored, and the cause for the first."""
        query = "SELECT count(*), min(position), cause FROM failed"
        count, _, cause = self._database.execute(query).fetchone()
        return count, cause and json.loads(cause)

    def fine_tuning_facts(self) -> Iterator[tuple[int, str]]:
        """By line of the output, from 1."""
        return self._database.execute("SELECT * FROM fine_tuning ORDER BY line_number")

    def save(self, results: Sequence[RowResult | RowFailure], first_open: int) -> None:
        """`first_open` is the position of the first row whose result is still to come."""
        execute = self._database.execute
        for result in results:
            execute("DELETE FROM failed WHERE position = ?", [result.position])
            if isinstance(result, RowFailure):
                cause = json.dumps(result.cause)
                execute("INSERT INTO failed VALUES (?, ?)", [result.position, cause])
            else:
                row = result.position, result.line, result.for_fine_tuning
                execute("INSERT INTO waiting VALUES (?, ?, ?)", row)
                self.state.counts.add(result, self.state.basis.goal)
        self.state.settled = max(self.state.settled, first_open - 1)
        while True:
            self._tail = self._take_lines(first_open)
            self.commit()
            if not self._tail:
                return
            self._append(self._tail)

    def commit(self) -> None:
        state = json.dumps(self.state.model_dump())
        self._database.execute("REPLACE INTO state VALUES (1, ?, ?)", [state, self._tail])
        self._database.commit()

    def _has(self, table: str, position: int) -> bool:
        query = f"SELECT 1 FROM {table} WHERE position = ?"
        return bool(self._database.execute(query, [position]).fetchone())

    def _take_lines(self, before: int) -> bytes:
        execute, lines, last = self._database.execute, bytearray(), 0
        query = "SELECT * FROM waiting WHERE position < ? ORDER BY position"
        with contextlib.closing(execute(query, [before])) as rows:
            for last, line, facts in rows:  # noqa: B007
                if line:
                    lines += line
                    self.state.lines += 1
                if facts:
                    execute("INSERT INTO fine_tuning VALUES (?, ?)", [self.state.lines, facts])
                if len(lines) > _BYTES_AT_ONCE:
                    break
        execute("DELETE FROM waiting WHERE position <= ?", [last])
        return bytes(lines)

    def _append(self, rest: bytes) -> None:
        """`rest` is the end of the tail that the output does not have yet."""
        state = self.state
        with writing(self.output), self.output.open("ab") as file:
            if file.tell() + len(rest) != state.size + len(self._tail):
                raise _edited(self.output)
            file.write(rest)
            file.flush()
            os.fsync(file.fileno())
        state.size += len(self._tail)
        state.checksum, self._tail = zlib.crc32(self._tail, state.checksum), b""

    def _complete_output(self) -> None:
        with writing(self.output), self.output.open("rb") as file:
            is_intact = checksum_of(file, self.state.size) == self.state.checksum
            appended = file.read(len(self._tail) + 1)
        if not (is_intact and self._tail.startswith(appended)):
            raise _edited(self.output)
        if self._tail:
            self._append(self._tail[len(appended) :])
            self.commit()


def _not_ours(output: Path) -> VigorError:
    return VigorError(
        f"{output} exists, and {progress_folder(output)} has no record of writing it; "
        "choose another --output, or delete that file"
    )


def _edited(output: Path) -> VigorError:
    return VigorError(
        f"{output} has been changed since it was written, so it cannot be continued; "
        "choose another --output, or delete this one to start again"
    )
