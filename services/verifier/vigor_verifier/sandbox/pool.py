"""The service's side of the sandbox: starts workers, lends them out, and replaces broken ones."""

import asyncio
import contextlib
import logging
import marshal
import os
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from vigor_verifier.sandbox import scratch
from vigor_verifier.sandbox.protocol import (
    MAX_MESSAGE_BYTES,
    MB,
    Ending,
    Limits,
    NativeProgram,
    Program,
    SandboxError,
    SandboxSetupError,
    Test,
)
from vigor_verifier.sandbox.syscalls import memory_file, this_architecture

_log = logging.getLogger(__name__)
_GRACE_S = 30

# The package's folder leaves the path again, or programs could read it.
_BOOT = """
import sys
sys.path.append(sys.argv.pop(1))
from vigor_verifier.sandbox.worker import main
sys.path.pop()
main()
"""
_VARIABLES = {
    "LC_ALL": "C.UTF-8",
    "PYTHONUTF8": "1",
    # The order of a set of strings, and so a verdict, is then the same on every worker.
    "PYTHONHASHSEED": "0",
    # Threads and their heaps reserve address space, which counts against the memory limit.
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
# Some installations of Python do not start without these.
_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME")
_SELF_TEST = """
import os, socket, textwrap
open("file", "w").close()
for forbidden in (lambda: os.listdir("/"), socket.socket):
    try:
        forbidden()
    except PermissionError:
        print("denied")
"""


class RunOutput(NamedTuple):
    """The streams are cut at the output limit. Trust none that the program wrote."""

    ending: Ending
    stdout: bytes
    stderr: bytes
    report: bytes
    test_report: bytes = b""
    """The report of an assert-style test's process, which the program cannot write to."""


class _WarmInterpreter:
    """One warm interpreter. It ends when its socket closes, as it does if the service dies."""

    def __init__(self, scratch_root: Path | None, preload: str) -> None:
        self._serial = 0
        self._folder = make_scratch_folder(scratch_root)
        with contextlib.ExitStack() as undo:
            undo.callback(scratch.remove, self._folder)
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            undo.enter_context(self._socket)
            with theirs:
                self._process = _spawn(theirs.fileno(), self._folder, preload)
            undo.pop_all()
        self._socket.setblocking(False)

    async def run(
        self, limits: Limits, files: list[int], native_paths: tuple[str, ...] | None
    ) -> Ending:
        self._serial += 1
        request = marshal.dumps((self._serial, tuple(limits), native_paths))
        socket.send_fds(self._socket, [request], files)
        try:
            async with asyncio.timeout(limits.stall_s + _GRACE_S):
                while True:
                    serial, ending = marshal.loads(await self._receive())
                    # Another serial number belongs to an earlier run that was cancelled.
                    if serial == self._serial:
                        return Ending(*ending)
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):
                self._socket.send(b"cancel")
            raise

    async def _receive(self) -> bytes:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket.fileno())
        if message := self._socket.recv(MAX_MESSAGE_BYTES):
            return message
        raise SandboxError("a sandbox worker died")

    def stop(self) -> None:
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        self._process.kill()
        self._process.wait()
        scratch.remove(self._folder)


def _spawn(channel: int, folder: str, preload: str) -> "subprocess.Popen[bytes]":
    packages = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        packages.insert(0, site.getusersitepackages())
    for spec in map(find_spec, preload.split()):
        # A package on PYTHONPATH, or one that a `.pth` file adds, is in none of those.
        packages += [str(Path(spec.origin).parents[1])] if spec and spec.origin else []
    root = Path(__file__).parents[2]
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return subprocess.Popen(
        [sys.executable, "-SPB", "-c", _BOOT, root, str(channel), folder, preload, *packages],
        env={**_VARIABLES, **inherited, "HOME": folder, "TMPDIR": folder},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[channel],
        # Out of reach of Ctrl-C and of a kill of the service's group, so that it can clean up.
        start_new_session=True,
    )


def make_scratch_folder(root: Path | None) -> str:
    # Under a read-only root, a container still has /dev/shm.
    candidates = [root] if root else [Path(os.environ.get("TMPDIR", "/tmp")), Path("/dev/shm")]
    for candidate in candidates:
        with contextlib.suppress(OSError):
            return tempfile.mkdtemp(prefix="vigor-sandbox-", dir=candidate.absolute())
    tried = " or ".join(map(str, candidates))
    raise SandboxError(f"cannot make a scratch folder in {tried}; set --scratch-dir")


def _memory_file(stack: contextlib.ExitStack, content: bytes = b"") -> int:
    file = memory_file(content)
    stack.callback(os.close, file)
    return file


def _read(file: int, most_bytes: int) -> bytes:
    return os.pread(file, min(os.fstat(file).st_size, most_bytes), 0)


