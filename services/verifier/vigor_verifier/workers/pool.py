"""Keeps a number of workers alive, and gives each one job at a time."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
import weakref
from asyncio.subprocess import PIPE, Process
from typing import IO, Any, Self

from prometheus_client import Counter

from vigor_proto.errors import VigorError

_log = logging.getLogger(__name__)

_LONGEST_REPLY = 64 * 2**20
_START_TIMEOUT_S = 600
_QUEUE_TIMEOUT_S = 600
_RESTART_PAUSE_S = 1
_STACK_WAIT_S = 1
_LONGEST_STACK = 2**16
# Most abandoned jobs end sooner than a new worker would start.
_ABANDONED_GRACE_S = 0.25


class WorkerLost(Exception):
    """A job got no reply. `exit_code` is negative for a signal, and None for a timeout."""

    def __init__(self, cause: str, exit_code: int | None = None, stack: str = "") -> None:
        super().__init__(cause)
        self.exit_code = exit_code
        self.stack = stack
        """Where the worker was, as `faulthandler` writes it. Empty if it could not say."""


class NoWorker(WorkerLost):
    """The job never reached a worker, so it is not at fault."""


class WorkerProcess:
    def __init__(self, process: Process, stack_file: IO[bytes]) -> None:
        self.process = process
        self._stack_file = stack_file
        weakref.finalize(self, stack_file.close)

    def send(self, job: Any) -> None:
        assert self.process.stdin is not None
        # uvloop raises on a closed pipe. `receive` then reports the exit.
        with contextlib.suppress(RuntimeError):
            self.process.stdin.write(json.dumps(job).encode() + b"\n")

    async def receive(self, timeout_s: float | None) -> Any:
        assert self.process.stdout is not None
        try:
            async with asyncio.timeout(timeout_s):
                line = await self.process.stdout.readline()
                if line.endswith(b"\n"):
                    return json.loads(line)
                code = await self.process.wait()
        except TimeoutError:
            raise await self.end_late_job(timeout_s) from None
        raise WorkerLost(f"the worker exited with code {code}", code, self._stack())

    async def end_late_job(self, timeout_s: float | None) -> WorkerLost:
        """Ends the worker, and gives the error to raise."""
        try:
            with contextlib.suppress(ProcessLookupError, PermissionError, TimeoutError):
                os.killpg(self.process.pid, signal.SIGTERM)
                await asyncio.wait_for(self.process.wait(), _STACK_WAIT_S)
        finally:
            self.kill()
        return WorkerLost(f"no reply within {timeout_s:g} s", stack=self._stack())

    def _stack(self) -> str:
        return os.pread(self._stack_file.fileno(), _LONGEST_STACK, 0).decode(errors="replace")

    def kill(self) -> None:
        """Also ends whatever a plugin started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


class WorkerPool:
    """Runs `python -m module`, which calls `child.serve_jobs`. Use as an async context manager."""

    def __init__(self, module: str, options: Any, size: int, restarts: Counter) -> None:
        self._command = [sys.executable, "-P", "-m", module, json.dumps(options)]
        self._size = size
        self._restarts = restarts
        self._idle: asyncio.Queue[WorkerProcess] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self.failure: str | None = None
        """Why the latest attempt to start a worker failed, if it did."""

    async def __aenter__(self) -> Self:
        """Waits for one worker, so that a bad set-up stops the service."""
        try:
            first = await self._start()
        except (WorkerLost, OSError) as error:
            raise VigorError(f"cannot start a worker: {error}") from None
        for worker in [first, *[None] * (self._size - 1)]:
            self._track(asyncio.create_task(self._supervise(worker)))
        # A task cancelled before its first step would never stop its worker.
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def call(self, job: Any, timeout_s: float) -> Any:
        """The reply to `job`, or `WorkerLost`. Cancelling the call frees the worker."""
        worker = await self._next_idle()
        worker.send(job)
        try:
            reply = await worker.receive(timeout_s)
        except asyncio.CancelledError:
            self._track(asyncio.create_task(self._reclaim(worker)))
            raise
        self._idle.put_nowait(worker)
        return reply

    async def _next_idle(self) -> WorkerProcess:
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_S):
                while (worker := await self._idle.get()).process.returncode is not None:
                    pass
        except TimeoutError:
            raise NoWorker(f"no worker came free within {_QUEUE_TIMEOUT_S} s") from None
        return worker

    async def _reclaim(self, worker: WorkerProcess) -> None:
        with contextlib.suppress(WorkerLost):
            await worker.receive(_ABANDONED_GRACE_S)
            self._idle.put_nowait(worker)

    async def _supervise(self, worker: WorkerProcess | None) -> None:
        while True:
            worker = worker or await self._start_with_retry()
            self._idle.put_nowait(worker)
            try:
                await self._until_exit(worker)
            finally:
                worker.kill()
                await worker.process.wait()
            self._restarts.inc()
            worker = None

    async def _until_exit(self, worker: WorkerProcess) -> None:
        await worker.process.wait()

    async def _start_with_retry(self) -> WorkerProcess:
        while True:
            try:
                return await self._start()
            except (WorkerLost, OSError) as error:
                self.failure = f"cannot start a worker: {error}"
                _log.error(self.failure)
                await asyncio.sleep(_RESTART_PAUSE_S)

    async def _start(self) -> WorkerProcess:
        stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        process = await asyncio.create_subprocess_exec(
            *self._command,
            str(stack_file.fileno()),
            stdin=PIPE,
            stdout=PIPE,
            pass_fds=[stack_file.fileno()],
            limit=_LONGEST_REPLY,
            start_new_session=True,
        )
        worker = WorkerProcess(process, stack_file)
        try:
            handshake = await worker.receive(_START_TIMEOUT_S)
            if handshake["failure"]:
                raise WorkerLost(handshake["failure"])
        except BaseException:
            worker.kill()
            await process.wait()
            raise
        self.failure = None
        return worker

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
