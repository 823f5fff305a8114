"""Starts the services that a config gives no URL for, and watches them while the trainer runs."""

import argparse
import contextlib
import dataclasses
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vigor_cli.stack import launches
from vigor_cli.stack.cores import CoreKeeper, thread_variables
from vigor_cli.stack.gpus import place, visible_gpus
from vigor_cli.stack.launches import HOST, Launch
from vigor_cli.stack.ports import ReservedPorts
from vigor_cli.stack.processes import Child, ChildProcesses
from vigor_cli.stack.scripts.launcher import EngineProbe, EngineWatch, key_for_engines
from vigor_proto import VigorError
from vigor_trainer.config.agent import DEFAULT_NAME, PYTHON_TOOL, STARTED_AGENT, AgentConfig
from vigor_trainer.engine_checks import is_prepared
from vigor_trainer.loop.stopping import StopRequest
from vigor_trainer.store.files import writing

if TYPE_CHECKING:
    from vigor_trainer.config import Config

_POLL_S = 0.1
# Once a rank has ended, no checkpoint can be saved. Rank 0 gets this long to print its error.
_ERROR_REPORT_S = 5
_ENGINE_STOP_S = 10


@contextlib.contextmanager
def local_stack(config: "Config", log_dir: Path) -> Iterator["LocalStack"]:
    """Starts the services, and yields without waiting for them to be ready."""
    with StopRequest().listening() as stop, contextlib.closing(ChildProcesses()) as children:
        stack = LocalStack(children, log_dir, stop)
        with contextlib.closing(stack):
            # An allocator that already runs has its own engines and verifiers.
            stack.allocator_url = (
                config.allocator.url[0] if config.allocator.url else stack.start(config)
            )
            if config.agent and config.agent.loops and not is_prepared("agent"):
                stack.start_agents(config, config.agent)
            yield stack


