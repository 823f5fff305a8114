"""The lock that lets one command at a time write to a folder."""

import contextlib
import fcntl
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vigor_proto import VigorError
from vigor_trainer.store.files import writing

# A process that was just killed may hold the lock a moment longer.
LOCK_PATIENCE_S = 3.0
_LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path, holder: str, setting: str) -> Iterator[None]:
    """Makes the folder, and keeps others out. The system releases the lock when its holder dies.

    For the errors, `holder` is what takes such a lock, and `setting` is what chooses the folder.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a+")
    with lock:
        try:
            _take(lock)
        except BlockingIOError:
            lock.seek(0)
            raise VigorError(
                f"another {holder} (on {lock.read(256)}) is using {folder}; "
                f"stop it, or choose another {setting}"
            ) from None
        except OSError as error:
            raise VigorError(
                f"cannot lock {folder} ({error.strerror}); put {setting} on a file system "
                "that has locks (on Lustre, the mount option flock)"
            ) from None
        with writing(folder):
            lock.truncate(0)
            lock.write(socket.gethostname())
            lock.flush()
        yield


def is_locked(folder: Path) -> bool:
    """Whether a process holds the lock now. One that asks for it meanwhile waits for this test."""
    try:
        with (folder / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _take(lock: IO[str]) -> None:
    deadline = time.monotonic() + LOCK_PATIENCE_S
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
