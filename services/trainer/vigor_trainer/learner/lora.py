"""Low-rank adapters, through peft."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vigor_proto import VigorError
from vigor_trainer.config.learning import LoraConfig

_ADAPTER = "default"


def add_adapters(model: PreTrainedModel, config: LoraConfig, seed: int) -> None:
    """Freezes the model. The same seed gives every rank the same adapters."""
    import peft  # It takes seconds to import, and most runs do without.

    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=_targets(model, config.targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            peft.inject_adapter_in_model(settings, model, _ADAPTER)
        except ValueError as error:
            raise VigorError(f"trainer.lora does not suit this model: {error}") from error


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """By their scale, since peft's own switch changes `requires_grad` under FSDP's feet."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale(_ADAPTER, 0.0)  # type: ignore[operator]
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1.0)  # type: ignore[operator]


def merged_weights(
    model: PreTrainedModel, whole: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of the same model without adapters. `whole` joins a tensor's shards."""
    for name, tensor in model.state_dict().items():
        if ".lora_" in name or name in model.all_tied_weights_keys:
            continue
        value = whole(tensor)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            up, down = (whole(part[_ADAPTER].weight) for part in (layer.lora_B, layer.lora_A))
            change = up @ down * layer.scaling[_ADAPTER]
            value = value + (change.T if layer.fan_in_fan_out else change)
        yield name.replace(".base_layer.", "."), value


def _targets(model: PreTrainedModel, wanted: list[str]) -> list[str]:
    head = model.get_output_embeddings()
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    ]
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise VigorError(
                f"trainer.lora.targets: {target!r} is not an inner linear layer; "
                f"choose from {choices}"
            )
    return wanted or linear
