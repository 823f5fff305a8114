"""Runs one program's tests, and scores them."""

import asyncio
from collections import deque

from vigor_proto.tasks import CodeTask
from vigor_proto.verify import Verdict
from vigor_verifier.code.cpp import CompileError, build
from vigor_verifier.code.suites import Suite, why_failed
from vigor_verifier.code.toolchain import Toolchain
from vigor_verifier.sandbox.pool import RunOutput, SandboxPool, SandboxWorker
from vigor_verifier.sandbox.protocol import (
    MB,
    NOT_PYTHON,
    UNUSED,
    Limits,
    NativeProgram,
    SandboxError,
    UnusableTestError,
)

LONG_TEXT = 64 * 1024
"""Text longer than this is handled in a thread, so that other requests are served meanwhile."""
_SLOW_S = 0.25


class SuiteRun:
    """Runs a program's tests on one worker, so that programs finish in the order that they came.

    A slow program also uses idle workers, because a training step waits for its last verdict.
    """

    def __init__(
        self,
        pool: SandboxPool,
        task: CodeTask,
        suite: Suite,
        source: str,
        toolchain: Toolchain | None,
    ) -> None:
        """With a `toolchain`, the source is C++."""
        self._toolchain = toolchain
        self._executable: NativeProgram | None = None
        self._pool = pool
        self._task = task
        self._suite = suite
        self._source = source
        self._unstarted = deque(range(len(suite.cases)))
        self._failures: dict[int, str] = {}
        self._passed = 0
        self._passed_without_program = 0
        self._spent_s = 0.0

    async def run(self) -> Verdict:
        try:
            async with asyncio.TaskGroup() as helpers, self._pool.borrow() as worker:
                if failure := await self._compile(worker):
                    return Verdict(
                        status="ok",
                        reward=0.0,
                        passed=0,
                        total=len(self._suite.cases),
                        detail=failure,
                    )
                while self._unstarted:
                    if self._spent_s > _SLOW_S:
                        for _ in range(min(self._pool.spare, len(self._unstarted) - 1)):
                            helpers.create_task(self._run_on_spare_workers())
                    await self._run_next(worker)
        except* (SandboxError, UnusableTestError) as errors:
            raise errors.exceptions[0] from None
        return self._verdict()

    async def _compile(self, worker: SandboxWorker) -> str | None:
        """Returns why the program does not compile, if it does not."""
        if self._toolchain:
            try:
                self._executable = await build(self._toolchain, worker, self._source)
            except CompileError as error:
                return f"does not compile: {error}"
        return None

    async def _run_on_spare_workers(self) -> None:
        while self._unstarted and self._pool.spare:
            async with self._pool.borrow() as worker:
                await self._run_next(worker)

    async def _run_next(self, worker: SandboxWorker) -> None:
        index = self._unstarted.popleft()
        case = self._suite.cases[index]
        program, stdin, test = self._suite.job(self._source, self._task.prefix, case)
        memory_bytes = self._task.memory_limit_mb * MB
        limits = Limits(self._task.time_limit_s, memory_bytes, self._suite.output_limit(case))
        try:
            outcome = await worker.run(self._executable or program, limits, stdin, test)
        except SandboxError:
            # Raises its own error if the sandbox no longer works at all.
            await worker.check()
            raise
        self._spent_s += outcome.ending.time_s
        try:
            failure = await self._why_failed(worker, index, outcome)
        except UnusableTestError as error:
            raise UnusableTestError(f"test {index + 1}: {error}") from None
        if failure is None:
            self._passed += 1
            self._passed_without_program += outcome.test_report == UNUSED
            return
        self._failures[index] = failure
        if self._task.scoring == "all_pass" or outcome.report.startswith(NOT_PYTHON):
            self._unstarted.clear()

    async def _why_failed(
        self, worker: SandboxWorker, index: int, outcome: RunOutput
    ) -> str | None:
        suite, case = self._suite, self._suite.cases[index]
        if len(case.expected) > LONG_TEXT:
            failure = await asyncio.to_thread(why_failed, suite, case, outcome)
        else:
            failure = why_failed(suite, case, outcome)
        if failure or not suite.checker:
            return failure
        return await suite.checker.why_failed(worker, index, *case, outcome.stdout)

    def _verdict(self) -> Verdict:
        total = len(self._suite.cases)
        if self._passed_without_program == total:
            raise UnusableTestError("no test checks the program: test 1 never uses the program")
        if not self._failures:
            return Verdict(status="ok", reward=1.0, passed=total, total=total)
        first = min(self._failures)
        detail = f"test {first + 1}: {self._failures[first]}"
        if self._task.scoring == "all_pass":
            # Later tests that happened to run beside it must not change the count.
            return Verdict(status="ok", reward=0.0, passed=first, total=total, detail=detail)
        reward = self._passed / total
        return Verdict(status="ok", reward=reward, passed=self._passed, total=total, detail=detail)