class LocalStack:
    allocator_url: str

    def __init__(self, children: ChildProcesses, log_dir: Path, stop: StopRequest) -> None:
        self._children = children
        self._stop = stop
        self._log_dir = log_dir
        self.api_key = os.environ.get("VIGOR_API_KEY", "")
        self.urls: dict[str, str] = {}
        """Of each service that was started, by its name."""
        self._services: dict[str, Child] = {}
        self._engines: dict[str, tuple[Launch, EngineWatch]] = {}
        self._ports = ReservedPorts()
        self._trainer_gpus: list[str] = []
        self._verifiers: list[str] = []
        self._agent_name = ""
        self._cores = CoreKeeper()
        self._has_cpu_threads = False
        self._ranks: list[Child] = []

    def start(self, config: "Config") -> str:
        # Every user of a machine can reach its loopback ports.
        self.api_key = self.api_key or secrets.token_hex(24)
        engines = config.engine.url or self._start_engines(config)
        verifiers = self._verifiers_for(config)
        port = self._port(config.allocator.args)
        launch = launches.allocator_launch(config.allocator, port, engines, verifiers)
        return self._start("allocator", launch)

    def start_agents(self, config: "Config", agent: AgentConfig) -> None:
        """The service calls the allocator until it answers, so neither waits for the other."""
        # Another command may share a given allocator, with another agent.
        is_shared = config.allocator.url
        self._agent_name = f"agent-{secrets.token_hex(4)}" if is_shared else DEFAULT_NAME
        may_start_verifier = not is_shared or PYTHON_TOOL in agent.tools
        launch = launches.agents_launch(
            config,
            self._port(agent.args),
            self._agent_name,
            config.allocator.url or [self.allocator_url],
            self._verifiers_for(config) if may_start_verifier else config.verifier.url,
        )
        self._start("agents service", launch, log_name="agents")

    def check(self) -> None:
        """Fails if a service has ended, and restarts an engine that is wedged or damaged."""
        for child in self._services.values():
            if child.process.poll() is not None:
                raise VigorError(child.exit_message())
        for name, (launch, watch) in self._engines.items():
            if watch.reason:
                print(f"warning: restarting the {name}: {watch.reason}", file=sys.stderr)
                self._children.stop([self._services[name]], grace_s=_ENGINE_STOP_S)
                self._start_engine(name, launch, watch.probe.kind)
        if self._has_cpu_threads:
            computing = [*(self._services[name] for name in self._engines), *self._ranks]
            others = [child for child in self._services.values() if child not in computing]
            self._cores.update(*([c.process.pid for c in each] for each in (computing, others)))

    def watch_until(self, condition: Callable[[], bool]) -> bool:
        """Checks the services meanwhile. False if a signal came first."""
        while not (self._stop.is_set or condition()):
            self.check()
            time.sleep(_POLL_S)
        return not self._stop.is_set

    def close(self) -> None:
        for _, watch in self._engines.values():
            watch.close()
        self._ports.close()

    def run(
        self, command: Sequence[str], env: Mapping[str, str], processes: int, stop_s: float
    ) -> int:
        """Runs the trainer's ranks, with torchrun's variables, until they end or must stop."""
        shared = {
            **launches.gpu_variables(self._trainer_gpus),
            **thread_variables(processes),
            "VIGOR_API_KEY": self.api_key,
            STARTED_AGENT: self._agent_name,
            "MASTER_ADDR": HOST,
            "MASTER_PORT": str(self._ports.reserve()),
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            **env,
        }
        self._ranks = ranks = [
            self._children.start(
                f"trainer's rank {rank}", command, shared | {"RANK": rank, "LOCAL_RANK": rank}
            )
            for rank in map(str, range(processes))
        ]
        try:
            status = self._wait_for(ranks)
        except VigorError:
            self._stop_ranks(ranks, stop_s)
            # A scheduler signals every process of a job, so a service may be the first to end.
            if not self._stop.is_set:
                raise
        else:
            self._stop_ranks(ranks, stop_s)
        return self._stop.status if self._stop.is_set else status

    def _stop_ranks(self, ranks: list[Child], stop_s: float) -> None:
        """The ranks save a checkpoint on SIGTERM. That needs every rank, so wait until one ends."""
        for rank in ranks:
            rank.process.terminate()
        deadline = time.monotonic() + stop_s
        while all(rank.process.poll() is None for rank in ranks) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._children.stop(ranks[:1], grace_s=_ERROR_REPORT_S)
        self._children.stop(ranks[1:], grace_s=0)

    def _wait_for(self, ranks: list[Child]) -> int:
        while not self._stop.is_set:
            self.check()
            codes = [rank.process.poll() for rank in ranks]
            for rank, code in zip(ranks, codes, strict=True):
                # A rank that exits prints its own error. One that a signal killed cannot.
                if code and code < 0:
                    raise VigorError(rank.exit_message())
            if any(codes) or None not in codes:
                return next(filter(None, codes), 0)
            time.sleep(_POLL_S)
        return self._stop.status

    def _verifiers_for(self, config: "Config") -> list[str]:
        if not (config.verifier.url or self._verifiers):
            launch = launches.verifier_launch(config, self._port(config.verifier.args))
            self._verifiers = [self._start("verifier", launch)]
        return config.verifier.url or self._verifiers

    def _start_engines(self, config: "Config") -> list[str]:
        engine = config.engine
        placement = place(engine, config.trainer.processes, visible_gpus())
        self._trainer_gpus = placement.trainer
        # vLLM and SGLang compute in processes of their own, and choose their own threads.
        threads = thread_variables() if engine.kind == "builtin" else {}
        has_several = threads.get("OMP_NUM_THREADS", "1") != "1"
        self._has_cpu_threads = has_several and not placement.trainer
        urls = []
        for number, gpus in enumerate(placement.engines, 1):
            launch = launches.engine_launch(
                engine,
                config.model.name,
                self._port(engine.args),
                gpus,
                lora=config.trainer.lora,
                trust_remote_code=config.model.trust_remote_code,
            )
            name = f"engine {number}" if engine.replicas > 1 else "engine"
            launch = dataclasses.replace(launch, env=threads | launch.env)
            urls.append(self._start_engine(name, launch, engine.kind))
        return urls

    def _start_engine(self, name: str, launch: Launch, kind: str) -> str:
        url = self._start(name, launch)
        key = key_for_engines(os.environ | self._environment(launch))
        self._engines[name] = launch, EngineWatch(EngineProbe(kind, launch.port, key))
        return url

    def _environment(self, launch: Launch) -> dict[str, str]:
        return {"VIGOR_API_KEY": self.api_key} | launch.env

    def _start(self, name: str, launch: Launch, log_name: str = "") -> str:
        log = self._log_dir / f"{log_name or name.replace(' ', '-')}.log"
        with writing(log):
            self._log_dir.mkdir(parents=True, exist_ok=True)
            env = self._environment(launch)
            self._services[name] = self._children.start(name, launch.command, env, log)
        self.urls[name] = launch.url
        return launch.url

    def _port(self, arguments: list[str]) -> int:
        """The `--port` among a user's arguments, or else a free one."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--port", type=int, default=0)
        return self._ports.reserve(parser.parse_known_args(arguments)[0].port)
