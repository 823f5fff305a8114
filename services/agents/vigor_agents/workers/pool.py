"""Starts workers, gives them episodes, and finds the episode that kills one."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator
from subprocess import DEVNULL

import msgspec

from vigor_agents.episode import Episode
from vigor_agents.loops.spec import AgentSpec
from vigor_agents.tether import kill_group, tethered
from vigor_agents.workers import messages
from vigor_agents.workers.messages import CannotLoad, Ended, FromWorker, Start, Stop, ToWorker
from vigor_proto.errors import VigorError

_log = logging.getLogger(__name__)
_LOAD_S = 600
_GRACE_S = 5  # For a stopped agent to clean up, before it is interrupted again.
_HELD_UP_S = 2  # A longer gap between heartbeats means that no episode could run.
_SPLIT = 4
_MOST_SPARE_WORKERS = 16
_MOST_STUCK_THREADS = 64
_decode = msgspec.json.Decoder(FromWorker).decode


class WorkerDied(VigorError):
    def __init__(self, cause: str, *, was_alone: bool, has_frozen: bool = False) -> None:
        super().__init__(f"the agent's process {cause}")
        self.was_alone = was_alone
        """It ran no other episode, so this one is to blame."""
        self.has_frozen = has_frozen


class Worker:
    def __init__(self, spec: AgentSpec, frozen_s: float, permits: asyncio.Semaphore | None) -> None:
        self.users = 0
        """Episodes that run here, or wait for the process to start."""
        self.is_spare = permits is not None
        self.heirs: Iterator[Worker] | None = None
        """The workers that share out its episodes, once it has died or held them up."""
        self.episodes = 0
        """All that it was ever given."""
        self.held_up_s = 0.0
        """All the time for which it was frozen."""
        self._spec, self._frozen_s = spec, frozen_s
        self._running: dict[str, asyncio.Future[Ended]] = {}
        self._stopped_at: dict[str, float] = {}
        """Episodes that were told to stop, and have not."""
        self._loaded = asyncio.Event()
        self._heard_at = 0.0
        self._has_frozen = False
        self._death: WorkerDied | None = None
        self._life = asyncio.create_task(self._live(permits))

    @property
    def is_alive(self) -> bool:
        return self._death is None

    async def loaded(self) -> None:
        await self._loaded.wait()
        if self._death:
            raise self._death

    async def answering(self) -> None:
        """Returns at its next heartbeat. Raises `WorkerDied` if it is frozen."""
        since = time.monotonic()
        while self._heard_at < since:
            await self.loaded()
            await asyncio.sleep(messages.HEARTBEAT_S)

    async def run(self, episode: Episode) -> Ended:
        """Cancelling it stops the agent. Raises `WorkerDied`."""
        await self.loaded()
        key = episode.api_key
        self.episodes += 1
        self._running[key] = ended = asyncio.Future[Ended]()
        self._send(Start(dataclasses.asdict(episode)))
        try:
            return await ended
        finally:
            if self._running.pop(key, None) is not None and self.is_alive:
                self._stopped_at[key] = time.monotonic()
                self._send(Stop(key))

    def end(self) -> "asyncio.Task[None]":
        self._died("was stopped")
        self._life.cancel()
        return self._life

    async def _live(self, permits: asyncio.Semaphore | None) -> None:
        cause = "was stopped"
        try:
            async with permits or contextlib.nullcontext(), self._process() as (process, reader):
                # The rest of its group holds the socket too, which would hide its exit.
                ending = asyncio.create_task(process.wait())
                ending.add_done_callback(lambda _: kill_group(process))
                if (found := await self._listen(reader)) is None:
                    await asyncio.wait([ending], timeout=1)
                cause = found or f"ended with status {process.returncode}"
        except (OSError, ValueError) as error:
            cause = f"failed: {error}"
        finally:
            self._died(cause)

    @contextlib.asynccontextmanager
    async def _process(
        self,
    ) -> AsyncIterator[tuple[asyncio.subprocess.Process, asyncio.StreamReader]]:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", "vigor_agents.workers.child", str(theirs.fileno())]
        command.append(msgspec.json.encode(self._spec).decode())
        with ours, theirs:
            async with tethered(command, [theirs.fileno()], stdin=DEVNULL, env=_env()) as process:
                theirs.close()
                limit = messages.MAX_LINE_BYTES
                reader, self._channel = await asyncio.open_connection(sock=ours.dup(), limit=limit)
                with contextlib.closing(self._channel):
                    yield process, reader

    async def _listen(self, reader: asyncio.StreamReader) -> str | None:
        """Why the worker must go, or None if it ended by itself."""
        while True:
            patience_s = self._frozen_s if self._loaded.is_set() else _LOAD_S
            try:
                async with asyncio.timeout(patience_s):
                    line = await reader.readline()
            except ConnectionError:
                return None
            except TimeoutError:
                self._has_frozen = self._loaded.is_set()
                return f"did not answer for {patience_s:g} s"
            if not line.endswith(b"\n"):
                return None
            earlier, self._heard_at = self._heard_at, time.monotonic()
            if self._loaded.is_set() and (gap_s := self._heard_at - earlier) > _HELD_UP_S:
                self.held_up_s += gap_s
            match _decode(line):
                case CannotLoad(error):
                    return f"cannot load it: {error}"
                case Ended(key) as ended:
                    self._stopped_at.pop(key, None)
                    if (waiting := self._running.pop(key, None)) and not waiting.done():
                        waiting.set_result(ended)
                case _:
                    self._loaded.set()
                    since = self._heard_at - _GRACE_S
                    stuck = [key for key, at in self._stopped_at.items() if at < since]
                    if len(stuck) > _MOST_STUCK_THREADS:
                        return f"had {len(stuck)} episodes that could not be stopped"
                    for key in stuck:
                        self._send(Stop(key))

    def _send(self, order: ToWorker) -> None:
        # A death may close the socket before `_live` reports it, and uvloop then raises on a write.
        if not self._channel.is_closing():
            self._channel.write(messages.line(order))

    def _died(self, cause: str) -> None:
        if self._death is None:
            self._death = WorkerDied(cause, was_alone=self.users <= 1, has_frozen=self._has_frozen)
            self._loaded.set()
            for waiting in self._running.values():
                if not waiting.done():
                    waiting.set_exception(self._death)


class Workers:
    def __init__(self, spec: AgentSpec, count: int, frozen_s: float) -> None:
        self._spec, self._count, self._frozen_s = spec, count, frozen_s
        self._regular: list[Worker] = []
        self._spare: set[Worker] = set()
        self._permits = asyncio.Semaphore(_MOST_SPARE_WORKERS)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises `WorkerDied` if the agent cannot be loaded."""
        try:
            self._replace_dead()
            for worker in self._regular:
                await worker.loaded()
            yield
        finally:
            await asyncio.wait([worker.end() for worker in (*self._regular, *self._spare)])

    @contextlib.contextmanager
    def borrow(self, instead_of: Worker | None) -> Iterator[Worker]:
        """The least busy worker, or one for an episode whose own worker died.

        A dead worker's episodes are split among spare ones. So one that kills each worker it meets
        is soon alone, and costs no other episode an attempt.
        """
        if instead_of is None:
            self._replace_dead()
            worker = min(self._regular, key=lambda each: each.users)
        else:
            if instead_of.heirs is None:
                _log.warning("a worker died or froze, and its episodes start again")
                instead_of.heirs = itertools.cycle(self._new_spare() for _ in range(_SPLIT))
            worker = next(instead_of.heirs)
            worker = worker if worker.is_alive else self._new_spare()
        worker.users += 1
        try:
            yield worker
        finally:
            worker.users -= 1
            if worker.is_spare and not worker.users:
                self._spare.discard(worker)
                worker.end()

    def _new_spare(self) -> Worker:
        self._spare.add(worker := Worker(self._spec, self._frozen_s, self._permits))
        return worker

    def _replace_dead(self) -> None:
        self._regular = [worker for worker in self._regular if worker.is_alive]
        while len(self._regular) < self._count:
            self._regular.append(Worker(self._spec, self._frozen_s, None))


def _env() -> dict[str, str]:
    """Without the services' keys, which a tool that the model steers could otherwise print."""
    env = {k: v for k, v in os.environ.items() if not (k.startswith("VIGOR_") and "KEY" in k)}
    bypass = [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]
    return env | dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, bypass)))
