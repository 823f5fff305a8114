"""Loads a model, and puts it on its devices in its precision."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel

from vigor_proto import VigorError
from vigor_trainer.config.learning import LearningConfig, ModelConfig, TrainerConfig
from vigor_trainer.learner.lora import add_adapters
from vigor_trainer.learner.matmul import speed_up_linear_layers
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.learner.scorer import Scorer


def compute_dtype(config: TrainerConfig, device: torch.device) -> torch.dtype:
    if config.precision == "auto":
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if config.precision == "bfloat16" else torch.float32


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise VigorError(
            "the trainer ran out of GPU memory; lower trainer.micro_batch_tokens, or use "
            f"trainer.activation_checkpointing, lora, offload or more processes ({error})"
        ) from error


def build_scorer(config: LearningConfig, ranks: Ranks, seed: int, frozen: bool = False) -> Scorer:
    trainer = config.trainer
    dtype = compute_dtype(trainer, ranks.device)
    # One rank has nothing to shard, and FSDP would copy every weight and gradient in each pass.
    sharded = ranks.size > 1 or trainer.offload
    # Each rank widens a layer only as it shards it, so that none holds the model in float32.
    model = _load(config.model, "auto" if ranks.device.type == "cuda" else torch.float32)
    model.requires_grad_(not frozen)
    if trainer.lora:
        add_adapters(model, trainer.lora, seed)
    # Dropout would train another policy than the one that was sampled.
    scorer = Scorer(model.eval(), ranks.device, dtype)
    layers = list(_layers(model, model._no_split_modules or ()))
    if trainer.activation_checkpointing:
        for layer in layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    if ranks.device.type == "cpu" and dtype == torch.float32:
        speed_up_linear_layers(model)
    if sharded:
        _shard([*layers, scorer], ranks, dtype, trainer.offload)
    else:
        _set_dtypes(scorer.to(ranks.device), dtype)
        # On a CPU, allocating the whole table's gradient for a few rows is a twentieth of a pass.
        model.get_input_embeddings().sparse = ranks.device.type == "cpu"
    return scorer


def whole(tensor: Tensor, device: torch.device) -> Tensor:
    """Joins a sharded tensor, for which every rank must call this."""
    tensor = tensor.detach().to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _load(config: ModelConfig, dtype: torch.dtype | str) -> PreTrainedModel:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            config.name,
            dtype=dtype,
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:  # The hub, safetensors and each model raise kinds of their own.
        reason = str(error).strip().partition("\n")[0]
        raise VigorError(f"cannot load the model {config.name!r}: {reason}") from error
    if missing := report["missing_keys"]:
        raise VigorError(
            f"the model {config.name!r} lacks {len(missing)} of its tensors, such as {min(missing)}"
        )
    if getattr(model, "is_quantized", False):
        raise VigorError(f"the model {config.name!r} is quantized; train its unquantized version")
    return model


def _layers(module: nn.Module, class_names: set[str] | tuple[()]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).__name__ in class_names:
            yield child
        else:
            yield from _layers(child, class_names)


def _set_dtypes(module: nn.Module, dtype: torch.dtype) -> None:
    # At the usual learning rates, an update to a bfloat16 weight rounds to nothing.
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)


def _shard(units: list[nn.Module], ranks: Ranks, dtype: torch.dtype, offload: bool) -> None:
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    policy = (
        CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if offload else OffloadPolicy()
    )
    for unit in units:
        _set_dtypes(unit, dtype)
        fully_shard(
            unit, mesh=mesh, mp_policy=precision, offload_policy=policy, reshard_after_forward=True
        )
