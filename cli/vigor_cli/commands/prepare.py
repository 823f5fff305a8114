"""`vigor prepare`: makes the services of Compose and the chart follow a run's config."""

import argparse
import os
from pathlib import Path

from vigor_cli.deploy.compose import prepare_compose
from vigor_cli.deploy.pod import prepare_pod
from vigor_proto import VigorError
from vigor_trainer.config import load_config


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        choices=("compose", "engine", "verifier", "allocator", "agents"),
        help="all of Compose's services, from the variables of its `setup`; or one pod's",
    )
    parser.add_argument("--config", type=Path, default=os.devnull, help="a pod's TOML file")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    if args.what != "compose":
        prepare_pod(args.what, load_config(args.config, args.overrides), args.out)
    elif os.environ.get("VIGOR_ENGINE_KIND"):
        prepare_compose(os.environ, args.out)
    else:
        raise VigorError("`docker compose up` runs this command, with the variables that it needs")
