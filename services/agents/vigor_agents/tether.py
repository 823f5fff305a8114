"""Child processes that end with their parent, however it dies, and end their own children."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Sequence
from typing import Any

# A watcher in the child's process group reads a pipe that only the parent holds open.
_WATCHED = '(read _ <"/dev/fd/$0"; kill -KILL 0) >/dev/null 2>&1 </dev/null & exec "$@"'


@contextlib.asynccontextmanager
async def tethered(
    command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Leaving the block kills the process and everything in its group."""
    watched, held = os.pipe()
    try:
        try:
            process = await asyncio.create_subprocess_exec(
                *("sh", "-c", _WATCHED, str(watched), *command),
                pass_fds=(watched, *pass_fds),
                start_new_session=True,
                **options,
            )
        finally:
            os.close(watched)
        try:
            yield process
        finally:
            kill_group(process)
    finally:
        os.close(held)


def kill_group(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
