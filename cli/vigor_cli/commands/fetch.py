"""`vigor fetch SOURCE`: downloads a model once, for engines that cannot reach the network."""

import argparse
import sys
from pathlib import Path

from vigor_cli.fetching import fetch_model
from vigor_trainer.config import load_config
from vigor_trainer.store.files import draft_of, writing


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a model's name or folder, or a .toml config that names one")
    parser.add_argument("--link", type=Path, help="point this symbolic link at the model's folder")


def run(args: argparse.Namespace) -> None:
    name = load_config(args.source).model.name if args.source.endswith(".toml") else args.source
    print(f"fetching {name}", file=sys.stderr)  # Scripts read the folder from standard output.
    folder = fetch_model(name)
    if args.link:
        with writing(args.link):
            draft = draft_of(args.link)
            draft.unlink(missing_ok=True)
            draft.symlink_to(folder)
            draft.replace(args.link)
    print(folder)
