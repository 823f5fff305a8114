"""Loads a model, and replaces its weights in place."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from vigor_engine.linear import use_onednn
from vigor_engine.settings import Settings
from vigor_proto import VigorError


def load(settings: Settings) -> tuple[PreTrainedModel, Any, Path]:
    """The model on its device, its tokenizer, and the folder that they came from."""
    transformers_logging.disable_progress_bar()
    device = _device(settings.device)
    dtype = "float32" if settings.dtype == "auto" and device != "cuda" else settings.dtype
    try:
        model = _from_pretrained(settings.model, dtype)
        tokenizer = AutoTokenizer.from_pretrained(settings.model)
        config_file = cached_file(settings.model, "config.json", local_files_only=True)
    except Exception as error:  # transformers and the Hub raise a dozen kinds.
        raise VigorError(f"cannot load the model {settings.model}: {_brief(error)}") from error
    for parameter in model.parameters():
        # A copy, since transformers may have mapped the file, which others can change.
        parameter.data = parameter.data.to(device, copy=True)
    use_onednn(model.to(device).requires_grad_(False))
    return model, tokenizer, Path(config_file).parent.absolute()


def read_weights(model: PreTrainedModel, folder: Path) -> dict[str, torch.Tensor]:
    """The folder's tensor for each of the model's. Changes nothing, so a bad folder is harmless."""
    own = _distinct_tensors(model)
    try:
        new = _map_files(folder)
        if not own.keys() <= new.keys():
            # transformers renames and fuses the tensors of some models as it loads them.
            new = _from_pretrained(folder, model.dtype).state_dict()
        _check_fit(model, new)
    except Exception as error:
        raise VigorError(f"cannot load weights from {folder}: {_brief(error)}") from error
    return {name: new[name] for name in own}


def replace_weights(model: PreTrainedModel, new: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in _distinct_tensors(model).items():
        tensor.copy_(new[name])


def _device(asked: str) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if asked == "auto":
        return next(name for name, is_present in present.items() if is_present)
    if not present[asked]:
        raise VigorError(f"--device {asked}: torch finds no such device on this machine")
    return asked


def _from_pretrained(name: str | Path, dtype: str | torch.dtype) -> PreTrainedModel:
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, output_loading_info=True
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {min(missing)}")
    return model


def _distinct_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    tied = model.all_tied_weights_keys
    return {name: tensor for name, tensor in model.state_dict().items() if name not in tied}


def _map_files(folder: Path) -> dict[str, torch.Tensor]:
    if not folder.is_dir():
        raise ValueError("the engine sees no such folder")
    index = folder / "model.safetensors.index.json"
    if index.exists():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    else:
        shards = {path.name for path in folder.glob("*.safetensors")}
    return {name: t for shard in shards for name, t in load_file(folder / shard).items()}


def _check_fit(model: PreTrainedModel, new: Mapping[str, torch.Tensor]) -> None:
    own = model.state_dict()
    for name in _distinct_tensors(model):
        if name not in new or new[name].shape != own[name].shape:
            raise ValueError(f"it has no {name} of the shape {list(own[name].shape)}")
    for name, source in model.all_tied_weights_keys.items():
        if name in new and not torch.equal(new[name], new[source]):
            raise ValueError(f"its {name} differs from its {source}, to which this model ties it")
    # Older checkpoints also hold buffers that are no longer saved, so only weights count.
    if extra := [name for name in new if name not in own and name.endswith(".weight")]:
        raise ValueError(f"it is another model, with {min(extra)}")


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:500] or type(error).__name__
