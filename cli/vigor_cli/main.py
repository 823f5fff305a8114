"""Picks the subcommand, imports that one alone, and turns a failure into one message."""

import argparse
import contextlib
import gc
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module

COMMANDS = {
    "init": "write a working example to start from",
    "train": "train a model; run it again to resume",
    "doctor": "check a set-up before a long run",
    "eval": "score a model on a config's evaluation sets",
    "sample": "measure pass rates, filter rows by difficulty, or collect correct answers",
    "export": "make a loadable model of one of a run's checkpoints",
    "report": "write an HTML report of one run or several",
    "simulate": "predict what each set-up would cost, without a model",
    "compare": "train variants of a config over several seeds",
    "verify": "grade a file of completions",
    "fetch": "download a model ahead of a run",
    "prepare": "write what the containers of Compose or the chart run",
    "serve": "start one service: allocator, verifier, agents or engine",
}
ERROR_FILE = "VIGOR_ERROR_FILE"
"""`vigor_rl` names a file in this variable. A rank's error goes there, to become an exception."""
_OVERRIDE = re.compile(r"--[\w-]+\.")


def main(argv: Sequence[str] | None = None) -> int:
    chosen = _top_parser().parse_args(argv)
    # At the default of 700, collections take an eighth of the time that the imports do.
    gc.set_threshold(50_000)
    # Imported late, so that `vigor --help` does not wait for pydantic.
    with _loading(chosen.command):
        from vigor_proto.errors import VigorError

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name or a completion that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _loading(chosen.command):
            command = import_module(f"vigor_cli.commands.{chosen.command}")
        parser = argparse.ArgumentParser(
            prog=f"vigor {chosen.command}", description=COMMANDS[chosen.command], allow_abbrev=False
        )
        command.configure(parser)
        return command.run(_parse(parser, chosen.arguments)) or 0
    except VigorError as error:
        return _fail(chosen.command, str(error))
    except ModuleNotFoundError as error:
        return _fail(
            chosen.command,
            f"`vigor {chosen.command}` needs the package {error.name!r}; "
            "install vigor-rl with the extra for that service, or with [all]",
        )
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python would flush into it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


@contextlib.contextmanager
def _loading(command: str) -> Iterator[None]:
    """Imports take most of a second, so a terminal shows a line meanwhile, which is then erased."""
    is_shown = os.isatty(2) and "RANK" not in os.environ and os.environ.get("TERM") != "dumb"
    if is_shown:
        os.write(2, f"loading vigor {command}".encode())
    try:
        yield
    finally:
        if is_shown:
            os.write(2, b"\r\x1b[K")


def _parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """A command that declares the default `overrides` takes `--section.key VALUE` anywhere."""
    if parser.get_default("overrides") is None:
        return parser.parse_args(arguments)
    # Taken out first, since argparse would read the value of an unknown flag as a file's name.
    overrides, others, awaits_value = list[str](), list[str](), False
    for argument in arguments:
        is_key = bool(_OVERRIDE.match(argument))
        (overrides if is_key or awaits_value else others).append(argument)
        awaits_value = is_key and "=" not in argument
    args, unknown = parser.parse_known_args(others)
    if unknown:
        parser.error(f"unknown argument {unknown[0]}; set a config's key by --section.key VALUE")
    args.overrides = overrides
    return args


def hand_over_error(message: str) -> None:
    """Several processes may fail, so each appends its message and a NUL."""
    with open(os.environ[ERROR_FILE], "ab") as file:  # noqa: PTH123
        file.write(message.encode(errors="backslashreplace") + b"\0")


def _fail(command: str, message: str) -> int:
    from vigor_trainer.store.credentials import text_without_credentials

    message = text_without_credentials(message)
    # A service inherits the variable too, but its error belongs in its log.
    if command != "serve" and ERROR_FILE in os.environ:
        hand_over_error(message)
    else:
        print(f"error: {message}", file=sys.stderr)
    return 1


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"vigor {version('vigor-rl')}")
        parser.exit()


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vigor",
        usage="vigor COMMAND [ARGUMENTS]",
        description="Spends RL rollouts where they teach the most.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{does}" for name, does in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
