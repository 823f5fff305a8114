"""The one folder that a program may write, and how much of it the program has used."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from vigor_verifier.sandbox.protocol import MAX_FILE_BYTES, MAX_SCRATCH_ENTRIES

_BLOCK_BYTES = 512


class Usage:
    """Measures the folder, and keeps each file open, since a deleted file may still take space.

    The supervisor measures before each call that adds or removes a name, so no file is missed.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._held: dict[int, int] = {}

    def is_over_limit(self) -> bool:
        for parent, name, inode in _entries(self._folder):
            if inode not in self._held:
                with contextlib.suppress(FileNotFoundError):
                    self._held[inode] = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            if len(self._held) > MAX_SCRATCH_ENTRIES:
                return True
        blocks = sum(os.fstat(file).st_blocks for file in self._held.values())
        return blocks * _BLOCK_BYTES > MAX_FILE_BYTES

    def release(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])


def empty(folder: str) -> None:
    for parent, name, _ in _entries(folder):
        try:
            os.unlink(name, dir_fd=parent)
        except IsADirectoryError:
            os.rmdir(name, dir_fd=parent)


def remove(folder: str) -> None:
    with contextlib.suppress(OSError):
        empty(folder)
        Path(folder).rmdir()


def _entries(folder: str, parent: int | None = None) -> Iterator[tuple[int, str, int]]:
    """Parent, name and inode of all in a folder, children first. Links are not followed."""
    try:
        # A program can make a folder that even its owner may not list.
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent):
            os.chmod(folder, stat.S_IRWXU, dir_fd=parent)
        opened = os.open(folder, os.O_DIRECTORY, dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError):
        return
    try:
        for entry in list(os.scandir(opened)):
            if entry.is_dir(follow_symlinks=False):
                yield from _entries(entry.name, opened)
            yield opened, entry.name, entry.inode()
    finally:
        os.close(opened)
