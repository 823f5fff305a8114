"""Real processes on loopback ports, for tests and benchmarks."""

import collections
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
VIGOR = [sys.executable, "-m", "vigor_cli"]
# A parent-death signal comes when the starting thread ends, so one lasting thread starts them all.
_STARTER = ThreadPoolExecutor(max_workers=1)
_PORT_HOLDERS = collections.deque()
_MOST_PORTS_HELD = 200


def free_port():
    """It stays bound, with nobody listening. Linux then gives it to no parallel test that asks for
    a free port, but lets a server that names it bind it."""
    _PORT_HOLDERS.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux" or len(_PORT_HOLDERS) > _MOST_PORTS_HELD:
        _PORT_HOLDERS.popleft().close()
    return port


def wait_until(condition, what, timeout=120, pause=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
    return result


class Server:
    """A process that listens on `port`. It can be paused, killed and started again there."""

    def __init__(self, command, port, env=None, ready_path="/readyz"):
        self.command = [str(part) for part in command]
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._env = {**os.environ, **(env or {})}
        self._ready_path = ready_path
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    def start(self):
        # The leader of its own group, so that `kill` takes its children too.
        tether = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
        self.process = _STARTER.submit(
            subprocess.Popen,
            tether + self.command,
            env=self._env,
            cwd=ROOT,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
        ).result(timeout=300)
        try:
            wait_until(self._is_ready, " ".join(self.command), timeout=300)
        except BaseException:
            self.kill()
            raise
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait(timeout=30)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def _is_ready(self):
        assert self.process.poll() is None, f"{self.command} exited:\n{self.log()}"
        try:
            socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
            return not self._ready_path or (
                httpx.get(self.url + self._ready_path, verify=False, trust_env=False).is_success
            )
        except (OSError, httpx.TransportError):
            return False


def vigor_server(service, *flags, port=None, env=None, ready_path="/readyz"):
    port = port or free_port()
    return Server([*VIGOR, "serve", service, "--port", port, *flags], port, env, ready_path)


def redis_server(folder, *flags, port=None):
    search = os.pathsep.join([os.environ["PATH"], str(ROOT / ".cache/redis/bin")])
    program = shutil.which("redis-server", path=search)
    assert program, "redis-server is not installed; `make test` installs it"
    port = port or free_port()
    command = [program, "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    server = Server([*command, *flags], port, ready_path=None)
    server.url = f"redis://127.0.0.1:{port}"
    return server
