"""`vigor train CONFIG`. The work is in `vigor_cli.training`, imported late so as to print first."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from vigor_cli.arguments import add_config_arguments


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)

    def help_with_settings() -> str:
        from vigor_cli.settings_help import settings_help

        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        parser.epilog = settings_help()
        return argparse.ArgumentParser.format_help(parser)

    parser.format_help = help_with_settings  # type: ignore[method-assign]


def run(args: argparse.Namespace) -> int:
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return launch_training(args.config, args.overrides)
    from vigor_cli.training import train_as_rank

    return train_as_rank(args.config, args.overrides)


def launch_training(path: Path, overrides: Sequence[str], name: str = "") -> int:
    """`name` is what to call the config, if its file is only a temporary one."""
    print(f"checking {name or path}, its data and its model", flush=True)
    from vigor_cli.training import check_and_launch

    return check_and_launch(path, overrides)
