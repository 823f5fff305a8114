"""NCCL refuses a group whose members' versions differ at all, so a broadcast needs them equal."""

import subprocess
import sys
from collections.abc import Sequence

from vigor_proto import Engine, VigorError
from vigor_trainer.config import Config

SAME_NCCL = (
    "give the trainer and the engines one NCCL: run them from one environment, or install the "
    "engines' version beside the trainer with pip install --no-deps nvidia-nccl-cu13==VERSION"
)
# The library that torch loads. `torch.cuda.nccl.version()` is only the one that it was built with.
_PRINT_VERSION = """
import ctypes, torch
version = ctypes.c_int()
ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
print(f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}")
"""
_TIMEOUT_S = 120


def loaded_version(python: str) -> str | None:
    """None if that interpreter has no NCCL, or does not say."""
    try:
        command = [python, "-c", _PRINT_VERSION]
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_S
        ).split()[-1]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def compare_versions(config: Config, engines: Sequence[Engine]) -> str:
    """For the engines that will receive. Says what it found, or raises."""
    if (ours := loaded_version(sys.executable)) is None:
        raise VigorError("the trainer cannot load NCCL")
    started = None
    if config.starts_engines:
        started = loaded_version(str(config.engine.python)) if config.engine.python else ours
    versions = {engine.url: started or engine.nccl_version for engine in engines}
    for url, theirs in versions.items():
        if theirs not in (None, ours):
            raise VigorError(f"the trainer has NCCL {ours}, and the engine {url} has {theirs}")
    if silent := [url for url, theirs in versions.items() if theirs is None]:
        return f"the trainer has {ours}; {silent[0]} does not report its own, so the push tests it"
    return f"the trainer and the engines have {ours}"
