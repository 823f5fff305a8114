"""Lists what programs may rely on, one fact a line: `python -m tools.public_surface`."""

import argparse
import inspect
import json
import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from pydantic import BaseModel

from tools.configuration_page import config_tables, server_fields
from tools.generate import ROOT
from vigor_cli.commands.serve import SERVICES, flag_of
from vigor_cli.main import COMMANDS

# The manual shows `vigor_rl`, the SDK, and the wire types as what that takes and returns.
WHOLE_PACKAGES = ("vigor_client", "vigor_proto", "vigor_rl")
# Of the core it shows only these. The other exports serve this project's own packages.
CORE_NAMES = (
    "Cost", "Curriculum", "Curriculum.select", "Curriculum.observe", "Curriculum.state",
    "Curriculum.load_state", "Recipe", "Recipe.of", "Round", "Rules.resolved", "Strategy",
    "Strategy.next_round", "Strategy.cost", "Tally", "Tally.ranked", "Visit", "allocate",
    "strategies.vip.LatentMeans",
)  # fmt: skip


def public_surface() -> list[str]:
    return sorted({*_python(), *_commands(), *_config(), *_routes()})


def _python() -> Iterator[str]:
    for package in map(import_module, WHOLE_PACKAGES):
        for name in package.__all__:
            yield from _describe(f"python {package.__name__}.{name}", getattr(package, name))
    for name in CORE_NAMES:
        value = pkgutil.resolve_name(f"vigor_core.{name}")
        yield next(_describe(f"python vigor_core.{name}", getattr(value, "__func__", value)))


def _describe(path: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value):
        parameters = [name for name in inspect.signature(value).parameters if name != "self"]
        yield f"{path}({', '.join(parameters)})"
    elif inspect.isclass(value) and issubclass(value, BaseModel):
        yield f"{path}: {' '.join([*value.model_fields, *value.model_computed_fields])}"
    elif inspect.isclass(value):
        yield path
        for name, member in vars(value).items():
            if not name.startswith("_") or (name == "__init__" and path.endswith("Client")):
                yield from _describe(f"{path}.{name}", getattr(member, "__func__", member))
    elif isinstance(value, property):
        yield path


def _commands() -> Iterator[str]:
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"vigor_cli.commands.{command}").configure(parser)
        flags = [flag for action in parser._actions for flag in action.option_strings]
        yield f"vigor {command}: {' '.join(flags)}".strip()
    for service in SERVICES:
        yield f"vigor serve {service}: {' '.join(map(flag_of, server_fields(service)))}"


def _config() -> Iterator[str]:
    for title, model in config_tables():
        yield f"config {title}: {' '.join(model.model_fields if model else ())}".strip()


def _routes() -> Iterator[str]:
    for file in (ROOT / "proto/openapi").iterdir():
        document = json.loads(file.read_bytes())
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                names = " ".join(each["name"] for each in operation.get("parameters", []))
                yield f"{file.stem} {method.upper()} {path}: {names}".strip()
        for name, schema in document["components"]["schemas"].items():
            yield f"{file.stem} type {name}: {' '.join(schema.get('properties', ()))}".strip()


if __name__ == "__main__":
    print("\n".join(public_surface()))
