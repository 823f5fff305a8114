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
from vigor_verifier.code.suites import Suite, prepare
from vigor_verifier.code.trial import LONG_TEXT, Trial
from vigor_verifier.sandbox.pool import Pool
from vigor_verifier.sandbox.protocol import MB, SandboxError

_REMEMBERED_VERDICTS = 16_384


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
        if len(completion) > LONG_TEXT:
            source = await asyncio.to_thread(extract_program, completion, task.prefix)
        else:
            source = extract_program(completion, task.prefix)
        if not source.strip():
            detail = "the completion has no program"
            return Verdict(status="ok", reward=0.0, passed=0, total=len(suite.cases), detail=detail)
        name = hashlib.sha256(source.encode(errors="surrogatepass")).digest()
        key = (suite.digest, name, task.scoring, task.time_limit_s, task.memory_limit_mb)
        try:
            return await self._verdicts.get(key, Trial(self.pool, task, suite, source).run)
        except SandboxError as error:
            return Verdict(status="error", detail=str(error))
