"""Watches one confined program until it ends, and ends it when it passes a limit.

A program is charged for the CPU that it uses and the time that it sleeps. Time spent waiting for a
CPU or a disk is free, so a busy machine does not fail a right program.
"""

import contextlib
import errno
import os
import select
import signal
import time
from pathlib import Path
from typing import NamedTuple

from vigor_verifier.sandbox import scratch, seccomp
from vigor_verifier.sandbox.protocol import MAX_THREADS, Cause, Ending, Limits
from vigor_verifier.sandbox.syscalls import syscall, this_architecture

_TICK_S = 0.025
# A tick that comes late says little about the time in between.
_LONGEST_SLEEP_A_TICK_S = 0.1
_CLOCK_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class _Status(NamedTuple):
    wants_to_run: bool
    cpu_s: float
    threads: int


def _status(folder: Path) -> _Status:
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    cpu_s = (int(fields[11]) + int(fields[12])) / _CLOCK_TICKS_A_SECOND
    return _Status(fields[0] in b"RD", cpu_s, int(fields[17]))


def _is_asleep(process: Path) -> bool:
    try:
        return not any(_status(thread).wants_to_run for thread in (process / "task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return False


class Supervisor:
    def __init__(self, pid: int, limits: Limits, outputs: list[int], folder: str) -> None:
        self._pid = pid
        self._limits = limits
        self._outputs = outputs
        self._folder = folder
        self._usage: scratch.Usage | None = None
        self._charged_s = 0.0
        """On top of the program's own CPU time: its sleep, and our work on its behalf."""
        self._killed_itself = False

    def run(self, listener: int, service: int) -> Ending:
        """Leaves no process or file behind. A word from `service`, or its end, cancels the run."""
        try:
            verdict = self._watch(listener, service)
        finally:
            os.kill(self._pid, signal.SIGKILL)
            _, status, used = os.wait4(self._pid, 0)
        code = os.waitstatus_to_exitcode(status)
        cpu_s = used.ru_utime + used.ru_stime
        # Checked once more, so that the outcome does not depend on when the ticks fell.
        cause = self._passed_limit(cpu_s) or verdict.cause
        if self._usage:
            self._usage.release()
            scratch.empty(self._folder)
        if cause == "exit" and code == -signal.SIGKILL and not self._killed_itself:
            return Ending("fault", fault="the program was killed from outside; is memory short?")
        return Ending(cause, code, cpu_s + self._charged_s, verdict.fault)

    def _watch(self, listener: int, service: int) -> Ending:
        exited = syscall("pidfd_open", self._pid, 0)
        try:
            poller = select.poll()
            for descriptor in (exited, listener, service):
                poller.register(descriptor, select.POLLIN)
            started = ticked = time.monotonic()
            while ticked - started < self._limits.stall_s:
                wait_s = max(0.0, ticked + _TICK_S - time.monotonic())
                ready = dict(poller.poll(wait_s * 1000))
                if exited in ready:
                    return Ending("exit")
                if service in ready:
                    return Ending("fault", fault="cancelled")
                if (now := time.monotonic()) >= ticked + _TICK_S:
                    if cause := self._tick(now - ticked):
                        return Ending(cause)
                    ticked = now
                if ready.get(listener, 0) & select.POLLIN:
                    if cause := self._answer(listener):
                        return Ending(cause)
                elif listener in ready:
                    poller.unregister(listener)
            return Ending("fault", fault="the machine is too busy to give the program its time")
        finally:
            os.close(exited)

    @property
    def _process(self) -> Path:
        return Path(f"/proc/{self._pid}")

    def _tick(self, elapsed_s: float) -> Cause | None:
        if _is_asleep(self._process):
            self._charged_s += min(elapsed_s, _LONGEST_SLEEP_A_TICK_S)
        return self._passed_limit(_status(self._process).cpu_s)

    def _passed_limit(self, cpu_s: float) -> Cause | None:
        if any(os.fstat(file).st_size > self._limits.output_bytes for file in self._outputs):
            return "output"
        if self._usage and self._usage.is_over_limit():
            return "disk"
        return "time" if cpu_s + self._charged_s > self._limits.time_s else None

    def _answer(self, listener: int) -> Cause | None:
        started = time.process_time()
        numbers = this_architecture().numbers
        with contextlib.suppress(FileNotFoundError):
            question = seccomp.next_question(listener)
            error = 0
            if question.number == numbers["clone"]:
                error = errno.EAGAIN if _status(self._process).threads >= MAX_THREADS else 0
            elif question.number in (numbers["kill"], numbers["tgkill"]):
                error = 0 if question.first_argument == self._pid else errno.EPERM
                self._killed_itself |= not error
            else:
                self._usage = self._usage or scratch.Usage(self._folder)
                if self._usage.is_over_limit():
                    return "disk"
            seccomp.answer(listener, question, error)
        self._charged_s += time.process_time() - started
        return None
