"""`python launcher.py MODE FILE` is a container's command. `vigor prepare` writes the file.

supervise   Runs the file's processes, restarts a broken engine, and follows changes of the file.
exec        Becomes the file's one process. Further arguments are added to its command.
ready       Succeeds if every engine answers.
alive       Fails if the one engine must be restarted.
"""

import contextlib
import fcntl
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

# The allocator gives this weight version to an engine that it will not use until it has restarted.
RESTART_LABEL = "restart-needed"
# An engine answers nothing while it loads weights, which the allocator allows 15 minutes.
WEDGED_AFTER_S = 1200.0
_WATCH_EVERY_S = 5.0
_POLL_S = 0.2
_ENGINE_STOP_S = 10
_LONGEST_BACKOFF_S = 60
# SGLang's /health generates a token, and its /ready fails during a weight update.
_READY_PATHS = {"builtin": "/health", "vllm": "/health", "sglang": "/ping"}


def key_for_engines(env: Mapping[str, str]) -> str:
    """The one that the allocator sends."""
    return env.get("VIGOR_ENGINE_API_KEY") or env.get("VIGOR_API_KEY", "")


@dataclass(frozen=True)
class EngineProbe:
    kind: str
    port: int
    key: str

    def is_ready(self) -> bool:
        status, _ = self._get(_READY_PATHS[self.kind], timeout_s=5)
        return status < 500

    def why_restart(self, patience_s: float = WEDGED_AFTER_S) -> str | None:
        """Waits up to `patience_s` for an answer.

        The servers' health routes only read a flag. These go through the loop that generates.
        """
        paths = ["/server_info", "/model_info"] if self.kind == "sglang" else ["/weight_info"]
        deadline = time.monotonic() + patience_s
        for path in paths:
            while (reply := self._get(path, deadline - time.monotonic()))[0] >= 500:
                if time.monotonic() >= deadline:
                    return f"it has not answered {path} for {patience_s:g} s"
                time.sleep(min(1, patience_s))
        if f'"{RESTART_LABEL}"'.encode() in reply[1]:
            return "a failed load may have damaged it"
        return None

    def _get(self, path: str, timeout_s: float) -> tuple[int, bytes]:
        """No answer counts as a 503."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, max(timeout_s, 0.1))
        try:
            connection.request("GET", path, headers={"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException):
            return 503, b""
        finally:
            connection.close()


class EngineWatch:
    """Watches one start of an engine from a thread, and sets `reason` when it needs another."""

    def __init__(self, probe: EngineProbe) -> None:
        self.probe = probe
        self.was_ready = False
        self.reason: str | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self.probe.is_ready():
            if self._closed.wait(_POLL_S):
                return
        self.was_ready = True
        while not (self.reason or self._closed.wait(_WATCH_EVERY_S)):
            self.reason = self.probe.why_restart()


@dataclass(frozen=True)
class ProcessSpec:
    """A launch file is a JSON list of these."""

    command: list[str]
    env: dict[str, str]
    stop_s: float = 30
    """How long it may take to end after SIGTERM."""
    engine: str | None = None
    """The kind of engine that it is."""
    port: int = 0
    config_digest: str = ""
    """Makes the file change with a config that the process reads itself."""

    def probe(self) -> EngineProbe | None:
        key = key_for_engines(os.environ | self.env)
        return EngineProbe(self.engine, self.port, key) if self.engine else None


class _SupervisedProcess:
    def __init__(self, spec: ProcessSpec) -> None:
        self._spec = spec
        self._has_served = False
        self._failed_starts = 0
        self._restart_at: float | None = None
        self._start()

    def exit_status(self) -> int | None:
        """Set once it has ended for good. An engine that has once served is started again."""
        if self._restart_at is not None:
            if time.monotonic() >= self._restart_at:
                self._start()
            return None
        code, watch = self._process.poll(), self._watch
        self._has_served |= bool(watch and watch.was_ready)
        if not (watch and self._has_served):
            return 128 - code if code and code < 0 else code
        if reason := watch.reason if code is None else f"it ended with status {code}":
            _say(f"restarting the engine on port {self._spec.port}: {reason}")
            self.terminate()
            self.reap(_ENGINE_STOP_S)
            # A start fails for as long as a trainer holds the GPU's memory.
            self._failed_starts = 0 if watch.was_ready else self._failed_starts + 1
            self._restart_at = time.monotonic() + min(5 * self._failed_starts, _LONGEST_BACKOFF_S)
        return None

    def terminate(self) -> None:
        self._process.terminate()

    def reap(self, grace_s: float | None = None) -> None:
        """Waits for it to end, and kills whatever is left of its process group."""
        if self._watch:
            self._watch.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s or self._spec.stop_s)
        if self._reaper.returncode is None:
            self._reaper.communicate(timeout=60)
        self._process.wait(60)

    def _start(self) -> None:
        spec, self._restart_at = self._spec, None
        reaper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
        self._reaper = subprocess.Popen(
            reaper, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._process = subprocess.Popen(
            spec.command, env=os.environ | spec.env, start_new_session=True
        )
        assert self._reaper.stdin
        self._reaper.stdin.write(f"+{self._process.pid}\n".encode())
        probe = spec.probe()
        self._watch = EngineWatch(probe) if probe else None


def _supervise(path: Path) -> int:
    """`vigor prepare` removes a file that is out of date, and waits for this lock on it."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    while not signals:
        try:
            file = path.open("rb")
        except FileNotFoundError:
            time.sleep(_POLL_S)
            continue
        with file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if (status := _run_while_current(file, signals)) is not None:
                return status
    return 128 + signals[0]


def _run_while_current(file: IO[bytes], signals: list[int]) -> int | None:
    processes = [_SupervisedProcess(spec) for spec in _read(file.read())]
    try:
        while not signals:
            if not os.fstat(file.fileno()).st_nlink:
                _say("stopping, to start again with the run's new settings")
                break
            for process in processes:
                if (status := process.exit_status()) is not None:
                    return status
            time.sleep(_POLL_S)
        return None
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.reap()


def _read(text: bytes) -> list[ProcessSpec]:
    return [ProcessSpec(**fields) for fields in json.loads(text)]


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _main(mode: str, path: Path, arguments: list[str]) -> int | str | None:
    if mode == "supervise" and arguments:
        # As from `docker compose run trainer eval`, which would otherwise train.
        return (
            f"this service runs what `setup` wrote to {path}, and takes no command; change the "
            "config, or run a `vigor` command with `docker compose run setup COMMAND`"
        )
    if mode == "supervise":
        return _supervise(path)
    specs = _read(path.read_bytes())
    probes = [probe for spec in specs if (probe := spec.probe())]
    if mode == "ready":
        return 0 if all(probe.is_ready() for probe in probes) else "an engine does not answer"
    if mode == "alive":
        return probes[0].why_restart()
    if mode == "exec":
        (spec,) = specs
        os.execvpe(spec.command[0], spec.command + arguments, os.environ | spec.env)
    return __doc__


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
