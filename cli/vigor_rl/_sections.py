"""Turns the arguments of `train` and `serve` into the sections of an ordinary config."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vigor_proto import VigorError
from vigor_proto.rewards import CORRECT
from vigor_trainer.config.agent import LOOPS
from vigor_trainer.config.loading import Table
from vigor_trainer.config.schema import DEFAULT_METHODS, OPTIONAL_METHODS
from vigor_trainer.data.config import DataConfig

# `"model": x` is short for `"model": {"name": x}`.
_NAMED_SECTIONS = ("model", "loss", *DEFAULT_METHODS, *OPTIONAL_METHODS)
# Their values are rows, which are never searched or copied here.
_ROW_KEYS = (("data",), ("data", "train"), ("data", "eval"))


@dataclass(frozen=True)
class GivenFile:
    """Stands in a config for rows or a function, until it is known where their file will be."""

    path: Path
    """Relative to the private folder that it was written in, and later to the run folder."""
    digest: str
    attribute: str = ""
    """A function's name in the file."""

    def reference(self, folder: Path) -> str:
        return f"{folder / self.path}:{self.attribute}".removesuffix(":")


def sections_of(config: Mapping[str, Any], rewards: Any, agent: Any) -> Table:
    """A copy in the form of a TOML file's tables, in which rows and functions still stand."""
    sections: Table = {}
    for name, value in config.items():
        section, _, key = str(name).partition(".")
        value = plain(value, tuple(str(name).split(".")))
        for part in reversed(key.split(".")) if key else ():
            value = {part: value}
        if section in _NAMED_SECTIONS and isinstance(value, str):
            value = {"name": value}
        elif section == "data" and value is not None and not _is_the_data_section(value):
            value = {"train": value}
        _merge(sections, {section: value})
    sections["rewards"] = _reward_sections(sections.get("rewards"))
    _merge(sections["rewards"], _reward_sections(plain(rewards)))
    if own := _agent_section(sections.pop("agent", None)):
        sections["agent"] = own
    if given := _agent_section(plain(agent)):
        replaced = LOOPS if given.keys() & LOOPS else ()
        sections["agent"] = {key: value for key, value in own.items() if key not in replaced}
        sections["agent"] |= given
    return sections


def subsection(sections: Table, name: str) -> Table:
    """The section, added if it is missing. If it is no table, validation will say so."""
    section = sections.setdefault(name, {})
    return section if isinstance(section, dict) else {}


def given_files(value: Any) -> Iterator[GivenFile]:
    if isinstance(value, GivenFile):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from given_files(each)


def with_references(value: Any, folder: Path) -> Any:
    """With the path in `folder` in place of each `GivenFile`."""
    if isinstance(value, dict):
        return {key: with_references(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [with_references(each, folder) for each in value]
    return value.reference(folder) if isinstance(value, GivenFile) else value


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def plain(value: Any, key: tuple[str, ...] = ()) -> Any:
    """As TOML would have it. Since TOML has no null, a key that is None has its default."""
    if key in _ROW_KEYS and not (key == ("data",) and _is_the_data_section(value)):
        return value
    if callable(value) or _is_an_environment(value):
        return value
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {k: plain(v, (*key, k) if key else ()) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays.


def _is_the_data_section(value: Any) -> bool:
    keys = DataConfig.model_fields
    return isinstance(value, Mapping) and (not value or any(key in keys for key in value))


def _merge(table: Table, more: Table) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        elif value is not None:
            table[key] = value


def _reward_sections(rewards: Any) -> Table:
    if callable(rewards):
        rewards = {name if (name := name_of(rewards)).isidentifier() else CORRECT: rewards}
    elif isinstance(rewards, list) and all(map(callable, rewards)):
        names = list(map(name_of, rewards))
        if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise VigorError(
                f"rewards: the functions are called {', '.join(names)}; give each a name of its "
                'own, as in rewards={"correct": f, "brevity": g}'
            )
        rewards = dict(zip(names, rewards, strict=True))
    elif not isinstance(rewards, dict | None):
        raise VigorError(f"rewards: give a dict of names and functions, not {rewards!r:.80}")
    return {
        name: {"function": part} if callable(part) or isinstance(part, str) else part
        for name, part in (rewards or {}).items()
    }


def _agent_section(agent: Any) -> Table:
    if agent is None or isinstance(agent, dict):
        return agent or {}
    if isinstance(agent, list) and agent:
        return {"tools": agent}
    if _is_an_environment(agent) and not isinstance(agent, type):
        return {"environment": partial(deepcopy, agent)}  # Each episode needs one of its own.
    if isinstance(agent, str):
        return {"function": agent}
    if callable(agent):
        return {"environment" if _makes_an_environment(agent) else "function": agent}
    raise VigorError(
        "agent: give a function of an episode, a list of tools, or a class with `reset` and "
        f"`step`, not {agent!r:.80}"
    )


def _is_an_environment(value: Any) -> bool:
    return hasattr(value, "reset") and hasattr(value, "step")


def _makes_an_environment(function: Callable[..., Any]) -> bool:
    """A class, a `partial` of one, or a function with no parameters such as `lambda: Game(9)`."""
    if isinstance(function.func if isinstance(function, partial) else function, type):
        return True
    return not inspect.signature(function).parameters
