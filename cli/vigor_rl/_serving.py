"""`serve`: local services that last as long as their client."""

import os
import secrets
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from vigor_client import Client
from vigor_client._retries import log_wait
from vigor_proto import VigorError
from vigor_rl._functions import replace_functions
from vigor_rl._process import READY_FILE, SupervisorProcess
from vigor_rl._run import Run
from vigor_rl._sections import sections_of, subsection, with_references
from vigor_trainer.config import Config
from vigor_trainer.config.loading import config_of
from vigor_trainer.config.services import EngineConfig

# Of the last two, only an agent's `chat_template_kwargs` and `lora` apply.
_SECTIONS = ("engine", "verifier", "allocator", "judge", "data", "trainer")
# A run's config needs rows, and its sampling must fit the engines. Here each batch brings its own.
_UNUSED = {"data.train": "-", "sampling.max_tokens": 1}


class LocalClient(Client):
    """The client of services that `serve` started. Closing or dropping it stops them."""

    def __init__(
        self, url: str, api_key: str, logs: Path, supervisor: SupervisorProcess, cleanup: ExitStack
    ) -> None:
        super().__init__(url, api_key, on_wait=partial(_raise_if_ended, supervisor))
        self.url, self.api_key = url, api_key
        """For another client, such as an `AsyncClient`."""
        self.logs = logs
        """The folder of the services' logs. It is kept only after a failure."""
        self._stop_services = weakref.finalize(self, _close_in, os.getpid(), cleanup.pop_all())

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop_services()


def start_serving(
    model: Any, rewards: Any, agent: Any, port: int | None, settings: dict[str, Any]
) -> LocalClient:
    with ExitStack() as cleanup:
        private = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="vigor-")))
        config = _config(model, rewards, agent, port, settings, private)
        # Every user of a machine can reach its loopback ports.
        key = os.environ.get("VIGOR_API_KEY") or secrets.token_hex(24)
        logs = Path(tempfile.mkdtemp(prefix="vigor-logs-"))
        supervisor = SupervisorProcess(
            config, ["serve", str(logs)], private, {"VIGOR_API_KEY": key}
        )
        cleanup.callback(_stop, supervisor, logs)
        supervisor.show_output(until=(private / READY_FILE).exists)
        _raise_if_ended(supervisor)
        return LocalClient((private / READY_FILE).read_text(), key, logs, supervisor, cleanup)


def _config(
    model: Any, rewards: Any, agent: Any, port: int | None, settings: dict[str, Any], private: Path
) -> Config:
    given = {"model": model.model_dir if isinstance(model, Run) else model, **_UNUSED}
    for name, value in settings.items():
        if name not in (*_SECTIONS, *EngineConfig.model_fields):
            raise VigorError(
                f"serve: {name} is unknown; give keys of [engine] "
                f"({', '.join(EngineConfig.model_fields)}), or the sections {', '.join(_SECTIONS)}"
            )
        given[name if name in _SECTIONS else f"engine.{name}"] = value
    sections = sections_of(given, rewards, agent)
    allocator = subsection(sections, "allocator")
    if allocator.get("url"):
        raise VigorError("serve starts an allocator; for one that runs, use vigor_client.Client")
    if port is not None:
        allocator["args"] = [f"--port={port}", *allocator.get("args", [])]
    replace_functions(sections, private, as_plugins=True)
    return config_of(with_references(sections, private), Path.cwd(), "serve")


def _raise_if_ended(supervisor: SupervisorProcess, waiting_for: str = "") -> None:
    """Otherwise a client would wait out its patience for services that have ended."""
    if supervisor.has_ended:
        supervisor.stop()
        raise supervisor.failure() or VigorError("the services have been stopped")
    if waiting_for:
        log_wait(waiting_for)


def _stop(supervisor: SupervisorProcess, logs: Path) -> None:
    has_failed = supervisor.has_ended
    supervisor.stop()
    if not (has_failed and any(logs.iterdir())):
        shutil.rmtree(logs, ignore_errors=True)


def _close_in(owner: int, cleanup: ExitStack) -> None:
    """A process that the owner forked has a copy of the client, and must not stop the services."""
    if os.getpid() == owner:
        cleanup.close()
