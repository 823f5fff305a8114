"""docs/configuration.md, from the settings' own types and docstrings."""

import json
import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from vigor_cli.commands.serve import SERVICES, flag_of
from vigor_service.settings import ServerSettings
from vigor_trainer.config import Config
from vigor_trainer.config.keys import METHODS

_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_INTRODUCTION = """\
# Configuration

<!-- Generated from the types by `make generate`. Edit their docstrings, not this page. -->

This page lists every key of a run's config, and every [flag of the servers](#servers).
[Concepts](concepts.md) defines the words that it uses.

A run is one TOML file. Only `[model] name` and `[data] train` are required, and an unknown key is
an error. Any key can follow the file on the command line, as in `--strategy.name uniform`; the
value `null` restores its default. Data files and model folders are looked for beside the config,
and then in the working directory.
"""
_SERVERS = """\
## Servers

Each flag of `vigor serve` is also a variable: `--max-body-mb` is `VIGOR_MAX_BODY_MB`. A flag that
repeats takes commas in its variable, and a switch is turned off by `--no-`, as in `--no-lookahead`.
"""


def configuration_page() -> str:
    parts = [_INTRODUCTION]
    for title, model in config_tables():
        parts += _section(title, model)
    common = {name: field for name, field in ServerSettings.model_fields.items() if name != "port"}
    parts += [_SERVERS, "### Every server\n", _table("flag", _as_flags(common))]
    for service in SERVICES:
        own = {name: field for name, field in server_fields(service).items() if name not in common}
        parts += [f"### `vigor serve {service}`\n", _table("flag", _as_flags(own))]
    return "\n".join(filter(None, parts))


def config_tables() -> Iterator[tuple[str, type[BaseModel] | None]]:
    """Each section, and under a method's section each method, with the model of its keys."""
    for section, field in sorted(Config.model_fields.items(), key=lambda item: item[0] != "run"):
        if section in METHODS:
            yield f"[{section}]", None
            for name, kind in METHODS[section].items():
                yield f'[{section}] name = "{name}"', kind
        else:
            yield from _nested_tables("rewards.NAME" if section == "rewards" else section, field)


def server_fields(service: str) -> dict[str, FieldInfo]:
    return dict(import_module(f"vigor_{service}.settings").Settings.model_fields)


def _nested_tables(path: str, field: FieldInfo) -> Iterator[tuple[str, type[BaseModel]]]:
    for model in (field.annotation, *get_args(field.annotation)):
        if isinstance(model, type) and issubclass(model, BaseModel):
            yield f"[{path}]", model
            for name, inner in model.model_fields.items():
                yield from _nested_tables(f"{path}.{name}", inner)


def _section(title: str, model: type[BaseModel] | None) -> list[str]:
    """A method gets only its keys here, since another page says what it does."""
    if model is None:
        section = title.strip("[]")
        names = ", ".join(f"`{name}`" for name in METHODS[section])
        page = "Objective" if section == "advantage" else "Strategies"
        description = _one_line(Config.model_fields[section].description)
        return [f"## `{title}`\n", f"{description} See [{page}]({page.lower()}.md) for {names}.\n"]
    table = _table("key", model.model_fields)
    if " " in title:
        return [f"### `{title}`\n", table] if table else []
    return [f"## `{title}`\n", _summary(model), table]


def _summary(model: type[BaseModel]) -> str:
    """The first paragraph of its docstring, without the section's name, which is the heading."""
    text = re.sub(r"^`\[\S+\]`: ", "", _one_line((model.__doc__ or "").partition("\n\n")[0]))
    return text and f"{text[0].upper()}{text[1:]}\n"


def _as_flags(fields: Mapping[str, FieldInfo]) -> dict[str, FieldInfo]:
    return {flag_of(name): field for name, field in fields.items()}


def _table(heading: str, fields: Mapping[str, FieldInfo]) -> str:
    rows = [
        f"| `{name}` | {_default(field)} | {_allowed(field)} | {_one_line(field.description)} |\n"
        for name, field in sorted(fields.items(), key=lambda item: not item[1].is_required())
    ]
    head = f"| {heading} | default | allowed | meaning |\n|---|---|---|---|\n"
    return head + "".join(rows) if rows else ""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_in_words = "Default:" in (field.description or "")
    if is_in_words or field.default_factory or field.default in (None, [], {}):
        return ""
    value = float(f"{field.default:.3g}") if isinstance(field.default, float) else field.default
    return f"`{json.dumps(value, default=str)}`"


def _allowed(field: FieldInfo) -> str:
    kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
    choices = [f"`{c}`" for k in kinds if get_origin(k) is Literal for c in get_args(k)]
    bounds = {
        sign: _number(getattr(rule, name))
        for rule in field.metadata
        for name, sign in _BOUNDS.items()
        if getattr(rule, name, None) is not None
    }
    if bounds.keys() == {"≥", "≤"}:
        return f"{bounds['≥']} to {bounds['≤']}"
    return ", ".join(choices + [f"{sign} {number}" for sign, number in bounds.items()])


def _number(value: float) -> str:
    return f"{value:,.10g}" if abs(value) < 1e10 else f"{value:.2g}"


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")
