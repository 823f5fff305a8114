"""Runs a command that needs the services: start them, then run the same command as their client.

The parent only supervises, so it sees at once when a service dies, whatever the child is doing.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from vigor_cli.stack import local_stack
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.store.folder import RunFolder

_STARTED_ALLOCATOR = "VIGOR_STARTED_ALLOCATOR"
_TORCH_MEMORY_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
QUIET_LIBRARIES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def launched_urls(config: Config) -> list[str] | None:
    """The allocator's URLs if this process is a rank, of `launch` or of torchrun."""
    if started := os.environ.get(_STARTED_ALLOCATOR):
        urls = config.allocator.url or [started]
    elif "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    elif not (urls := config.allocator.url):
        raise VigorError(
            "RANK is set, as under torchrun, so no service is started: give --allocator.url, "
            "or run without torchrun and set trainer.processes"
        )
    # Passes of varied lengths fragment torch's GPU memory. Not for the engines, whose sleep mode
    # cannot work with it.
    if not any(name in os.environ for name in _TORCH_MEMORY_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if os.environ["RANK"] == "0":
        # Exit by an exception, so that open batches are cancelled and the cursor is restored.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return urls


def claimed_by_rank_0(config: Config) -> contextlib.AbstractContextManager[None]:
    """The run folder's lock. Take it before importing torch, to refuse a second trainer early."""
    is_first = os.environ["RANK"] == "0"
    return RunFolder(config.run.dir).claimed() if is_first else contextlib.nullcontext()


def launch(
    config: Config, arguments: Sequence[str], logs: Path, processes: int, stop_s: float = 5
) -> int:
    """Runs `vigor ARGUMENTS` as so many ranks, beside the services, and returns its status.

    After a signal, or the death of a service, the ranks have `stop_s` seconds to end.
    """
    _wait_for_given_services(config)
    with local_stack(config, logs) as stack:
        quiet = {name: os.environ.get(name, value) for name, value in QUIET_LIBRARIES.items()}
        variables = {**quiet, _STARTED_ALLOCATOR: stack.allocator_url}
        command = [sys.executable, "-m", "vigor_cli", *arguments]
        return stack.run(command, variables, processes, stop_s)


def _wait_for_given_services(config: Config) -> None:
    """A mistyped address would otherwise be retried until a batch's deadline."""
    given = {"allocator": config.allocator.url}
    if not config.allocator.url:
        given = {"engine": config.engine.url, "verifier": config.verifier.url}
    deadline = time.monotonic() + config.run.wait_s
    for service, urls in given.items():
        while urls and not any(map(_may_answer, urls)):
            if time.monotonic() > deadline:
                raise VigorError(
                    f"{service}.url: nothing answers at {', '.join(urls)} after "
                    f"{config.run.wait_s:g} s; start it, or leave the URL out to have one started"
                )
            time.sleep(0.5)


def _may_answer(url: str) -> bool:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        return True  # A discovery URL, which only the allocator can resolve.
    with contextlib.suppress(OSError, ValueError):
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), timeout=5).close()
        return True
    return False
