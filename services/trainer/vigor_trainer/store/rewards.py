"""Fingerprints of the files that hold a run's reward functions and its agent."""

import contextlib
import hashlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from vigor_trainer.config.agent import AgentConfig

# A larger file among a command's arguments is data or a runtime, and slow to read.
_LARGEST_PROGRAM_BYTES = 2**24


def reward_fingerprints(plugins: Sequence[str]) -> dict[str, str]:
    """By file or module name, without the folder, which differs between machines.

    A file that cannot be read here, such as one on a verifier's own machine, is left out.
    """
    fingerprints = {}
    for plugin in plugins:
        source, _, function = plugin.rpartition(":")
        file = Path(source) if source.endswith(".py") else file_of_module(source)
        if file:
            with contextlib.suppress(OSError):
                fingerprints[f"{Path(source).name}:{function}"] = _digest(file)
    return fingerprints


def agent_fingerprints(agent: AgentConfig | None) -> dict[str, str]:
    if agent is None:
        return {}
    fingerprints = reward_fingerprints(agent.references)
    for file in (*agent.templates, *filter(Path.is_absolute, map(Path, agent.command))):
        with contextlib.suppress(OSError):
            if file.is_file() and file.stat().st_size <= _LARGEST_PROGRAM_BYTES:
                fingerprints[file.name] = _digest(file)
    return fingerprints


def changed_files(kind: str, old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"the file of the {kind} {name} has changed (sha256 {old[name]}, now {digest})"
        for name, digest in new.items()
        if old.get(name, digest) != digest
    ]


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12]


def file_of_module(name: str) -> Path | None:
    """Searches where the verifier does, but imports nothing: the user's code runs only there."""
    folders, origin = [*sys.path, str(Path.cwd())], None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        # A package without __init__.py has no origin, and its own list would search sys.path.
        beside = [str(Path(folder, part)) for folder in folders]
        folders, origin = [str(Path(spec.origin).parent)] if spec.origin else beside, spec.origin
    return Path(origin) if origin else None
