"""Replaces the confined fork with an executable, which keeps the fork's confinement."""

import os
from pathlib import Path

from vigor_verifier.sandbox.protocol import MAX_OPEN_FILES, RAISED, REPORT_FD, NativeProgram
from vigor_verifier.sandbox.reports import report, summary
from vigor_verifier.sandbox.syscalls import memory_file

_EXECUTABLE_FD, _ATTACHMENT_FD = REPORT_FD + 1, REPORT_FD + 2


def prepare(program: NativeProgram, attached: list[int]) -> list[int]:
    """The steps that a confined process may not take. Returns the files for `run`."""
    if program.attachment:
        link = Path(program.attachment[0])
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"/proc/self/fd/{_ATTACHMENT_FD}")
    # From memory, since the scratch folder may be on a mount that allows no executables.
    executable = (
        memory_file(program.image) if program.image else os.open(program.command[0], os.O_PATH)
    )
    return [executable, *attached]


def run(program: NativeProgram, files: list[int]) -> int:
    """Returns only if the executable cannot start. Nothing else can write to the report."""
    for number, file in enumerate(files, _EXECUTABLE_FD):
        os.dup2(file, number, inheritable=number == _ATTACHMENT_FD)
    os.closerange(_EXECUTABLE_FD + len(files), MAX_OPEN_FILES)
    os.set_inheritable(REPORT_FD, False)
    try:
        os.execve(_EXECUTABLE_FD, program.command, {"LC_ALL": "C", "MALLOC_ARENA_MAX": "1"})
    except OSError as error:
        report(RAISED + summary(error))
    return 127
