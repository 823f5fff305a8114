"""The arguments of every command that takes a config. Importing this takes no time."""

import argparse
from pathlib import Path


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a TOML file")
    parser.epilog = (
        "Any setting can follow the file as --section.key VALUE, such as --run.seed 1. "
        "`vigor train --help` lists them."
    )
    parser.set_defaults(overrides=[])
