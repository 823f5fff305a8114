"""Sends weights straight to the engines, while the allocator tells them to receive."""

import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from urllib.parse import urlsplit

import torch

from vigor_client import AllocatorError, Client
from vigor_proto import Engine, Policy, PolicyUpdate, VigorError
from vigor_proto.policy import Broadcast, TensorSpec
from vigor_trainer.export.tensors import Bundle, NamedTensors, bundles
from vigor_trainer.publish.groups import EngineProcessGroup, can_join
from vigor_trainer.publish.nccl import SAME_NCCL
from vigor_trainer.publish.threads import in_daemon_thread

_log = logging.getLogger(__name__)

# SGLang allocates a whole bucket at once, beside its weights and its cache.
BUCKET_BYTES = 2**28
_ATTEMPTS = 3
# Long enough for the allocator's health check to notice an engine that has died.
_RETRY_AFTER_S = 3
_POLL_S = 0.05


class Broadcaster:
    def __init__(self, client: Client, host: str | None, patience_s: float) -> None:
        self._client = client
        self._patience_s = patience_s
        self._host = host
        on_gpu = torch.cuda.is_available()
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        self._groups: list[EngineProcessGroup] = []

    def push(self, update: PolicyUpdate, tensors: NamedTensors, path: Callable[[], str]) -> Policy:
        """`path` writes the weights to a folder, for the engines that cannot join a group."""
        buckets = list(bundles(tensors, BUCKET_BYTES))
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._attempt(update, buckets, path)
            except AllocatorError as error:
                if all(group.is_sound for group in self._groups) and error.status != 409:
                    raise
                _log.warning("the broadcast failed, and is sent again: %s", error)
                self.close()
                time.sleep(_RETRY_AFTER_S)
        try:
            return self._attempt(update, buckets, path)
        except AllocatorError as error:
            if self._device.type != "cuda" or all(group.is_sound for group in self._groups):
                raise
            raise AllocatorError(f"{error}. If NCCL could not connect, {SAME_NCCL}") from None

    def close(self) -> None:
        while self._groups:
            self._groups.pop().close()

    def _attempt(
        self, update: PolicyUpdate, buckets: list[Bundle], path: Callable[[], str]
    ) -> Policy:
        answering = self._answering_engines()
        members = [engine for engine in answering if can_join(engine, self._device)]
        self._regroup(members)
        if members != answering:
            update = update.model_copy(update={"path": path()})
        if not members:
            return self._client.set_policy(update)
        groups = [group.spec for group in self._groups]
        broadcast = Broadcast(groups=groups, buckets=list(map(_describe, buckets)))
        update = update.model_copy(update={"broadcast": broadcast})
        return self._put(update, [tensor for bucket in buckets for tensor in bucket.values()])

    def _answering_engines(self) -> list[Engine]:
        """Waits for one, since engines that are starting or restarting cannot be named yet."""
        deadline = time.monotonic() + self._patience_s
        while not (found := [engine for engine in self._client.engines() if engine.workers]):
            if time.monotonic() > deadline:
                raise VigorError(
                    f"no engine has answered for {self._patience_s:g} s, so the weights cannot be "
                    "broadcast; the allocator's GET /v1/engines says why"
                )
            time.sleep(10 * _POLL_S)
        return found

    def _put(self, update: PolicyUpdate, tensors: list[torch.Tensor]) -> Policy:
        answer = in_daemon_thread(partial(self._client.set_policy, update))
        # A pinned batch can hold the update back for longer than any collective would wait.
        while not wait([answer], _POLL_S).done:
            pending = self._client.policy().pending
            if pending and (pending.version, pending.phase) == (update.version, "loading"):
                sends = [in_daemon_thread(partial(_send, group, tensors)) for group in self._groups]
                wait([answer])
                wait(sends, timeout=_RETRY_AFTER_S)
        return answer.result()

    def _regroup(self, members: Sequence[Engine]) -> None:
        by_kind = defaultdict(list)
        for engine in members:
            by_kind[engine.kind].append(engine)
        old, self._groups = self._groups, []
        for alike in by_kind.values():
            kept = next((group for group in old if group.has_exactly(alike)), None)
            host = self._host or _own_address_towards(alike[0].url)
            self._groups.append(kept or EngineProcessGroup(alike, host, self._device))
        for group in set(old) - set(self._groups):
            group.close()


def _describe(bucket: Bundle) -> list[TensorSpec]:
    return [
        TensorSpec(name=name, dtype=str(t.dtype).removeprefix("torch."), shape=list(t.shape))
        for name, t in bucket.items()
    ]


def _send(group: EngineProcessGroup, tensors: list[torch.Tensor]) -> None:
    try:
        group.send(tensors)
    except Exception as error:  # The allocator sees the same failure, and takes the members out.
        _log.warning("the broadcast to %s failed: %s", ", ".join(group.spec.engines), str(error))


def _own_address_towards(url: str) -> str:
    host = urlsplit(url).hostname
    try:
        family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # Only picks a route: nothing is sent.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise VigorError(f"no route to {host} ({error}); set [engine] broadcast_host") from error
