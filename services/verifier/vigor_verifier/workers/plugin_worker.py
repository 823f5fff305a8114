"""Imports the operator's reward functions, and calls them."""

import asyncio
import inspect
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from vigor_verifier.workers.child import CannotStart, Handler, serve_jobs

RewardFunctions = dict[str, Callable[..., Any]]


def _prepare(plugins: dict[str, str]) -> Handler:
    _end_children_with_worker()
    sys.stdout = sys.stderr  # Not buffered, so a kill loses none of a plugin's prints.
    sys.path.append(str(Path.cwd()))
    functions = {name: _load(source, name) for name, source in plugins.items()}
    # One loop for all calls, so that an async plugin can keep its connections.
    return partial(_answer, functions, asyncio.Runner())


def _end_children_with_worker() -> None:
    """Forks a watcher, since a service that was killed cannot end what its plugins started."""
    worker = os.getpid()
    if os.fork():
        return
    os.closerange(0, 64)  # The service learns of a worker's exit from its pipes.
    while os.getppid() == worker:
        time.sleep(1)
    os.killpg(worker, signal.SIGKILL)


def _load(source: str, name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = getattr(import_module(_module_name(source)), name)
        inspect.signature(function).bind("prompt", "completions", "data")
    except Exception as error:
        raise CannotStart(f"--plugin {source}:{name}: {type(error).__name__}: {error}") from None
    return function


def _module_name(source: str) -> str:
    if not source.endswith(".py"):
        return source
    file = Path(source).resolve(strict=True)
    sys.path.insert(0, str(file.parent))
    if Path(import_module(file.stem).__file__ or "") != file:
        raise ImportError(f"another module is already named {file.stem}; rename the file")
    return file.stem


def _answer(functions: RewardFunctions, runner: asyncio.Runner, job: dict[str, Any]) -> Any:
    try:
        returned = functions[job["name"]](job["prompt"], job["completions"], job["data"])
        if inspect.iscoroutine(returned):
            returned = runner.run(returned)
        return {"rewards": _checked(returned, len(job["completions"]))}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error!s:.300}"}


def _checked(returned: Any, expected: int) -> list[float | None]:
    if isinstance(returned, str | bytes | dict | set) or not hasattr(returned, "__iter__"):
        raise TypeError(f"it returned {type(returned).__name__}, not a list of rewards")
    rewards = [None if reward is None else float(reward) for reward in returned]
    if len(rewards) != expected:
        raise ValueError(f"it returned {len(rewards)} rewards for {expected} completions")
    if not all(reward is None or math.isfinite(reward) for reward in rewards):
        raise ValueError("it returned a reward that is not finite")
    return rewards


if __name__ == "__main__":
    serve_jobs(_prepare)
