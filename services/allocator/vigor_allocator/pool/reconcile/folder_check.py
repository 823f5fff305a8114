"""Checks a model folder against an engine before the engine is asked to load it.

A tensor of the wrong shape kills SGLang, and leaves vLLM half loaded until it restarts.
"""

import asyncio
import contextlib
import re
from functools import lru_cache
from pathlib import Path

from vigor_allocator.pool.engines.faults import CannotServe
from vigor_allocator.pool.engines.info import EngineInfo, size_difference
from vigor_allocator.pool.engines.model_files import (
    DamagedFolder,
    Shapes,
    find_folder,
    model_sizes,
    read_config,
    tensor_shapes,
)
from vigor_allocator.pool.shared.state import Weights

_TIMEOUT_S = 60
_LAYER_WEIGHT = re.compile(r"(.*?\.)(\d+)\..*\bweight")


async def check_folder(weights: Weights, info: EngineInfo, previous_path: str | None) -> bool:
    """Raises `CannotServe` if `weights.path` does not fit. Returns whether it is known to fit.

    It is compared with the engine's launch folder, or else with the last that the engine loaded.
    """
    if weights.path is None:
        return True
    references, sizes = (info.root, info.model, previous_path), tuple(info.sizes.items())
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await asyncio.to_thread(_check, weights.id, weights.path, references, sizes)
    except TimeoutError:
        return False
    except DamagedFolder as error:
        raise CannotServe(f"it was not sent {weights.path}, since {error}") from None


@lru_cache(maxsize=16)
def _check(
    _update: str, path: str, references: tuple[str | None, ...], sizes: tuple[tuple[str, int], ...]
) -> bool:
    """Cached, so that the engines of one model share one reading of an update's files."""
    folder, reference = Path(path), find_folder(*references)
    config, own_config = read_config(folder), read_config(reference)
    new_sizes = model_sizes(config)
    if difference := size_difference(new_sizes, dict(sizes) or model_sizes(own_config)):
        raise DamagedFolder(f"it holds another model than the engine: {difference}")
    if config and own_config.get("quantization_config") and not config.get("quantization_config"):
        raise DamagedFolder("the engine was started on a quantized checkpoint, and this is not one")
    new, own = tensor_shapes(folder), {}
    with contextlib.suppress(DamagedFolder):
        own = tensor_shapes(reference) if reference else {}
    _compare(new, own, new_sizes.get("num_hidden_layers", 0))
    # The launch folder may leave out a head that is tied to the embeddings.
    return bool(new) and new.keys() - {"lm_head.weight"} <= own.keys()


def _compare(new: Shapes, own: Shapes, layers: int) -> None:
    for name in sorted(new.keys() & own.keys()):
        if new[name] != own[name]:
            raise DamagedFolder(
                f"its {name} has the shape {new[name]}, and the engine's {own[name]}"
            )
    # A checkpoint may name its tensors in another way, or leave out a vision tower or a layer for
    # speculative decoding. Otherwise a missing tensor would silently keep its old value.
    if not new.keys() - {"lm_head.weight"} <= own.keys():
        return
    stacks = {found[1] for name in new if (found := _LAYER_WEIGHT.fullmatch(name))}
    for name in sorted(own.keys() - new.keys()):
        found = _LAYER_WEIGHT.fullmatch(name)
        if found and found[1] in stacks and int(found[2]) < layers:
            raise DamagedFolder(f"it lacks the tensor {name}")
