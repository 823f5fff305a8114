"""Grades `custom` tasks with the reward functions that the operator installed.

A plain function has a worker to itself for each call. Async ones share their workers.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from prometheus_client import Counter

from vigor_proto.errors import VigorError
from vigor_proto.tasks import CustomTask
from vigor_proto.verify import Verdict, VerifyItem
from vigor_verifier.settings import Settings
from vigor_verifier.workers.concurrent_pool import ConcurrentWorkerPool
from vigor_verifier.workers.pool import NoWorker, WorkerLost, WorkerPool

_log = logging.getLogger(__name__)

_QUEUE_TIMEOUT_S = 600
_MOST_HANGS_AN_ITEM = 2
_WORKER_CODE = str(Path(__file__).with_name("workers"))
_PER_COMPLETION = ("completions", "token_counts", "finish_reasons")

_Job = dict[str, Any]


class _CallFailed(Exception):
    def __init__(self, failure: Literal["function", "timeout"], cause: str) -> None:
        super().__init__(cause.encode(errors="replace").decode())
        self.failure = failure


class _Function(NamedTuple):
    pool: WorkerPool
    semaphore: asyncio.Semaphore
    """An item holds this through its retries. Otherwise they would queue behind every other item,
    and a function that always fails would be reported late."""
    is_async: bool
    needs_token_counts: bool


class FunctionGrader:
    def __init__(self, settings: Settings, restarts: Counter) -> None:
        self._sources = _sources_by_name(settings.plugin)
        self._settings, self._restarts = settings, restarts
        self._functions: dict[str, _Function] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            if self._sources:
                await self._start(stack)
            yield

    async def _start(self, stack: contextlib.AsyncExitStack) -> None:
        """Only a worker may import the functions, so a plain one says which of them are async."""
        settings, workers = self._settings, self._settings.workers
        module = "vigor_verifier.workers.plugin_worker"
        pool = WorkerPool(module, self._sources, workers, self._restarts)
        await stack.enter_async_context(pool)
        traits = await pool.call(None, _QUEUE_TIMEOUT_S)
        homes = {False: (pool, asyncio.Semaphore(workers))}
        if sources := {name: self._sources[name] for name in traits if traits[name]["is_async"]}:
            if len(sources) == len(traits):
                await stack.aclose()
            module = "vigor_verifier.workers.async_plugin_worker"
            pool = ConcurrentWorkerPool(module, sources, workers, self._restarts)
            await stack.enter_async_context(pool)
            homes[True] = pool, asyncio.Semaphore(settings.plugin_concurrency)
        self._functions = {
            name: _Function(*homes[own["is_async"]], **own) for name, own in traits.items()
        }

    @property
    def failure(self) -> str | None:
        """Why workers cannot start, if they cannot."""
        return next(filter(None, (each.pool.failure for each in self._functions.values())), None)

    def is_async(self, task: CustomTask) -> bool:
        return task.name in self._functions and self._functions[task.name].is_async

    async def grade(self, task: CustomTask, item: VerifyItem) -> list[Verdict]:
        """Repeated completions are passed on, since a reward need not be a function of the text."""
        count = len(item.completions)
        if not (function := self._functions.get(task.name)):
            installed = ", ".join(self._functions) or "none; see --plugin"
            detail = f"no reward function is named {task.name!r} (installed: {installed})"
            return [Verdict(status="invalid_task", detail=detail)] * count
        if function.needs_token_counts and item.token_counts is None:
            detail = f"{task.name} asks for token_counts, which the item lacks"
            return [Verdict(status="invalid_task", detail=detail)] * count
        job = {
            "name": task.name,
            "prompt": item.prompt if task.prompt is None else task.prompt,
            "data": task.data,
            "completions": item.completions,
            "token_counts": item.token_counts,
            "finish_reasons": item.finish_reasons or ["stop"] * count,
            "timeout_s": self._settings.plugin_timeout_s,
        }
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_S) as wait, function.semaphore:
                wait.reschedule(None)
                try:
                    return await _call(function, job)
                except _CallFailed:
                    return await _call_for_each(function, job)
        except (TimeoutError, NoWorker):
            detail = function.pool.failure or f"no worker came free for {task.name}"
            return [Verdict(status="error", detail=detail)] * count


async def _call_for_each(function: _Function, job: _Job) -> list[Verdict]:
    """Finds the completions that the function fails on, and scores the others."""
    verdicts: list[Verdict] = []
    hangs = 0
    for place in range(len(job["completions"])):
        if hangs == _MOST_HANGS_AN_ITEM:
            detail = f"not judged, since {job['name']} hung on {hangs} completions before it"
            verdicts.append(Verdict(status="error", detail=detail))
            continue
        single = {name: job[name] and [job[name][place]] for name in _PER_COMPLETION}
        try:
            verdicts += await _call(function, job | single)
        except _CallFailed as error:
            detail = f"{job['name']} failed: {error}"
            verdicts.append(Verdict(status="error", failure=error.failure, detail=detail))
            hangs += error.failure == "timeout"
    if failed := next((verdict for verdict in verdicts if verdict.status == "error"), None):
        _log.warning(failed.detail)
    return verdicts


async def _call(function: _Function, job: _Job) -> list[Verdict]:
    late = f"no reply within {job['timeout_s']:g} s (--plugin-timeout-s)"
    try:
        reply = await function.pool.call(job, job["timeout_s"])
    except NoWorker:
        raise
    except WorkerLost as lost:
        if lost.exit_code is None:
            raise _CallFailed("timeout", late + _users_frames(lost.stack)) from None
        raise _CallFailed("function", f"{lost}{_users_frames(lost.stack)}") from None
    if "hung_at" in reply:
        raise _CallFailed("timeout", f"{late}\n{reply['hung_at']}")
    if "error" in reply:
        raise _CallFailed("function", reply["error"])
    declined = Verdict(status="invalid_task", detail=f"{job['name']} returned None")
    return [
        Verdict(status="ok", paid=function.is_async, **fields) if fields else declined
        for fields in reply["verdicts"]
    ]


def _users_frames(stack: str) -> str:
    """`faulthandler` lists the innermost frame first, so the worker's own come last."""
    frames = (line for line in stack.splitlines() if line.startswith("  File "))
    users = list(itertools.takewhile(lambda line: _WORKER_CODE not in line, frames))
    return "\n".join(["", "Traceback (most recent call last):", *users[::-1]]) if users else ""


def _sources_by_name(plugins: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for plugin in plugins:
        source, _, name = plugin.rpartition(":")
        if not (source and name.isidentifier()):
            raise VigorError(f"--plugin {plugin}: write module:function or file.py:function")
        if sources.setdefault(name, source) != source:
            raise VigorError(
                f"the reward function {plugin}: {sources[name]} has one of that name too"
            )
    return sources
