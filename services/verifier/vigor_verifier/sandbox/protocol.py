"""What the service, a worker and a confined program say to each other.

A worker is sent limits and open files, never their contents. So its memory, which every later
program inherits, holds nothing of an earlier program, test or result.
"""

import marshal
import os
from typing import Any, Literal, NamedTuple

MB = 2**20
MAX_THREADS = 64
MAX_OPEN_FILES = 64
MAX_SCRATCH_ENTRIES = 256
MAX_FILE_BYTES = 64 * MB
"""For the scratch folder as a whole, and for each stream."""
MAX_MESSAGE_BYTES = 4096

REPORT_FD = 3
CHANNEL_FD = 4
"""Between a program and its assert-style test."""
CONTROL_FD = 5
"""Between a test's process and its worker, which sends it the next test."""
TESTER_NAME = "vigor-tester"
"""The name of a test's process, as `ps` shows it."""

# A process's report starts with one of these.
RETURNED = b"R"
RAISED = b"E"
NOT_PYTHON = b"S"
UNUSABLE = b"U"
UNUSED = b"N"
"""An assert-style test passed without using the program."""

Cause = Literal["exit", "time", "output", "disk", "fault"]


class SandboxError(Exception):
    """The sandbox failed, which says nothing about the program."""


class SandboxSetupError(SandboxError):
    """The sandbox cannot work on this machine, so another try would not help."""


class UnusableTestError(Exception):
    """No program can be judged by this test."""


class Limits(NamedTuple):
    time_s: float
    memory_bytes: int
    output_bytes: int

    @property
    def stall_s(self) -> float:
        """Wall time after which a run that is still within its time limit counts as starved."""
        return 60 + 20 * self.time_s


class Program(NamedTuple):
    source: str
    call: tuple[str, bytes] | None = None
    """A function's name and the JSON of its arguments. The JSON of its result is reported."""
    serves_test: bool = False
    """After its source has run, it answers a `Test` that runs in another process."""
    files: tuple[tuple[str, bytes], ...] = ()
    """Written to the scratch folder first."""
    fetch: tuple[str, ...] = ()
    """Reported after a script, as JSON that maps each path to base64."""
    keep_stderr: bool = False

    @property
    def is_script(self) -> bool:
        return not (self.call or self.serves_test)


class NativeProgram(NamedTuple):
    """An executable: a tool of the compiler, or what those made of a program."""

    command: tuple[str, ...]
    paths: tuple[str, ...]
    """The files and folders that it may read, and start from."""
    image: bytes = b""
    """The executable itself, if `command` does not name an installed one."""
    keep_stderr: bool = False
    attachment: tuple[str, int] | None = None
    """A path in the scratch folder, and a sealed file of the service that is to appear there."""


Definition = tuple[tuple[str, ...], bytes]
"""The names for which a statement is needed, and its code."""


class Test(NamedTuple):
    """One assert-style case. All code is marshalled."""

    case: bytes
    setup: bytes = b""
    prefix: bytes = b""
    """The finished statements of the task's prefix, if the test needs them."""
    tests: tuple[str, ...] = ()
    """The functions and classes that `runner` runs after the case."""
    runner: str = ""
    free_names: tuple[str, ...] = ()
    """The names that the test reads and does not define."""
    subject: str = ""
    """The name to take from the program if every free name is a builtin or in the prefix.

    That is `sum` in `assert sum(1, 2) == 3`.
    """
    modules: tuple[tuple[str, str], ...] = ()
    """The alias and name of each module that the test uses without importing it."""
    helpers: tuple[tuple[str, str], ...] = ()
    """The name and module of each free name that is a library's helper, such as `Counter`."""
    definitions: tuple[Definition, ...] = ()
    """The test's imports and node classes, for a program that uses them without defining them."""
    classes: tuple[str, ...] = ()
    """The classes that both sides define, such as `ListNode`."""
    environment: tuple[str, ...] = ()
    """The words which show that the test patches or seeds something."""
    is_stateless: bool = False
    """It changes nothing outside its own namespace, so its process may run another test."""


def read_job(file: int) -> Any:
    """The fields of a `Program`, a `NativeProgram` or a `Test`."""
    return marshal.loads(os.pread(file, os.fstat(file).st_size, 0))


class Ending(NamedTuple):
    cause: Cause
    exit_code: int = 0
    """Negative for a signal."""
    time_s: float = 0.0
    fault: str = ""
    test_exit_code: int = 0
