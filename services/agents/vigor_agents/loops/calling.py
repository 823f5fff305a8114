"""Calls a user's functions from a plain loop, whether or not they are async."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any


def call(runner: asyncio.Runner, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    returned = function(*args, **kwargs)
    return runner.run(returned) if inspect.iscoroutine(returned) else returned
