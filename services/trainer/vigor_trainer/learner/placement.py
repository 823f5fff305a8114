"""Puts a loaded model on its devices in its precision, a layer at a time."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from vigor_proto import VigorError
from vigor_trainer.config.learning import TrainerConfig
from vigor_trainer.learner.matmul import speed_up_linear_layers
from vigor_trainer.learner.precision import Precision, cast_during_forward
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.learner.scorer import Scorer


@dataclass(frozen=True)
class _ShardUnit:
    """A layer, or the rest of the model. It is placed, cast and sharded as one."""

    module: nn.Module
    parameters: dict[str, nn.Parameter]
    """Keyed by name in the model. A tied parameter appears under each of its names."""


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise VigorError(
            "the trainer ran out of GPU memory; lower trainer.micro_batch_tokens, or use "
            f"trainer.activation_checkpointing, lora, offload or more processes ({error})"
        ) from error


def place(
    model: PreTrainedModel, precision: Precision, config: TrainerConfig, ranks: Ranks, shard: bool
) -> Scorer:
    """Only rank 0's model needs loaded weights: the other ranks receive them from it."""
    on_cpu = ranks.device.type == "cpu"
    scorer = Scorer(model, ranks.device, precision.dtype)
    if on_cpu and precision.dtype == torch.float32:
        speed_up_linear_layers(model)
    mesh = init_device_mesh(ranks.device.type, (ranks.size,)) if shard else None
    recomputes = config.activation_checkpointing
    _place_buffers(model, precision, ranks)
    for unit in _units(scorer):
        _place_parameters(unit, precision, ranks)
        if precision.dtype != torch.float32:
            cast_during_forward(unit.module, _slots(model, unit, precision))
        if unit.module is not scorer and (not on_cpu if recomputes is None else recomputes):
            unit.module.forward = functools.partial(
                checkpoint, unit.module.forward, use_reentrant=False, preserve_rng_state=False
            )
        if mesh:
            _shard(unit, precision, mesh, config.offload)
    # On a CPU, allocating the whole table's gradient for a few rows is a twentieth of a pass.
    model.get_input_embeddings().sparse = on_cpu and not shard and precision.dtype == torch.float32
    return scorer


def whole(tensor: Tensor, device: torch.device) -> Tensor:
    """Joins a sharded tensor, for which every rank must call this."""
    tensor = tensor.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _units(scorer: Scorer) -> list[_ShardUnit]:
    model = scorer.model
    rest = dict(model.named_parameters(remove_duplicate=False))
    layers = []
    for prefix, layer in _layers(model, "", set(model._no_split_modules or ())):
        names = [name for name, _ in layer.named_parameters(prefix, remove_duplicate=False)]
        layers.append(_ShardUnit(layer, {name: rest.pop(name) for name in names}))
    return [*layers, _ShardUnit(scorer, rest)]


def _layers(module: nn.Module, prefix: str, classes: set[str]) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and type(child).__name__ in classes:
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.", classes)


def _slots(
    model: nn.Module, unit: _ShardUnit, precision: Precision
) -> Iterator[tuple[nn.Module, str, torch.dtype]]:
    for name in unit.parameters:
        owner, _, attribute = name.rpartition(".")
        yield model.get_submodule(owner), attribute, precision.computed(name)


def _place_buffers(model: nn.Module, precision: Precision, ranks: Ranks) -> None:
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        dtype = precision.computed(name) if buffer.is_floating_point() else buffer.dtype
        setattr(model.get_submodule(owner), attribute, _from_rank_0(buffer, dtype, ranks))


def _place_parameters(unit: _ShardUnit, precision: Precision, ranks: Ranks) -> None:
    for name, parameter in {id(p): (name, p) for name, p in unit.parameters.items()}.values():
        value = _from_rank_0(parameter, precision.stored(name, parameter.requires_grad), ranks)
        # A swap keeps the object, and so the ties. Assigning `data` fails on an empty parameter.
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def _from_rank_0(tensor: Tensor, dtype: torch.dtype, ranks: Ranks) -> Tensor:
    if ranks.rank == 0:
        value = tensor.data.to(ranks.device).to(dtype).contiguous()
    else:
        value = torch.empty(tensor.shape, dtype=dtype, device=ranks.device)
    if ranks.size > 1:
        dist.broadcast(value, src=0)
    return value


def _shard(unit: _ShardUnit, precision: Precision, mesh: DeviceMesh, offload: bool) -> None:
    # FSDP gathers a unit in one type, so a unit with a float32 router is gathered uncast.
    is_uniform = all(precision.computed(name) == precision.dtype for name in unit.parameters)
    types = MixedPrecisionPolicy(
        precision.dtype if is_uniform else None, torch.float32, cast_forward_inputs=False
    )
    policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
    fully_shard(
        unit.module, mesh=mesh, mp_policy=types, offload_policy=policy, reshard_after_forward=True
    )
