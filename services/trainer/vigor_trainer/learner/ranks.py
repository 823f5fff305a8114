"""The trainer's processes, as torchrun's variables describe them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from vigor_proto import VigorError
from vigor_proto.errors import first_line
from vigor_proto.limits import MAX_DEADLINE_S
from vigor_trainer.config.learning import TrainerConfig

T = TypeVar("T")
_DEVICES = Path("/dev")
_GPU_NEEDS = (
    "give it a torch for CUDA, a driver that is new enough for that (580 for CUDA 13), and the "
    "driver's libraries on its path (on GKE, LD_LIBRARY_PATH=/usr/local/nvidia/lib64)"
)


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. Every rank must make the same calls in the same order."""

    rank: int
    size: int
    device: torch.device
    _messages: dist.ProcessGroup | None = None

    def broadcast(self, value: T | None) -> T:
        """Rank 0's value. The others may wait for it as long as a batch may take."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self._messages)
        return cast(T, box[0])

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._messages)
        return values


@contextlib.contextmanager
def join_ranks(config: TrainerConfig, always_shard: bool = False) -> Iterator[Ranks]:
    """`always_shard` gives even a lone rank the process group that FSDP needs."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = _claim_device(config)
    if size == 1 and not (config.offload or always_shard):
        yield Ranks(rank, size, device)
        return
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.HashStore() if size == 1 else None,  # type: ignore[attr-defined]
        rank=rank,
        world_size=size,
        timeout=timedelta(hours=1),
    )
    # Ranks wait for rollouts on the CPU, which neither spins a GPU nor trips the NCCL watchdog.
    messages = dist.new_group(backend="gloo", timeout=timedelta(seconds=MAX_DEADLINE_S))
    yield Ranks(rank, size, device, messages)
    # Not after an error: that would wait for ranks that are still inside a collective.
    dist.destroy_process_group()


def _claim_device(config: TrainerConfig) -> torch.device:
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    needs_gpu = config.device == "cuda" or (config.device == "auto" and _has_hidden_gpu())
    if not gpus and not needs_gpu:
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= gpus:
        remedy = "lower trainer.processes" if gpus else _GPU_NEEDS
        raise VigorError(
            f"the trainer's process {index + 1} on this node needs a GPU, and it sees {gpus}; "
            f'{remedy}, or set trainer.device = "cpu"'
        )
    try:
        torch.cuda.set_device(index)
    except RuntimeError as error:
        raise VigorError(
            f"torch cannot use GPU {index} ({first_line(error)}); {_GPU_NEEDS}"
        ) from None
    # cuDNN's attention builds a plan for each new shape, and every rollout has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def _has_hidden_gpu() -> bool:
    """A GPU that this process was given and torch does not find, as without libcuda."""
    if not torch.version.cuda or "CUDA_VISIBLE_DEVICES" in os.environ:
        return False
    return any(os.access(device, os.R_OK) for device in _DEVICES.glob("nvidia[0-9]*"))
