"""The caller's side of the supervisor: starts it, shows its output, and stops it."""

import codecs
import contextlib
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tomli_w

from vigor_cli.main import ERROR_FILE
from vigor_cli.stack.processes import Child
from vigor_proto import VigorError
from vigor_rl._loading import PRIVATE_FOLDER
from vigor_trainer.config import Config
from vigor_trainer.store.files import writing

CONFIG_FILE = "config.toml"
READY_FILE = "ready"
"""The supervisor of `serve` writes the allocator's URL here, once every service is ready."""
_POLL_S = 0.1
# The supervisor gives the trainer an hour to save, and the services a few seconds more.
_STOP_S = 3700
_KILL_S = 30
# A launcher may pass on a Ctrl-C that the terminal also sent. Within this time, both count as one.
_SAME_INTERRUPT_S = 0.5
_KEPT_ERROR_CHARACTERS = 8000
_TRACEBACK = "Traceback (most recent call last):"
# A kernel sets FORCE_COLOR, by which rich would take a pipe for a terminal and redraw its bar.
_FOR_A_PIPE = {"PYTHONIOENCODING": "utf-8:backslashreplace", "TTY_COMPATIBLE": "0"}


class SupervisorProcess:
    """It has a session of its own, so an interrupt reaches only the caller, which passes it on."""

    def __init__(
        self,
        config: Config,
        arguments: Sequence[str],
        private: Path,
        variables: Mapping[str, str] = {},
    ) -> None:
        with writing(file := private / CONFIG_FILE):
            settings = config.model_dump(mode="json", exclude_none=True)
            file.write_text(tomli_w.dumps(settings), encoding="utf-8")
        self._errors, self._last_stderr = private / "errors", ""
        own = {PRIVATE_FOLDER: str(private), ERROR_FILE: str(self._errors), "PYTHONUNBUFFERED": "1"}
        # A terminal is handed on as it is, so that it gets the progress bar.
        on_terminal = sys.stdout is sys.__stdout__ and os.isatty(1)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vigor_rl._supervisor", *arguments],
            env={**os.environ, **own, **variables} | ({} if on_terminal else _FOR_A_PIPE),
            stdin=subprocess.PIPE,
            stdout=None if on_terminal else subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._stopping = threading.RLock()
        self._pipes = selectors.DefaultSelector()
        for name in ("stdout", "stderr"):
            if pipe := getattr(self._process, name):
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                self._pipes.register(pipe, selectors.EVENT_READ, (name, decoder))

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def show_output(self, until: Callable[[], object]) -> None:
        """Also returns when it ends. On the caller's thread, by which a notebook finds the cell."""
        while not (self.has_ended or until()):
            self._copy_output()

    def stop(self) -> None:
        """Lets it save and end. Another interrupt meanwhile ends everything at once."""
        with self._stopping:  # Threads may share the client of `serve`.
            try:
                self._process.terminate()
                self._wait_for_end()
            finally:
                self._kill()

    def failure(self) -> VigorError | None:
        """Why it ended, unless it succeeded. Call `stop` first."""
        if not self._process.returncode:
            return None
        handed_over = self._errors.read_text("utf-8") if self._errors.exists() else ""
        if messages := list(dict.fromkeys(filter(None, handed_over.split("\0")))):
            return VigorError("\n".join(messages))
        _, mark, trace = self._last_stderr.rpartition(_TRACEBACK)
        if mark and self._process.returncode == 1:
            return VigorError(f"{trace.strip().splitlines()[-1]}\n{mark}{trace.rstrip()}")
        if self._process.returncode > 128:
            return VigorError(f"stopped from outside, by signal {self._process.returncode - 128}")
        return VigorError(Child("supervisor", self._process, None).exit_message())

    def _wait_for_end(self) -> None:
        began = time.monotonic()
        while not self.has_ended and time.monotonic() < began + _STOP_S:
            try:
                self._copy_output()
            except KeyboardInterrupt:
                if time.monotonic() > began + _SAME_INTERRUPT_S:
                    raise

    def _kill(self) -> None:
        """The supervisor's reaper holds the pipes open until it has killed every other child."""
        self._process.kill()
        self._process.wait(_KILL_S)
        deadline = time.monotonic() + _KILL_S
        while self._pipes.get_map() and time.monotonic() < deadline:
            self._copy_output()
        self._pipes.close()
        for pipe in filter(None, (self._process.stdin, self._process.stdout, self._process.stderr)):
            pipe.close()

    def _copy_output(self) -> None:
        for key, _ in self._pipes.select(_POLL_S):
            name, decoder = key.data
            if not (data := os.read(key.fd, 1 << 16)):
                self._pipes.unregister(key.fileobj)
            text = decoder.decode(data, final=not data)
            if name == "stderr":
                self._last_stderr = (self._last_stderr + text)[-_KEPT_ERROR_CHARACTERS:]
            _show(text, name)


def _show(text: str, name: str) -> None:
    """An output that is closed, or that lacks a character, must not end a run."""
    if text and (stream := getattr(sys, name)):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
