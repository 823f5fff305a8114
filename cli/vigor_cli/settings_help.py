"""The list of settings in `vigor train --help`."""

import json
import textwrap
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from vigor_trainer.config.keys import METHODS, fields_at
from vigor_trainer.config.schema import DEFAULT_METHODS, Config

_WIDTH, _INDENT = 100, 16
_INTRODUCTION = """\
Any setting can follow the file as --section.key VALUE, such as --run.seed 1. Only model.name and
data.train are required. These are the keys and their defaults; docs/configuration.md explains them.
"""


def settings_help() -> str:
    rows = [
        textwrap.fill(
            " ".join(words),
            _WIDTH,
            initial_indent=f"  {section} ".ljust(_INDENT),
            subsequent_indent=" " * _INDENT,
            break_on_hyphens=False,
        )
        for name in sorted(Config.model_fields, key=lambda name: name not in ("model", "data"))
        for section, words in _rows(("rewards", "NAME") if name == "rewards" else (name,))
    ]
    return "\n".join([_INTRODUCTION, *rows])


def _rows(key: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    section, fields = ".".join(key), fields_at(key)
    if methods := METHODS.get(section):
        default = DEFAULT_METHODS.get(section)
        words = [f'name="{default}"' if default else "name"]
        others = [name for name in methods if name != default]
        words += [f"({'or' if default else 'one of'} {', '.join(others)})"]
        own = methods[default].model_fields if default else {}
        yield section, words + [_with_default(*item) for item in own.items()]
        return
    tables = [name for name in fields if fields_at((*key, name))]
    plain = sorted(fields.items(), key=lambda item: not item[1].is_required())
    yield section, [_with_default(name, field) for name, field in plain if name not in tables]
    for name in tables:
        yield from _rows((*key, name))


def _with_default(name: str, field: FieldInfo) -> str:
    # The run folder's default comes from the config file's name.
    if name == "dir" or field.is_required() or field.default_factory:
        return name
    if field.default in (None, [], {}):
        return name
    return f"{name}={json.dumps(field.default, separators=(',', ':'))}"
