"""Reads a model's config and its tensors' shapes, where the allocator can see its folder.

Neither vLLM nor SGLang reports these in full. The calls here block, so run them in a thread.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import msgspec

_MAX_JSON_BYTES = 100_000_000  # The safetensors format's own limit on a header.
_SIZE_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "moe_intermediate_size"),
    *("num_experts", "num_local_experts", "n_routed_experts", "n_embd", "n_layer", "n_head"),
)

Shapes = dict[str, list[int]]


class DamagedFolder(Exception):
    """No engine could load these files."""


class _Tensor(msgspec.Struct):
    shape: list[int]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def find_folder(*models: str | None) -> Path | None:
    """The first of these folders or hub names whose config.json is on this machine."""
    for model in filter(None, models):
        with contextlib.suppress(OSError, ValueError):
            if (file := _config_file(model)) and file.is_file():
                return file.parent
    return None


def _config_file(model: str) -> Path | None:
    if Path(model).is_absolute() or Path(model).is_dir():
        return Path(model, "config.json")
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and seldom needed.

    cached = try_to_load_from_cache(model, "config.json")
    return Path(cached) if isinstance(cached, str) else None


def read_config(folder: Path | None) -> dict[str, Any]:
    """Empty if it cannot be read. An engine does not read it at a reload."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if folder and isinstance(config := json.loads(_read(folder / "config.json")), dict):
            return config
    return {}


def model_sizes(config: dict[str, Any]) -> dict[str, int]:
    """The settings that fix the shapes of the language model's tensors."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    return {key: text[key] for key in _SIZE_KEYS if type(text.get(key)) is int and text[key] > 0}


def configured_vocab_size(model: str | None) -> int | None:
    return model_sizes(read_config(find_folder(model))).get("vocab_size")


def tensor_shapes(folder: Path) -> Shapes:
    """Empty if the folder is out of sight or holds no safetensors. Raises `DamagedFolder`."""
    index = folder / "model.safetensors.index.json"
    shapes: Shapes = {}
    try:
        if not index.exists():
            for file in sorted(folder.glob("*.safetensors")):
                shapes |= _header(file)
            return shapes
        files = msgspec.json.decode(_read(index), type=_Index).weight_map
        for name in sorted(set(files.values())):
            if not (folder / name).exists():
                raise DamagedFolder(f"it lacks {name}, which its index names")
            shapes |= _header(folder / name)
    except OSError:
        return {}  # The engine may have rights that the allocator lacks.
    except (ValueError, RecursionError) as error:
        raise DamagedFolder(f"its {index.name} is damaged: {error}") from None
    if missing := files.keys() - shapes.keys():
        raise DamagedFolder(f"its files lack {min(missing)}, which its index names")
    return shapes


def _header(path: Path) -> Shapes:
    # Not the safetensors library, which would stop the event loop while a network mount is slow.
    if not path.is_file():
        raise DamagedFolder(f"{path.name} is not a file")
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        header = file.read(length) if length <= _MAX_JSON_BYTES else b""
    try:
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        tensors = {name: msgspec.json.decode(raw, type=_Tensor) for name, raw in entries.items()}
    except (ValueError, RecursionError):
        raise DamagedFolder(f"{path.name} is not a whole safetensors file") from None
    expected = 8 + length + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    if size != expected:
        raise DamagedFolder(f"{path.name} has {size} bytes, where its header says {expected}")
    return {name: tensor.shape for name, tensor in tensors.items()}


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, _MAX_JSON_BYTES))
