"""Which GPUs the engines get, and which are left to the trainer."""

import os
import subprocess
from dataclasses import dataclass

from vigor_proto import VigorError
from vigor_trainer.config.services import EngineConfig

_OLDEST_DRIVER = 580


@dataclass(frozen=True)
class Placement:
    engines: list[list[str]]
    """The devices of each replica; empty on a machine without GPUs."""
    trainer: list[str]


def visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them. Asks the driver: importing torch takes seconds."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]
    return _ask_driver("index")


def place(engine: EngineConfig, trainer_ranks: int, visible: list[str]) -> Placement:
    """`[engine] gpus` indexes the visible GPUs. By default the engines get the last ones."""
    if any(index >= len(visible) for index in engine.gpus):
        raise VigorError(f"[engine] gpus is {engine.gpus}, but {len(visible)} GPUs are visible")
    if not visible:
        return Placement([[] for _ in range(engine.replicas)], [])
    needed = engine.replicas * engine.tensor_parallel
    apart = needed + trainer_ranks
    # The built-in engine can share without sleeping: beside its weights it holds only a cache that
    # grows with its running rollouts, and it runs fewer at once when the GPU is full.
    shares = engine.colocate or (engine.kind == "builtin" and len(visible) < apart)
    if len(visible) < (max(needed, trainer_ranks) if shares else apart):
        remedy = "" if shares else "; set [engine] colocate = true to share them"
        raise VigorError(
            f"the engines need {needed} GPUs and the trainer {trainer_ranks}, "
            f"but {len(visible)} are visible{remedy}"
        )
    taken = [visible[i] for i in engine.gpus] or (visible[:needed] if shares else visible[-needed:])
    size = engine.tensor_parallel
    return Placement(
        [taken[start : start + size] for start in range(0, needed, size)],
        visible if shares else [gpu for gpu in visible if gpu not in taken],
    )


def check_driver() -> None:
    """The images' torch, vLLM and SGLang are built for CUDA 13."""
    versions = _ask_driver("driver_version")
    if versions and int(versions[0].partition(".")[0]) < _OLDEST_DRIVER:
        raise VigorError(
            f"the NVIDIA driver is {versions[0]}, and the images need {_OLDEST_DRIVER} or later, "
            "for CUDA 13; upgrade it on this node"
        )


def _ask_driver(field: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()
