"""Turns a code task and its completions into verdicts."""

import asyncio
import hashlib
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, Self

from prometheus_client import CollectorRegistry, Gauge

from vigor_proto.tasks import CodeTask, StoredTests
from vigor_proto.verify import Verdict
from vigor_verifier.code.cpp import CppCompiler
from vigor_verifier.code.extract import extract_cpp, extract_program, is_only_prose
from vigor_verifier.code.result_cache import ResultCache
from vigor_verifier.code.settings import CodeSettings
from vigor_verifier.code.store import SuiteStore
from vigor_verifier.code.suite_run import LONG_TEXT, SuiteRun
from vigor_verifier.code.suites import Suite, prepare
from vigor_verifier.code.toolchain import Toolchain
from vigor_verifier.sandbox.pool import SandboxPool
from vigor_verifier.sandbox.protocol import MB, SandboxError, SandboxSetupError, UnusableTestError

_REMEMBERED_VERDICTS = 16_384
_MOST_DIGITS = 100_000


class CodeGrader:
    """Use it as an async context manager, which owns the sandbox's processes."""

    def __init__(self, settings: CodeSettings, workers: int, registry: CollectorRegistry) -> None:
        self.pool = SandboxPool(settings.code_workers or workers, settings.scratch_dir, registry)
        self._compiler = CppCompiler(self.pool, settings.scratch_dir)
        self.store = SuiteStore(settings.test_set_cache_mb * MB)
        self._verdicts: ResultCache[Verdict] = ResultCache(_REMEMBERED_VERDICTS)
        stored = Gauge("vigor_verifier_test_set_bytes", "Stored test sets.", registry=registry)
        stored.set_function(lambda: self.store.used_bytes)

    async def __aenter__(self) -> Self:
        # This process compiles tests and compares results, and both may hold very long integers.
        sys.set_int_max_str_digits(_MOST_DIGITS)
        await self.pool.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._verdicts.cancel_all()
        await self._compiler.close()
        await self.pool.stop()

    @property
    def refusal(self) -> str | None:
        """Why code cannot run on this machine, if it cannot."""
        return self.pool.refusal

    def missing_test_sets(self, tasks: Iterable[CodeTask]) -> list[str]:
        named = {task.tests.sha256 for task in tasks if isinstance(task.tests, StoredTests)}
        return sorted(name for name in named if not self.store.get(name))

    async def grade(
        self,
        task: CodeTask,
        completions: Sequence[str],
        finish_reasons: Sequence[str] | None = None,
    ) -> list[Verdict]:
        if self.refusal:
            failure: Literal["setup"] | None = "setup" if self.pool.cannot_work else None
            return [Verdict(status="error", failure=failure, detail=self.refusal)] * len(
                completions
            )
        if isinstance(task.tests, StoredTests):
            suite = self.store.get(task.tests.sha256)
        else:
            suite = await asyncio.to_thread(prepare, task.tests)
        if suite is None:
            detail = "the stored test set is no longer here; store it again"
            return [Verdict(status="error", detail=detail)] * len(completions)
        if suite.fault:
            return [Verdict(status="invalid_task", detail=suite.fault)] * len(completions)
        if task.language == "cpp" and not suite.is_stdio:
            detail = "C++ is judged by stdio tests only"
            return [Verdict(status="invalid_task", detail=detail)] * len(completions)
        try:
            toolchain = await self._compiler.toolchain() if task.language == "cpp" else None
        except SandboxError as error:
            return [unjudged(error)] * len(completions)
        pairs = zip(completions, finish_reasons or ["stop"] * len(completions), strict=True)
        return await asyncio.gather(
            *(
                self._grade_one(task, suite, toolchain, text, reason == "length")
                for text, reason in pairs
            )
        )

    async def _grade_one(
        self, task: CodeTask, suite: Suite, toolchain: Toolchain | None, text: str, is_cut: bool
    ) -> Verdict:
        find = extract_cpp if toolchain else partial(extract_program, wanted=suite.wanted)
        extract = partial(find, text, task.prefix, is_cut_off=is_cut)
        source = await asyncio.to_thread(extract) if len(text) > LONG_TEXT else extract()
        if not source.strip():
            detail = f"the completion {'was cut off with no whole' if is_cut else 'has no'} program"
            total = len(suite.cases)
            return Verdict(
                status="ok", reward=0.0, passed=0, total=total, detail=detail, answered=False
            )
        name = hashlib.sha256(source.encode(errors="surrogatepass")).digest()
        limits = task.time_limit_s, task.memory_limit_mb
        key = (suite.digest, name, len(task.prefix), task.language, task.scoring, *limits)
        try:
            suite_run = SuiteRun(self.pool, task, suite, source, toolchain)
            verdict = await self._verdicts.get(key, suite_run.run)
        except (UnusableTestError, SandboxError) as error:
            return unjudged(error)
        return verdict.model_copy(
            update={"answered": bool(verdict.passed) or not is_only_prose(source)}
        )


def unjudged(error: UnusableTestError | SandboxError) -> Verdict:
    if isinstance(error, UnusableTestError):
        return Verdict(status="invalid_task", detail=str(error))
    if isinstance(error, SandboxSetupError):
        return Verdict(status="error", failure="setup", detail=str(error))
    return Verdict(status="error", detail=str(error))
