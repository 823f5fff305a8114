"""`vigor serve SERVICE`. A service's flags are the fields of its settings."""

import argparse
from importlib import import_module
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from vigor_proto.errors import VigorError, field_faults
from vigor_service.serving import serve

SERVICES = ("allocator", "verifier", "engine", "agents")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("service", choices=SERVICES)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="see `vigor serve SERVICE --help`")


def run(args: argparse.Namespace) -> None:
    settings = parse_settings(args.service, args.flags)
    serve(settings, lambda: import_module(f"vigor_{args.service}.app").build_app(settings))


def parse_settings(service: str, flags: list[str]) -> Any:
    """The service's settings: its flags, then its variables, then the defaults."""
    model = import_module(f"vigor_{service}.settings").Settings
    given = vars(_parser(service, model).parse_args(flags))
    try:
        return model(**given)
    except ValidationError as error:
        fault = field_faults(error.errors())[0]
        name = fault.field.partition(".")[0]
        where = f"{flag_of(name)} (or VIGOR_{name.upper()}): " if name else ""
        raise VigorError(where + fault.cause) from None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser(service: str, model: type[BaseModel]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"vigor serve {service}",
        epilog="Each flag is also a variable: --max-body-mb is VIGOR_MAX_BODY_MB.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, field in model.model_fields.items():
        help_text = (field.description or "").replace("%", "%%")
        action: Any = "store"
        if field.annotation is bool:
            action = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is list:
            action = "append"
        if isinstance(field.default, str | int | float):
            help_text += f" Default: {field.default}."
        parser.add_argument(flag_of(name), action=action, help=help_text)
    return parser
