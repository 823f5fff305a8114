"""The verifier's flags and variables."""

import os

from pydantic import Field

from vigor_service.settings import Repeated, ServerSettings
from vigor_verifier.code.settings import CodeSettings
from vigor_verifier.judge.settings import JudgeSettings

_MOST_DEFAULT_WORKERS = 16


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_DEFAULT_WORKERS)


class Settings(JudgeSettings, CodeSettings, ServerSettings):
    model_config = ServerSettings.model_config

    port: int = Field(8701, ge=0, le=65535)
    """The port to bind. With 0 the system picks one, and the log names it."""
    workers: int = Field(default_factory=_default_workers, ge=1, le=1024)
    """Processes for each type of task. Default: one a core, up to 16."""
    max_pending: int = Field(16_384, ge=1)
    """While this many completions are waiting or being judged, a new request gets 429."""
    math_cpu_s: float = Field(2, gt=0, le=600)
    """CPU time for one math completion. Past it, the completion is wrong."""
    math_memory_mb: int = Field(1024, ge=64)
    """Memory for one math worker."""
    plugin: Repeated = Field(default_factory=list)
    """A reward function for `custom` tasks, as `module:function` or `file.py:function`."""
    plugin_timeout_s: float = Field(60, gt=0)
    """Wall time for one call of a reward function. Past it, the verdict is `error`."""
    plugin_concurrency: int = Field(256, ge=1, le=4096)
    """The most calls of async reward functions at once. Each call has one prompt's completions."""
