"""Calls plain reward functions, one at a time."""

import asyncio
import inspect
from functools import partial
from typing import Any

from vigor_service.user_code import users_traceback
from vigor_verifier.workers.child import Handler, serve_jobs
from vigor_verifier.workers.plugins import Job, Plugin, load_plugins


def _prepare(sources: dict[str, str]) -> Handler:
    # A decorator may hide that a function is async. One loop lets it keep its connections.
    return partial(_answer, load_plugins(sources), asyncio.Runner())


def _answer(plugins: dict[str, Plugin], runner: asyncio.Runner, job: Job | None) -> Any:
    """With no job, it says what kind each function is."""
    if job is None:
        return {name: plugin.traits for name, plugin in plugins.items()}
    plugin = plugins[job["name"]]
    try:
        returned = plugin.call(job)
        return plugin.reply(
            job, runner.run(returned) if inspect.iscoroutine(returned) else returned
        )
    except BaseException as error:  # `sys.exit()` in a function is a failure like any other.
        return {"error": users_traceback(error)}


if __name__ == "__main__":
    serve_jobs(_prepare)