class SandboxWorker:
    """Runs one program at a time. Its process starts when it is first needed."""

    def __init__(self, scratch_root: Path | None, preload: str, runs: Counter) -> None:
        self._scratch_root, self._preload = scratch_root, preload
        self._runs = runs
        self._process: _WarmInterpreter | None = None

    async def run(
        self,
        program: Program | NativeProgram,
        limits: Limits,
        stdin: bytes = b"",
        test: Test | None = None,
    ) -> RunOutput:
        """Raises `SandboxError` if the sandbox fails, and fails again in a new process."""
        try:
            return await self._attempt(program, limits, stdin, test)
        except SandboxError as error:
            _log.warning("replacing a sandbox worker", extra={"cause": str(error)})
            return await self._attempt(program, limits, stdin, test)

    async def check(self) -> None:
        """Raises `SandboxSetupError` unless a small program runs here, and is confined."""
        try:
            this_architecture()
            outcome = await self.run(Program(_SELF_TEST), Limits(10, 256 * MB, MB))
        except SandboxError as error:
            raise SandboxSetupError(f"code tasks are refused: {error}") from error
        if outcome.stdout.split() != [b"denied"] * 2:
            report = outcome.report[1:].decode(errors="replace") or outcome.ending
            reason = f"the sandbox failed its self-test ({report})"
            raise SandboxSetupError(f"code tasks are refused: {reason}")

    async def _attempt(
        self, program: Program | NativeProgram, limits: Limits, stdin: bytes, test: Test | None
    ) -> RunOutput:
        try:
            outcome = await self._exchange(program, limits, stdin, test)
            if outcome.ending.cause == "fault":
                raise SandboxError(outcome.ending.fault)
        except (OSError, SandboxError) as error:
            self._runs.labels("fault").inc()
            await self.stop()
            raise SandboxError(str(error) or "a sandbox worker stopped answering") from error
        self._runs.labels(outcome.ending.cause).inc()
        return outcome

    async def _exchange(
        self, program: Program | NativeProgram, limits: Limits, stdin: bytes, test: Test | None
    ) -> RunOutput:
        self._process = self._process or _WarmInterpreter(self._scratch_root, self._preload)
        with contextlib.ExitStack() as stack:
            nowhere = os.open(os.devnull, os.O_RDWR)
            stack.callback(os.close, nowhere)
            has_stdout = isinstance(program, NativeProgram) or program.is_script
            outputs = [
                _memory_file(stack) if is_kept else nowhere
                for is_kept in (has_stdout, program.keep_stderr, True)
            ]
            job = _memory_file(stack, marshal.dumps(tuple(program)))
            files = [_memory_file(stack, stdin), *outputs, job]
            if test:
                outputs.append(_memory_file(stack))
                job = _memory_file(stack, marshal.dumps(tuple(test)))
                files += [nowhere, nowhere, nowhere, outputs[-1], job]
            native_paths = None
            if isinstance(program, NativeProgram):
                native_paths = program.paths
                files += program.attachment[1:] if program.attachment else ()
            ending = await self._process.run(limits, files, native_paths)
            return RunOutput(ending, *(_read(file, limits.output_bytes) for file in outputs))

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            await asyncio.to_thread(process.stop)


class SandboxPool:
    def __init__(
        self, size: int, scratch_root: Path | None, registry: CollectorRegistry, preload: str = ""
    ) -> None:
        """`preload` names packages that each worker imports before it forks."""
        self.refusal: str | None = "the sandbox has not started"
        """Why no program can run here, if none can."""
        self.cannot_work = False
        """Whether the refusal lasts, unlike that of a verifier that is starting or stopping."""
        self.waiting = 0
        prefix = "vigor_verifier_sandbox"
        runs = Counter(f"{prefix}_runs", "Runs, by what ended them.", ["cause"], registry=registry)
        self._workers = [SandboxWorker(scratch_root, preload, runs) for _ in range(size)]
        self._idle = list(self._workers)
        self._semaphore = asyncio.Semaphore(size)
        for name, meaning, read in (
            ("workers", "Programs that can run at once.", lambda: 0 if self.refusal else size),
            ("busy", "Programs running.", lambda: size - len(self._idle)),
            ("waiting", "Programs waiting for a worker.", lambda: self.waiting),
        ):
            Gauge(f"{prefix}_{name}", meaning, registry=registry).set_function(read)

    @property
    def spare(self) -> int:
        """How many workers `borrow` would give at once."""
        return 0 if self.waiting else len(self._idle)

    async def start(self) -> None:
        """Runs one program, to learn whether the sandbox holds on this machine."""
        try:
            await self._idle[-1].check()
            self.refusal = None
        except SandboxSetupError as error:
            self.refusal = str(error)
            self.cannot_work = True
            _log.warning(self.refusal)

    async def stop(self) -> None:
        self.refusal = "the verifier is stopping"
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[SandboxWorker]:
        """Waits for a worker, first come first served."""
        self.waiting += 1
        try:
            await self._semaphore.acquire()
        finally:
            self.waiting -= 1
        # Take the most recently used worker, so that a light load starts few processes.
        worker = self._idle.pop()
        try:
            if self.refusal:
                raise SandboxError(self.refusal)
            yield worker
        finally:
            self._idle.append(worker)
            self._semaphore.release()
