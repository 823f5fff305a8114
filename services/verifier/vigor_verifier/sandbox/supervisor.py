"""Watches one confined program until it ends, and ends it when it passes a limit.

A program is charged for the CPU that it uses and the time that it sleeps. Time spent waiting for a
CPU or a disk is free, so a busy machine does not fail a right program. An assert-style test has
the same limits as its program, and only the time in which both sleep counts as sleep.
"""

import contextlib
import errno
import os
import select
import signal
import socket
import time
from pathlib import Path
from typing import NamedTuple, Self

from vigor_verifier.sandbox import scratch, seccomp
from vigor_verifier.sandbox.protocol import MAX_THREADS, Cause, Ending, Limits
from vigor_verifier.sandbox.syscalls import syscall, this_architecture

_TICK_S = 0.025
# The most sleep charged for one tick: if the tick came late, the program may not have slept.
_LONGEST_SLEEP_A_TICK_S = 0.1


class _Status(NamedTuple):
    wants_to_run: bool
    threads: int


def _status(folder: Path) -> _Status:
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    return _Status(fields[0] in b"RD", int(fields[17]))


def _is_asleep(process: Path) -> bool:
    try:
        return not any(_status(thread).wants_to_run for thread in (process / "task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return False


class Confined:
    """A program's process, or its test's."""

    def __init__(self, pid: int, listener: int, control: socket.socket | None) -> None:
        self.pid = pid
        self.listener = listener
        self.control = control
        """On this, a test's process says that it has finished and can take another test."""
        self.outputs: list[int] = []
        self.has_finished = False
        self.is_idle = False
        self.killed_itself = False
        self.may_exec = False
        """True until the fork has started its executable, which so cannot start another."""
        self.exit_code: int | None = None
        self.final_cpu_s = 0.0
        self._earlier_cpu_s = 0.0

    def resume(self, files: list[int]) -> None:
        """Gives an idle test's process the files of its next test."""
        assert self.control
        self._earlier_cpu_s += self.cpu_s()
        self.has_finished = self.is_idle = False
        socket.send_fds(self.control, [b"run"], files)

    @property
    def folder(self) -> Path:
        return Path(f"/proc/{self.pid}")

    def cpu_s(self) -> float:
        # The number that `clock_getcpuclockid` gives, which Python lacks.
        return time.clock_gettime(~self.pid << 3 | 2) - self._earlier_cpu_s

    def end_run(self) -> None:
        if self.is_idle:
            self.final_cpu_s = self.cpu_s()
        else:
            self.kill()

    def kill(self) -> None:
        self.is_idle = False
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
            _, status, used = os.wait4(self.pid, 0)
            self.exit_code = os.waitstatus_to_exitcode(status)
            self.final_cpu_s = used.ru_utime + used.ru_stime - self._earlier_cpu_s
            os.close(self.listener)
            if self.control:
                self.control.close()


class Supervisor:
    """As a context manager, it leaves no file behind, and no process but an idle test's."""

    def __init__(self, limits: Limits, folder: str) -> None:
        self._limits = limits
        self._folder = folder
        self._processes: list[Confined] = []
        self._usage: scratch.Usage | None = None
        self._charged_s = 0.0
        """Time charged besides the processes' CPU time: their sleep, and supervised calls."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.end_run()
        if self._usage:
            self._usage.release()
            scratch.empty(self._folder)

    def add(self, process: Confined, outputs: list[int]) -> None:
        """The program first, and then its test, if it has one."""
        process.outputs = outputs
        self._processes.append(process)

    def run(self, service: int) -> Ending:
        """Waits for every process to finish. A message or hang-up on `service` cancels it."""
        with contextlib.ExitStack() as stack:
            exits = {}
            for process in self._processes:
                exits[descriptor := syscall("pidfd_open", process.pid, 0)] = process
                stack.callback(os.close, descriptor)
            ending = self._watch(exits, service)
        for process in self._processes:
            process.end_run()
        cpu_s = max(process.final_cpu_s for process in self._processes)
        # Checked once more, so that the outcome does not depend on when the ticks fell.
        cause = self._passed_limit(cpu_s) or ending.cause
        if cause == "exit" and any(
            each.exit_code == -signal.SIGKILL and not each.killed_itself for each in self._processes
        ):
            return Ending("fault", fault="the program was killed from outside; is memory short?")
        program_code, *test_code = (process.exit_code or 0 for process in self._processes)
        return Ending(cause, program_code, cpu_s + self._charged_s, ending.fault, *test_code)

    def _watch(self, exits: dict[int, Confined], service: int) -> Ending:
        listeners = {process.listener: process for process in self._processes}
        controls = {p.control.fileno(): p for p in self._processes if p.control}
        poller = select.poll()
        for descriptor in (*exits, *listeners, *controls, service):
            poller.register(descriptor, select.POLLIN)
        started = ticked = time.monotonic()
        while ticked - started < self._limits.stall_s:
            wait_s = max(0.0, ticked + _TICK_S - time.monotonic())
            ready = dict(poller.poll(wait_s * 1000))
            for descriptor in exits.keys() & ready.keys():
                exits[descriptor].has_finished = True
                poller.unregister(descriptor)
            for descriptor in controls.keys() & ready.keys():
                if os.read(descriptor, 1):
                    controls[descriptor].has_finished = controls[descriptor].is_idle = True
                poller.unregister(descriptor)
            if all(process.has_finished for process in self._processes):
                return Ending("exit")
            if service in ready:
                return Ending("fault", fault="cancelled")
            if (now := time.monotonic()) >= ticked + _TICK_S:
                if cause := self._tick(now - ticked):
                    return Ending(cause)
                ticked = now
            for listener in listeners.keys() & ready.keys():
                if not ready[listener] & select.POLLIN:
                    poller.unregister(listener)
                elif cause := self._handle_syscall(listeners[listener]):
                    return Ending(cause)
        return Ending("fault", fault="the machine is too busy to give the program its time")

    def _tick(self, elapsed_s: float) -> Cause | None:
        running = [process for process in self._processes if not process.has_finished]
        cpu_s = [process.cpu_s() for process in running]
        are_asleep = all(_is_asleep(process.folder) for process in running)
        # A busy program and its test can both look asleep if control passes between the two
        # readings, so their CPU times must also be unchanged.
        if are_asleep and (len(running) == 1 or cpu_s == [each.cpu_s() for each in running]):
            self._charged_s += min(elapsed_s, _LONGEST_SLEEP_A_TICK_S)
        return self._passed_limit(max(cpu_s))

    def _passed_limit(self, cpu_s: float) -> Cause | None:
        outputs = (file for process in self._processes for file in process.outputs)
        if any(os.fstat(file).st_size > self._limits.output_bytes for file in outputs):
            return "output"
        if self._usage and self._usage.is_over_limit():
            return "disk"
        return "time" if cpu_s + self._charged_s > self._limits.time_s else None

    def _handle_syscall(self, process: Confined) -> Cause | None:
        started = time.process_time()
        numbers = this_architecture().numbers
        with contextlib.suppress(FileNotFoundError):
            notification = seccomp.next_notification(process.listener)
            error = 0
            if notification.number == numbers["clone"]:
                error = errno.EAGAIN if _status(process.folder).threads >= MAX_THREADS else 0
            elif notification.number == numbers["execveat"]:
                error, process.may_exec = 0 if process.may_exec else errno.EPERM, False
            elif notification.number in (numbers["kill"], numbers["tgkill"]):
                error = 0 if notification.first_argument == process.pid else errno.EPERM
                process.killed_itself |= not error
            else:
                self._usage = self._usage or scratch.Usage(self._folder)
                if self._usage.is_over_limit():
                    return "disk"
            seccomp.respond(process.listener, notification, error)
        self._charged_s += time.process_time() - started
        return None
