"""The warm interpreter. For each run it forks, confines the fork, and supervises it.

An assert-style test runs in a second fork, confined apart from the first. That one may stay for the
next test, which halves the cost of an assert.
"""

import contextlib
import ctypes
import gc
import marshal
import math
import os
import resource
import signal
import site
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

from vigor_verifier.sandbox import landlock, native, program, scratch, seccomp, tester
from vigor_verifier.sandbox.protocol import (
    CHANNEL_FD,
    CONTROL_FD,
    MAX_FILE_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_OPEN_FILES,
    REPORT_FD,
    TESTER_NAME,
    Ending,
    Limits,
    NativeProgram,
    Program,
    SandboxError,
    Test,
    read_job,
)
from vigor_verifier.sandbox.supervisor import Confined, Supervisor
from vigor_verifier.sandbox.syscalls import syscall

_USUAL_IMPORTS = """
    array bisect collections copy datetime decimal enum fractions functools heapq io itertools json
    math operator random re statistics string threading time typing
"""
_FILES_A_PROCESS = 5
"""Standard input, output and error, the report, and the job. A test's follow its program's, as
does an executable's attachment."""
_OUR_STACK_FRAMES = 10
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_NO_NEW_PRIVS = 1, 15, 38
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_DAC_CAPABILITIES = 0b110


def main() -> None:
    passed, folder, preload, *package_folders = sys.argv[1:]
    # Moved to the lowest free number, so that a fork knows which descriptors to close.
    service = socket.socket(fileno=os.dup(int(passed)))
    os.close(int(passed))
    try:
        _warm_up(folder, preload.split(), package_folders)
        with contextlib.suppress(ConnectionError):
            _serve(service, folder)
    finally:
        scratch.remove(folder)


def _warm_up(folder: str, preload: list[str], package_folders: list[str]) -> None:
    """Makes this look like a fresh `python main.py` with the usual modules already imported."""
    sys.path.extend(package_folders)
    sys.argv = ["main.py"]
    sys.setrecursionlimit(sys.getrecursionlimit() + _OUR_STACK_FRAMES)
    sys.set_int_max_str_digits(0)
    site.setquit()
    os.chdir(folder)
    for name in [*_USUAL_IMPORTS.split(), *preload]:
        import_module(name)
    scratch.empty(folder)  # A library may have left a cache in its home.
    # Recursion through C, as with `functools.cache`, needs more than the usual 8 MB of stack.
    _, most_stack = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (most_stack, most_stack))
    # When memory runs out, the kernel should pick a program over the service or a trainer.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(service: socket.socket, folder: str) -> None:
    forker = None
    while True:
        message, files, _, _ = socket.recv_fds(service, MAX_MESSAGE_BYTES, 2 * _FILES_A_PROCESS)
        if not message:
            return
        if not files:
            continue  # A cancellation, whose run is over.
        serial, limits, native_paths = marshal.loads(message)
        try:
            forker = forker or _Forker(folder)
            if native_paths is None:
                ending = forker.run(Limits(*limits), files, service.fileno())
            else:
                ending = forker.run_native(Limits(*limits), files, service.fileno(), native_paths)
        except (OSError, SandboxError) as error:
            ending = Ending("fault", fault=str(error))
        for file in files:
            os.close(file)
        service.send(marshal.dumps((serial, tuple(ending))))


