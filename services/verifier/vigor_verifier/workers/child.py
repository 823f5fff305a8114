"""The worker's end of the pipes: a handshake, then one reply for each job."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")
Handler = Callable[[Any], Any]

_PR_SET_PDEATHSIG = 1


class CannotStart(Exception):
    """The worker's set-up failed. The message is for the operator."""


def serve_jobs(prepare: Callable[[Any], Handler]) -> None:
    """`prepare` takes the pool's options and returns what answers a job."""
    handle, jobs, replies = start(prepare)
    for line in jobs:
        send(replies, handle(json.loads(line)))


def start(prepare: Callable[[Any], T]) -> tuple[T, BinaryIO, BinaryIO]:
    """Makes the handshake. Returns what `prepare` gave, and the pipes of jobs and of replies."""
    _die_with_parent()
    _write_stack_at_death(int(sys.argv[2]))
    jobs, replies = _take_pipes()
    try:
        prepared = prepare(json.loads(sys.argv[1]))
    except CannotStart as error:
        send(replies, {"failure": str(error)})
        sys.exit()
    # If the parent died before `_die_with_parent`, this write fails and ends the process.
    send(replies, {"failure": None})
    return prepared, jobs, replies


def _die_with_parent() -> None:
    """Elsewhere than on Linux, a worker ends when it next uses its pipes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _write_stack_at_death(file: int) -> None:
    """After a crash, or the SIGTERM that ends a late job, the pool can then say where it was."""
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Moves the pipes off 0 and 1, so that a stray `print` goes to the log."""
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return jobs, replies


def send(replies: BinaryIO, message: Any) -> None:
    replies.write(json.dumps(message).encode() + b"\n")
    replies.flush()
