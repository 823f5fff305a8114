"""The trainer's end of a process group with engines. Each kind of engine meets in its own way.

Neither touches torch.distributed's default group, which belongs to the training ranks.
"""

import secrets
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed

from vigor_proto import Engine, VigorError
from vigor_proto.policy import BroadcastGroup

_TIMEOUT = timedelta(minutes=5)
Send = Callable[[torch.Tensor], object]


def can_join(engine: Engine, device: torch.device) -> bool:
    """vLLM receives only over NCCL."""
    return engine.takes_broadcast and (engine.kind == "sglang" or device.type == "cuda")


class EngineProcessGroup:
    """Engines of one kind. They join during the first push, and stay for the later ones."""

    def __init__(self, members: Sequence[Engine], address: str, device: torch.device) -> None:
        self._kind = members[0].kind
        if self._kind == "vllm" and find_spec("vllm") is None:
            raise VigorError(
                "a broadcast to vLLM needs vllm installed beside the trainer; "
                'install vigor-rl[vllm], or use transport = "folder"'
            )
        self._size = 1 + sum(engine.workers or 0 for engine in members)
        self._device = device
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            self._listener = socket.create_server((address, 0), family=family)
        except OSError as error:
            raise VigorError(f"cannot listen on {address} for the broadcast: {error}") from error
        self._send: Send | None = None
        self.is_sound = True
        self.spec = BroadcastGroup(
            name=f"vigor-{secrets.token_hex(6)}",
            address=address,
            port=self._listener.getsockname()[1],
            backend="nccl" if device.type == "cuda" else "gloo",
            engines=[engine.id for engine in members],
        )

    def has_exactly(self, members: Sequence[Engine]) -> bool:
        joined = [engine.id for engine in members if engine.group == self.spec.name]
        return self.is_sound and len(joined) == len(members) and joined == self.spec.engines

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        """Blocks until the engines have been told to receive, and have."""
        self.is_sound = False
        if self._device.type == "cuda":
            # Both belong to the calling thread. The stream keeps out of training's way.
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))
        # Held only by this call meanwhile: a failure closes it, which frees the other members.
        send, self._send = self._send, None
        send = send or (self._meet_vllm() if self._kind == "vllm" else self._meet_sglang())
        for tensor in tensors:
            send(tensor.to(self._device).contiguous())
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self._send, self.is_sound = send, True

    def close(self) -> None:
        self._listener.close()
        self._send, self.is_sound = None, False

    def _meet_sglang(self) -> Send:
        dist: Any = torch.distributed  # It declares no types for its stores and backends.
        store = dist.TCPStore(
            self.spec.address,
            self.spec.port,
            self._size,
            is_master=True,
            timeout=_TIMEOUT,
            master_listen_fd=self._listener.detach(),
            use_libuv=False,
        )
        # The prefixes that SGLang's `init_custom_process_group` and then torch put on each key.
        for prefix in (self.spec.name, f"{self.spec.name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        backend = dist.ProcessGroupNCCL if self._device.type == "cuda" else dist.ProcessGroupGloo
        group = backend(store, 0, self._size, _TIMEOUT)
        return lambda tensor: group.broadcast(tensor, 0).wait()

    def _meet_vllm(self) -> Send:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self._listener.close()  # vLLM binds the port itself.
        meeting = {"master_address": self.spec.address, "master_port": self.spec.port}
        communicator = trainer_init(meeting | {"world_size": self._size})
        # vLLM's communicator turns itself off in silence, and its broadcasts then do nothing.
        if communicator.disabled:
            raise VigorError("vLLM cannot load NCCL in the trainer's environment")
        return lambda tensor: communicator.broadcast(tensor, 0, torch.cuda.current_stream())
