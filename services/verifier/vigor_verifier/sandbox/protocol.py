"""What the service, a worker and a confined program say to each other.

A worker is sent limits and open files, never their contents. So its memory, which every later
program inherits, holds nothing of an earlier program, test or result.
"""

from typing import Literal, NamedTuple

MB = 2**20
MAX_THREADS = 64
MAX_OPEN_FILES = 64
MAX_SCRATCH_ENTRIES = 256
MAX_FILE_BYTES = 64 * MB
"""For the scratch folder as a whole, and for each stream."""
MAX_MESSAGE_BYTES = 4096

# A program's report starts with one of these.
RETURNED = b"R"
RAISED = b"E"
NOT_PYTHON = b"S"

Cause = Literal["exit", "time", "output", "disk", "fault"]


class SandboxError(Exception):
    """The sandbox failed, which says nothing about the program."""


class Limits(NamedTuple):
    time_s: float
    memory_bytes: int
    output_bytes: int

    @property
    def stall_s(self) -> float:
        """A run that lasts this long within its time limit is getting no CPU."""
        return 60 + 20 * self.time_s


class Program(NamedTuple):
    source: str
    call: tuple[str, bytes] | None = None
    """A function's name and the JSON of its arguments. The JSON of its result is reported."""
    checks: tuple[bytes, ...] = ()
    """Marshalled code objects to run after the source."""
    proof: bytes = b""
    """Reported once the checks have run."""
    files: tuple[tuple[str, bytes], ...] = ()
    """Written to the scratch folder first."""
    fetch: tuple[str, ...] = ()
    """Reported after a script, as JSON that maps each path to base64."""
    keep_stderr: bool = False

    @property
    def is_script(self) -> bool:
        return not (self.call or self.checks)


class Ending(NamedTuple):
    cause: Cause
    exit_code: int = 0
    """Negative for a signal."""
    time_s: float = 0.0
    fault: str = ""
