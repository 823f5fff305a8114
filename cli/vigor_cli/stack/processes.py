"""Child processes that end with their parent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vigor_cli.stack.scripts import SCRIPTS
from vigor_proto import VigorError

_LOG_TAIL_BYTES = 16 * 1024
# OpenMP's idle threads spin for milliseconds, on the cores that the other children need.
_DEFAULT_VARIABLES = {"GOMP_SPINCOUNT": "2000"}


@dataclass(frozen=True, eq=False)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path | None
    log_start: int = 0
    """Where this process's part of the log begins; a resumed run appends."""

    def exit_message(self) -> str:
        code = self.process.returncode
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if self.log is None:
            return f"the {self.name} {how}"
        cause, *trace = self._last_error(self.log) if code > 0 else [""]
        summary = f"the {self.name} {how}{cause and ': '}{cause} (its log is {self.log})"
        return "\n".join([summary, *trace])

    def _last_error(self, log: Path) -> list[str]:
        """One line, and then the traceback of the user's own code, if that comes with it."""
        with log.open("rb") as file:
            file.seek(max(self.log_start, log.stat().st_size - _LOG_TAIL_BYTES))
            lines = [line for line in file.read().decode(errors="replace").split("\n") if line]
        own = [place for place, line in enumerate(lines) if line.startswith("error: ")]
        faults = [line for line in lines if "error: " in line.lower()] or lines or [""]
        last = faults[-1]
        with contextlib.suppress(ValueError, KeyError, TypeError):
            last = str(json.loads(last)["message"])
        shown = lines[own[-1] :] if own else []
        shown = shown if any(line.startswith('  File "') for line in shown) else [last]
        return ["".join(filter(str.isprintable, s.removeprefix("error: ")))[:600] for s in shown]


class ChildProcesses:
    """Each child has its own process group, so Ctrl-C reaches only the parent, which stops them."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", SCRIPTS / "reaper.py"],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path | None = None
    ) -> Child:
        """Without a `log`, the child writes where this process does."""
        with log.open("ab") if log else contextlib.nullcontext() as output:
            log_start = output.tell() if output else 0
            try:
                process = subprocess.Popen(
                    command,
                    env={**_DEFAULT_VARIABLES, **os.environ, **env},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise VigorError(
                    f"cannot start the {name}: {command[0]}: {error.strerror}"
                ) from None
        self._tell_reaper(f"+{process.pid}")
        self._children.append(Child(name, process, log, log_start))
        return self._children[-1]

    def stop(self, children: Sequence[Child], grace_s: float) -> None:
        for child in children:
            child.process.terminate()
        deadline = time.monotonic() + grace_s
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(30)
            self._tell_reaper(f"-{child.process.pid}")
            self._children.remove(child)

    def close(self) -> None:
        try:
            self.stop(list(self._children), grace_s=5)
        finally:
            # Closing the reaper's input kills any child that a second Ctrl-C left running.
            self._reaper.communicate(timeout=30)

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())
