"""Reads a config file, applies `--section.key VALUE` overrides, and explains what is wrong."""

import json
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vigor_proto.errors import VigorError
from vigor_trainer.config.adapters import base_of, is_adapter, lora_of
from vigor_trainer.config.agent import AgentConfig
from vigor_trainer.config.keys import types_at
from vigor_trainer.config.mistakes import explain
from vigor_trainer.config.schema import DEFAULT_METHODS, OPTIONAL_METHODS, Config
from vigor_trainer.config.sections import RUN_LENGTHS

MAX_CONFIG_BYTES = 1 << 20

Table = dict[str, Any]
Key = tuple[str, ...]


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The config in a TOML file, after `overrides` such as `["--run.steps", "3"]`.

    Data, models and plugin files are looked for beside the file, then in the working directory.
    """
    path = Path(path).expanduser()
    sections = read_toml(path)
    _override(sections, _parse_overrides(overrides))
    if isinstance(run := sections.setdefault("run", {}), dict):
        run.setdefault("dir", default_run_dir(path))
    return config_of(sections, path.absolute().parent, str(path))


def default_run_dir(config_file: Path) -> str:
    return f"runs/{config_file.stem}"


def config_of(sections: Table, folder: Path, name: str) -> Config:
    """Files are looked for in `folder` first. An error calls the config `name`."""
    try:
        config = Config.model_validate(sections)
    except ValidationError as error:
        raise VigorError(f"{name}: {explain(error, sections)}") from None
    return _with_adapter(_with_absolute_paths(config, folder))


def read_toml(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise VigorError(f"cannot read the config {path}: {error.strerror}") from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise VigorError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MB, so it is not a config")
    try:
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError as error:
        raise VigorError(f"{path} is not UTF-8 text (byte {error.start}); save it so") from None
    except (ValueError, RecursionError) as error:
        raise VigorError(f"{path} is not valid TOML: {error}") from None


def _parse_overrides(arguments: Sequence[str]) -> dict[Key, Any]:
    values: dict[Key, Any] = {}
    for key, text in _pairs(arguments):
        value, types = _value(text), types_at(key)
        if value is not None and types and types <= {str, Path}:
            value = value if isinstance(value, str) else text
        elif value is not None and types == {list}:
            value = [*(values.get(key) or []), *(value if isinstance(value, list) else [value])]
        values[key] = value
    return values


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[Key, str]]:
    remaining = iter(arguments)
    for argument in remaining:
        flag, joined, value = argument.partition("=")
        key = tuple(flag.removeprefix("--").split("."))
        if not flag.startswith("--") or len(key) < 2 or not all(key):
            raise VigorError(f"{argument!r} is not an override; write --section.key VALUE")
        text = value if joined else next(remaining, None)
        if text is None or (not joined and text.startswith("--")):
            raise VigorError(f"{flag} needs a value")
        place = 2 if key[0] == "rewards" and len(key) > 2 else 1
        yield (*key[:place], key[place].replace("-", "_"), *key[place + 1 :]), text


def _value(text: str) -> Any:
    """A TOML value, or else the text itself. `null` gives a key its default again."""
    if text == "null":
        return None
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _override(sections: Table, values: Mapping[Key, Any]) -> None:
    # A new method `name` clears its section, so names are applied before the other overrides.
    for key, value in sorted(values.items(), key=lambda item: item[0][-1] != "name"):
        table = sections
        for part in key[:-1]:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        for displaced in _displaced(key, value, table):
            if (*key[:-1], displaced) not in values or key[-1] == "name":
                del table[displaced]
        if value is None:
            table.pop(key[-1], None)
        else:
            table[key[-1]] = value
        if value is None and key[0] in OPTIONAL_METHODS and key[1] == "name":
            del sections[key[0]]


def _displaced(key: Key, value: Any, table: Table) -> list[str]:
    """The keys that an override removes: the old method's settings, or the old run length."""
    section, name = key[0], key[-1]
    if name == "name" and (default := (DEFAULT_METHODS | OPTIONAL_METHODS).get(section)):
        return list(table) if value != table.get("name", default) else []
    if section == "run" and name in RUN_LENGTHS and value is not None:
        return [other for other in table if other in RUN_LENGTHS]
    return []


def _with_absolute_paths(config: Config, folder: Path) -> Config:
    """Makes paths absolute, so that the saved config works from any directory."""
    config = config.model_copy(deep=True)
    config.data = config.data.relative_to(folder)
    config.run.dir = config.run.dir.expanduser().absolute()
    if config.engine.weights_dir:
        config.engine.weights_dir = config.engine.weights_dir.expanduser().absolute()
    config.model.name = _located(config.model.name, folder, Path.is_dir)
    if config.model.adapter:
        config.model.adapter = Path(_located(str(config.model.adapter), folder, Path.is_dir))
    config.verifier.plugins = [_located_plugin(name, folder) for name in config.verifier.plugins]
    for part in config.rewards.values():
        part.function = part.function and _located_plugin(part.function, folder)
    if config.agent:
        _locate_agent(config.agent, folder)
    return config


def _locate_agent(agent: AgentConfig, folder: Path) -> None:
    agent.function = agent.function and _located_plugin(agent.function, folder)
    agent.environment = agent.environment and _located_plugin(agent.environment, folder)
    agent.tools = [_located_plugin(tool, folder) for tool in agent.tools]
    agent.command = [_located_argument(word, folder) for word in agent.command]
    for key in ("chat_template", "response_template"):
        if file := getattr(agent, key):
            setattr(agent, key, Path(_located(str(file), folder, Path.is_file)))


def _located_argument(word: str, folder: Path) -> str:
    """Links are not followed: a virtual environment's `python` is one."""
    places = (place for place in (folder / word, Path(word)) if os.path.isfile(place))  # noqa: PTH113
    return next((str(place.absolute()) for place in places), word)


def _with_adapter(config: Config) -> Config:
    model = config.model
    if is_adapter(folder := Path(model.name)):
        model.name, model.adapter = _located(base_of(folder), folder, Path.is_dir), folder
    if model.adapter:
        config.trainer.lora = lora_of(model.adapter, config.trainer.lora)
    return config


def _located_plugin(plugin: str, folder: Path) -> str:
    source, _, function = plugin.rpartition(":")
    if not source.endswith(".py"):
        return plugin
    return f"{_located(source, folder, Path.is_file)}:{function}"


def _located(name: str, folder: Path, is_there: Callable[[Path], bool]) -> str:
    path = Path(name).expanduser()
    return next((str(place.resolve()) for place in (folder / path, path) if is_there(place)), name)