class _Forker:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._tester: Confined | None = None
        self._tester_limits: Limits | None = None
        _drop_privileges()
        self._ruleset = landlock.build_ruleset(folder, None)
        self._filter = seccomp.Filter()
        own_pages = int(Path("/proc/self/statm").read_text().split()[0])
        self._own_bytes = own_pages * resource.getpagesize()
        sys.path.insert(0, folder)
        # A fork's collections then leave our objects alone, and copy none of their pages.
        gc.freeze()

    def run(self, limits: Limits, files: list[int], service: int) -> Ending:
        self._require_folder()
        program_files, test_files = files[:_FILES_A_PROCESS], files[_FILES_A_PROCESS:]
        with Supervisor(limits, self._folder) as supervisor:
            if test_files:
                # Each side must see the channel close when the other exits, so we keep no end.
                programs_end, tests_end = socket.socketpair()
                with programs_end, tests_end:
                    process = self._start(limits, program_files, programs_end)
                    supervisor.add(process, program_files[1:4])
                    supervisor.add(self._start_test(limits, test_files, tests_end), test_files[1:4])
            else:
                supervisor.add(self._start(limits, program_files, None), program_files[1:4])
            return supervisor.run(service)

    def run_native(
        self, limits: Limits, files: list[int], service: int, paths: tuple[str, ...]
    ) -> Ending:
        self._require_folder()
        with contextlib.ExitStack() as stack:
            ruleset = landlock.build_ruleset(self._folder, paths)
            stack.callback(os.close, ruleset)
            stack.callback(scratch.empty, self._folder)
            supervisor = stack.enter_context(Supervisor(limits, self._folder))
            process = self._fork(partial(self._run_native_in_fork, limits, files, ruleset))
            process.may_exec = True
            supervisor.add(process, files[1:4])
            return supervisor.run(service)

    def _require_folder(self) -> None:
        if not os.access(self._folder, os.W_OK):
            raise SandboxError(f"the scratch folder {self._folder} has been removed")

    def _start_test(self, limits: Limits, files: list[int], channel: socket.socket) -> Confined:
        # A process cannot raise its own rlimits.
        if self._tester and self._tester.is_idle and limits == self._tester_limits:
            self._tester.resume([*files[REPORT_FD:], channel.fileno()])
            return self._tester
        if self._tester:
            self._tester.kill()
        self._tester = self._start(limits, files, channel, is_test=True)
        self._tester_limits = limits
        return self._tester

    def _start(
        self, limits: Limits, files: list[int], channel: socket.socket | None, is_test: bool = False
    ) -> Confined:
        return self._fork(partial(self._run_in_fork, is_test, limits, files, channel), is_test)

    def _fork(self, run: Callable[[socket.socket], int], is_test: bool = False) -> Confined:
        from_fork, to_worker = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with to_worker:
            if (pid := os.fork()) == 0:
                exit_code, leave = 1, os._exit
                try:
                    exit_code = run(to_worker)
                finally:
                    leave(exit_code)
        # The fork has a seccomp listener to send only once it is confined.
        fault, listeners, _, _ = socket.recv_fds(from_fork, MAX_MESSAGE_BYTES, 1)
        if not (is_test and listeners):
            from_fork.close()
        if not listeners:
            os.waitpid(pid, 0)
            raise SandboxError(f"cannot confine a program: {fault.decode() or 'it was killed'}")
        return Confined(pid, listeners[0], from_fork if is_test else None)

    def _run_in_fork(
        self,
        is_test: bool,
        limits: Limits,
        files: list[int],
        channel: socket.socket | None,
        worker: socket.socket,
    ) -> int:
        with _faults_sent_to(worker):
            *streams, job = files
            wanted = read_job(job)
            if is_test:
                syscall("prctl", _PR_SET_NAME, TESTER_NAME.encode(), 0, 0, 0)
            self._confine(limits, streams, self._ruleset, worker, is_test)
        if channel:
            os.dup2(channel.fileno(), CHANNEL_FD)
        if is_test:
            os.dup2(worker.fileno(), CONTROL_FD)
            os.closerange(CONTROL_FD + 1, MAX_OPEN_FILES)
            return tester.serve(Test(*wanted), limits)
        os.closerange((CHANNEL_FD if channel else REPORT_FD) + 1, MAX_OPEN_FILES)
        return program.run(Program(*wanted), limits.memory_bytes)

    def _run_native_in_fork(
        self, limits: Limits, files: list[int], ruleset: int, worker: socket.socket
    ) -> int:
        with _faults_sent_to(worker):
            *streams, job = files[:_FILES_A_PROCESS]
            wanted = NativeProgram(*read_job(job))
            kept = native.prepare(wanted, files[_FILES_A_PROCESS:])
            self._confine(limits, streams, ruleset, worker)
        return native.run(wanted, kept)

    def _confine(
        self,
        limits: Limits,
        streams: list[int],
        ruleset: int,
        worker: socket.socket,
        is_test: bool = False,
    ) -> None:
        for number, file in enumerate(streams):
            os.dup2(file, number)
        syscall("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != self._pid:
            raise SandboxError("the worker has gone")
        _limit(resource.RLIMIT_AS, self._own_bytes + limits.memory_bytes)
        _limit(resource.RLIMIT_FSIZE, MAX_FILE_BYTES)
        _limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
        # The supervisor enforces the time limit. This is a fallback in case it is stopped.
        earlier_s = tester.MOST_EARLIER_CPU_S if is_test else 0
        _limit(resource.RLIMIT_CPU, math.ceil(limits.time_s) + 2 + earlier_s)
        landlock.enforce(ruleset)
        socket.send_fds(worker, [b"confined"], [self._filter.enforce()])


@contextlib.contextmanager
def _faults_sent_to(worker: socket.socket) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        worker.send(str(error).encode())
        raise


def _limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def _drop_privileges() -> None:
    """Root keeps only its right to pass file modes, as Python may lie in another user's home."""
    syscall("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    sets = ctypes.create_string_buffer(24)
    syscall("capget", _CAPABILITY_HEADER, sets)
    kept = struct.unpack_from("I", sets)[0] & _DAC_CAPABILITIES
    syscall("capset", _CAPABILITY_HEADER, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    _limit(resource.RLIMIT_CORE, 0)
