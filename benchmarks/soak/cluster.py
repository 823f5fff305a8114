"""Real `vigor` processes and a Redis, any of which can be stopped and started again."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import httpx
from redis import Redis

from tests.support.processes import ROOT, free_port, redis_server, wait_until

LEASE_S = 1
REWARD = f"{ROOT}/benchmarks/soak/reward.py:checksum"
_PREFIX = "vigor:{default}:"

# Forked from a process that has imported everything, so that a restart does not import torch.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "transformers.models.llama.modeling_llama",
        "vigor_allocator.app",
        "vigor_engine.app",
        "vigor_trainer.loop.start",
        "vigor_verifier.app",
    ]
)


def _run_vigor(arguments: list[str], variables: dict[str, str], log: Path) -> None:
    from vigor_cli.main import main

    def end_with_the_benchmark() -> None:
        multiprocessing.parent_process().join()
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    threading.Thread(target=end_with_the_benchmark, daemon=True).start()
    os.environ.update(variables)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(main(arguments))


class Command:
    """One `vigor` command. A server has a `url`, and `start` waits until it answers."""

    def __init__(self, log: Path, *arguments: object, url: str = "", **variables: str) -> None:
        self.log, self.url = log, url
        self._arguments, self._variables = list(map(str, arguments)), variables

    def start(self) -> None:
        arguments = (self._arguments, self._variables, self.log)
        self.process = _FORKS.Process(target=_run_vigor, args=arguments)
        self.process.start()
        if self.url:
            wait_until(self._answers, self.log.stem)

    def signal(self, number: int) -> None:
        os.kill(self.process.pid, number)

    def wait(self) -> None:
        self.process.join(120)
        assert not self.process.is_alive(), f"{self.log.stem} does not stop"

    def kill(self) -> None:
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.wait()

    def _answers(self) -> bool:
        assert self.process.is_alive(), self.log.read_text()[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz", verify=False, trust_env=False).is_success
        return False


class Cluster(contextlib.ExitStack):
    """Two allocators, two engines, a verifier and a Redis that syncs every write."""

    def start(self, folder: Path, model: Path) -> None:
        self._folder = folder
        folder.mkdir()
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        self.redis = self.enter_context(redis_server(folder, *durable))
        self._store = self.enter_context(Redis(port=self.redis.port, socket_timeout=30))
        self.verifier = self._serve("verifier", "--plugin", REWARD, "--workers", 1)
        self.engines = [self._serve("engine", "--model", model, "--threads", 1) for _ in range(2)]
        flags = ["--redis", self.redis.url, "--verifier", self.verifier.url]
        flags += ["--lease-s", LEASE_S, "--engine-health-timeout-s", 2]
        flags += [part for engine in self.engines for part in ("--engine", engine.url)]
        self.allocators = [self._serve("allocator", *flags) for _ in range(2)]

    def trainer(self, config: Path, run: Path, overrides: list[str]) -> Command:
        urls = json.dumps([allocator.url for allocator in self.allocators])
        arguments = [f"--run.dir={run}", f"--allocator.url={urls}", *overrides]
        log = self._folder / f"{run.name}.log"
        return self._started(Command(log, "train", config, *arguments, RANK="0", WORLD_SIZE="1"))

    def is_in(self, moment: str) -> bool:
        """Whether a `push` or a `batch` is under way now."""
        pool = json.loads(self._store.hget(f"{_PREFIX}pool", "document"))
        if moment == "push":
            return pool["operation"] is not None
        return not pool["operation"] and bool(self._store.zcard(f"{_PREFIX}journal:open"))

    def leader_first(self) -> list[Command]:
        """The leader is the replica that has counted an update since this was called."""

        def updates() -> list[float]:
            return [_updates(allocator.url) for allocator in self.allocators]

        before = updates()
        after = wait_until(lambda: (now := updates()) != before and now, "a push")
        return self.allocators[:: 1 if after[0] != before[0] else -1]

    def _serve(self, service: str, *flags: object) -> Command:
        port = free_port()
        log, url = self._folder / f"{service}-{port}.log", f"http://127.0.0.1:{port}"
        return self._started(Command(log, "serve", service, "--port", port, *flags, url=url))

    def _started(self, command: Command) -> Command:
        command.start()
        self.callback(command.kill)
        return command


def _updates(url: str) -> float:
    lines = httpx.get(f"{url}/metrics", verify=False, trust_env=False, timeout=60).text.splitlines()
    counts = (x for x in lines if x.startswith("vigor_allocator_policy_updates_total"))
    return sum(float(line.rpartition(" ")[2]) for line in counts)
