"""A worker. Each episode has a thread and an event loop, so one that blocks stalls no other."""

import asyncio
import contextlib
import ctypes
import inspect
import math
import numbers
import os
import reprlib
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from vigor_agents.episode import Episode
from vigor_agents.errors import is_outage
from vigor_agents.loops.spec import Agent, AgentSpec, load_agent
from vigor_agents.workers import messages
from vigor_agents.workers.messages import CannotLoad, Ended, Heartbeat, Start, ToWorker
from vigor_proto.errors import VigorError
from vigor_proto.rewards import LONGEST_PART_NAME, MAX_REWARD_PARTS
from vigor_service.user_code import users_traceback

_MOST_CHARACTERS = 4 * 2**20


class _AgentStopped(BaseException):
    """Raised inside an agent's thread. `except Exception` does not catch it."""


class _EpisodeThread(threading.Thread):
    def __init__(self, agent: Agent, episode: Episode, report: Callable[[Ended], None]) -> None:
        super().__init__(daemon=True)
        self._agent, self._episode, self._report = agent, episode, report
        self._lock = threading.Lock()
        self._may_stop = True
        self._cancel: Callable[[], Any] | None = None

    def run(self) -> None:
        key = self._episode.api_key
        try:
            try:
                returned = self._agent(self._episode)
                if inspect.isawaitable(returned):
                    returned = asyncio.run(self._cancellable(returned))
                ended = _ended(key, returned)
            finally:
                with self._lock:
                    self._may_stop = False
        except BaseException as error:  # `sys.exit()` in an agent is a failure like any other.
            cause = str(error) if isinstance(error, VigorError) else users_traceback(error)
            ended = Ended(key, error=_encodable(cause), is_outage=is_outage(error))
        self._report(ended)

    def stop(self) -> None:
        """Cancels an async agent. Any other, or any at a second call, gets `_AgentStopped`."""
        with self._lock:
            cancel, self._cancel = self._cancel, None
            if cancel:
                with contextlib.suppress(RuntimeError):  # Its loop has just closed.
                    cancel()
            elif self._may_stop:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.ident or 0), ctypes.py_object(_AgentStopped)
                )

    async def _cancellable(self, running: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(running)
        self._cancel = partial(task.get_loop().call_soon_threadsafe, task.cancel)
        return await task


def _ended(key: str, returned: Any) -> Ended:
    if returned is None:
        return Ended(key)
    if isinstance(returned, str):
        return Ended(key, text=_encodable(returned[-_MOST_CHARACTERS:]))
    if not isinstance(returned, Mapping):
        return Ended(key, reward=_number(returned, "the agent returned"))
    are_names = all(
        isinstance(name, str) and 0 < len(name) <= LONGEST_PART_NAME for name in returned
    )
    if not (are_names and 0 < len(returned) <= MAX_REWARD_PARTS):
        raise VigorError(
            f"the agent returned {reprlib.repr(returned)}; "
            f"a dict must hold 1 to {MAX_REWARD_PARTS} parts of the reward, by name"
        )
    parts = {name: _number(v, f"the agent's part {name!r} is") for name, v in returned.items()}
    return Ended(key, reward=parts)


def _number(value: Any, subject: str) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy and torch.
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise VigorError(f"{subject} {reprlib.repr(value)}, which is not a finite number")
    return float(value)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _serve(channel: socket.socket, spec: AgentSpec) -> None:
    sending = threading.Lock()
    threads: dict[str, _EpisodeThread] = {}

    def send(message: msgspec.Struct) -> None:
        with sending, contextlib.suppress(OSError):
            channel.sendall(messages.line(message))

    def report(ended: Ended) -> None:
        threads.pop(ended.key, None)
        send(ended)

    def beat() -> None:
        while True:
            send(Heartbeat())
            time.sleep(messages.HEARTBEAT_S)

    try:
        agent = load_agent(spec)
    except BaseException as error:
        cause = str(error) if isinstance(error, VigorError) else users_traceback(error)
        send(CannotLoad(cause))
        return
    threading.Thread(target=beat, daemon=True).start()
    decode = msgspec.json.Decoder(ToWorker).decode
    for line in channel.makefile("rb"):
        if isinstance(order := decode(line), Start):
            episode = Episode(**order.episode)
            threads[episode.api_key] = thread = _EpisodeThread(agent, episode, report)
            thread.start()
        elif running := threads.get(order.key):
            running.stop()


if __name__ == "__main__":
    sys.stdout = sys.stderr  # Not buffered, so a kill loses none of an agent's prints.
    service = socket.socket(fileno=int(sys.argv[1]))
    service.set_inheritable(False)
    _serve(service, msgspec.json.decode(sys.argv[2], type=AgentSpec))
    os._exit(0)  # Without waiting for the threads that an agent left.
