"""What an engine is, and whether it can share a pool or a policy with others."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

EngineKind = Literal["vllm", "sglang", "builtin"]


class EngineInfo(msgspec.Struct, frozen=True):
    kind: EngineKind
    model: str
    root: str | None
    """The folder of the weights that it was started with, if it reports one."""
    names: tuple[str, ...]
    """The served name and the folder's name. Empty if a reload has replaced both."""
    context_length: int
    vocab_size: int | None
    workers: int
    has_raw_logprobs: bool = False
    """Its logprobs leave out the temperature, as vLLM's do by default."""
    sizes: dict[str, int] = {}
    """Those of the model's settings that fix its tensors' shapes, as far as they are known."""
    real_root: str | None = None
    """`root` with its links followed, if the allocator can see it."""
    cache_tokens: int | None = None
    """Set if its KV cache cannot hold one whole context."""
    most_stop_strings: int | None = None
    is_sharded: bool = False
    """It is a vLLM whose model is split over several workers."""
    takes_broadcast: bool = True
    nccl_version: str | None = None

    @property
    def usable_context(self) -> int:
        return self.cache_tokens or self.context_length


def size_difference(new: Mapping[str, int], old: Mapping[str, int]) -> str | None:
    for key, size in new.items():
        if old.get(key, size) != size:
            return f"its {key} is {size}, not {old[key]}"
    return None


def model_difference(new: EngineInfo, old: EngineInfo) -> str | None:
    """How `new` serves another model than `old`, if that shows."""
    if new.vocab_size and old.vocab_size and new.vocab_size != old.vocab_size:
        return f"its vocabulary has {new.vocab_size} tokens, not {old.vocab_size}"
    if difference := size_difference(new.sizes, old.sizes):
        return difference
    if new.names and old.names and set(new.names).isdisjoint(old.names):
        return (
            f"it serves {new.model!r}, not {old.model!r}; "
            "if they are one model, give them one --served-model-name"
        )
    # A deployment may give every model one path, as a link.
    if new.root == old.root and new.real_root and old.real_root not in (None, new.real_root):
        return f"{new.root} now leads to {new.real_root}, not {old.real_root}"
    return None


def incompatibility(new: EngineInfo, pool: Iterable[EngineInfo]) -> str | None:
    """Why `new` cannot serve the same policy as the engines of `pool`, if it cannot."""
    for old in pool:
        if difference := model_difference(new, old):
            return f"it has another model than the pool: {difference}"
        if new.context_length != old.context_length:
            return (
                f"its context is {new.context_length} tokens, "
                f"and the pool's is {old.context_length}"
            )
    return None
