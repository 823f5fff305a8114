"""A model's tensors as a checkpoint names them, which is what every engine expects."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from vigor_proto import VigorError

NamedTensors = Iterable[tuple[str, torch.Tensor]]
Bundle = dict[str, torch.Tensor]


def checkpoint_tensors(
    model: PreTrainedModel, tensors: NamedTensors, dtype: torch.dtype | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Leaves out tied copies, and undoes what transformers renamed or fused at loading."""
    tied = model.all_tied_weights_keys
    missing = {name for name, _ in model.named_parameters() if not _is_wrapped(name)} - set(tied)
    # A conversion may join several tensors, but only those of one layer.
    for _, layer in groupby(tensors, key=lambda item: _layer_of(item[0])):
        bundle = {name: cast(tensor, dtype) for name, tensor in layer if name not in tied}
        missing -= bundle.keys()
        yield from revert_weight_conversion(model, bundle).items()
    if missing:
        raise VigorError(
            f"cannot publish: {len(missing)} of the model's tensors were not given, "
            f"such as {min(missing)}"
        )


def bundles(tensors: NamedTensors, most_bytes: int) -> Iterator[Bundle]:
    """Cuts the tensors into runs of bounded size. A larger tensor goes alone."""
    bundle: Bundle = {}
    size = 0
    for name, tensor in tensors:
        if bundle and size + tensor.nbytes > most_bytes:
            yield bundle
            bundle, size = {}, 0
        bundle[name] = tensor
        size += tensor.nbytes
    if bundle:
        yield bundle


def _is_wrapped(name: str) -> bool:
    """LoRA and activation checkpointing give parameters names that no checkpoint has."""
    return any(mark in name for mark in ("lora_", "base_layer", "_module", "modules_to_save"))


def _layer_of(name: str) -> str:
    parts = name.split(".")
    numbered = next((i for i, part in enumerate(parts) if part.isdigit()), len(parts))
    return ".".join(parts[: numbered + 1])


def cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.detach().to(dtype if dtype and tensor.is_floating_point() else tensor.dtype)
