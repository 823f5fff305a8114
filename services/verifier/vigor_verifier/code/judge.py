"""Turns a code task and its completions into verdicts."""

import asyncio
import hashlib
from collections.abc import Iterable, Sequence
from typing import Self

from prometheus_client import CollectorRegistry, Gauge

from vigor_proto.tasks import CodeTask, StoredTests
from vigor_proto.verify import Verdict
from vigor_verifier.code.extract import extract_program
from vigor_verifier.code.once import Once
from vigor_verifier.code.settings import CodeSettings
from vigor_verifier.code.store import SuiteStore
from vigor_verifier.code.suites import Case, Suite, prepare, why_failed
from vigor_verifier.sandbox.pool import Pool, Worker
from vigor_verifier.sandbox.protocol import MB, NOT_PYTHON, Limits, SandboxError

_REMEMBERED_VERDICTS = 16_384
# Text longer than this is handled in a thread, so that other requests are served meanwhile.
_LONG_TEXT = 64 * 1024


class CodeJudge:
    """Use it as an async context manager, which owns the sandbox's processes."""

    def __init__(self, settings: CodeSettings, workers: int, registry: CollectorRegistry) -> None:
        self.pool = Pool(settings.code_workers or workers, settings.scratch_dir, registry)
        self.store = SuiteStore(settings.test_set_cache_mb * MB)
        self._verdicts: Once[Verdict] = Once(_REMEMBERED_VERDICTS)
        stored = Gauge("vigor_verifier_test_set_bytes", "Stored test sets.", registry=registry)
        stored.set_function(lambda: self.store.used_bytes)

    async def __aenter__(self) -> Self:
        await self.pool.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._verdicts.cancel_all()
        await self.pool.stop()

    @property
    def refusal(self) -> str | None:
        """Why code cannot run on this machine, if it cannot."""
        return self.pool.refusal

    def missing_test_sets(self, tasks: Iterable[CodeTask]) -> list[str]:
        named = {task.tests.sha256 for task in tasks if isinstance(task.tests, StoredTests)}
        return sorted(name for name in named if not self.store.get(name))

    async def judge(self, task: CodeTask, completions: Sequence[str]) -> list[Verdict]:
        if self.refusal:
            return [Verdict(status="error", detail=self.refusal)] * len(completions)
        if isinstance(task.tests, StoredTests):
            suite = self.store.get(task.tests.sha256)
        else:
            suite = await asyncio.to_thread(prepare, task.tests)
        if suite is None:
            detail = "the stored test set is no longer here; store it again"
            return [Verdict(status="error", detail=detail)] * len(completions)
        if suite.fault:
            return [Verdict(status="invalid_task", detail=suite.fault)] * len(completions)
        return await asyncio.gather(*(self._judge_one(task, suite, text) for text in completions))

    async def _judge_one(self, task: CodeTask, suite: Suite, completion: str) -> Verdict:
        if len(completion) > _LONG_TEXT:
            source = await asyncio.to_thread(extract_program, completion, task.prefix)
        else:
            source = extract_program(completion, task.prefix)
        if not source.strip():
            return _verdict(task, 0, len(suite.cases), "the completion has no program")
        name = hashlib.sha256(source.encode(errors="surrogatepass")).digest()
        key = (suite.digest, name, task.scoring, task.time_limit_s, task.memory_limit_mb)
        try:
            return await self._verdicts.get(key, lambda: self._run_tests(task, suite, source))
        except SandboxError as error:
            return Verdict(status="error", detail=str(error))

    async def _run_tests(self, task: CodeTask, suite: Suite, source: str) -> Verdict:
        passed, detail = 0, None
        async with self.pool.borrow() as worker:
            for number, case in enumerate(suite.cases, 1):
                failure, is_python = await _run_test(worker, task, suite, source, case)
                if failure is None:
                    passed += 1
                    continue
                detail = detail or f"test {number}: {failure}"
                if task.scoring == "all_pass" or not is_python:
                    break
        return _verdict(task, passed, len(suite.cases), detail)


async def _run_test(
    worker: Worker, task: CodeTask, suite: Suite, source: str, case: Case
) -> tuple[str | None, bool]:
    """Why the test failed, if it did, and whether the source compiles."""
    program, stdin = suite.program(source, case)
    limits = Limits(task.time_limit_s, task.memory_limit_mb * MB, case.output_limit)
    outcome = await worker.run(program, limits, stdin)
    if len(case.expected) > _LONG_TEXT:
        failure = await asyncio.to_thread(why_failed, program, case, outcome)
    else:
        failure = why_failed(program, case, outcome)
    return failure, not outcome.report.startswith(NOT_PYTHON)


def _verdict(task: CodeTask, passed: int, total: int, detail: str | None) -> Verdict:
    reward = passed / total if task.scoring == "pass_rate" else float(passed == total)
    return Verdict(status="ok", reward=reward, passed=passed, total=total, detail=detail)
