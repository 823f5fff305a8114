"""`vigor train CONFIG`: checks what is quick to check, starts the services, and trains."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from vigor_cli.launching import add_config_arguments, claimed_by_rank_0, launch, launched_urls
from vigor_trainer.config import load_config
from vigor_trainer.inputs import check_inputs
from vigor_trainer.store.folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    if urls := launched_urls(config):
        with claimed_by_rank_0(config):
            from vigor_trainer.loop.start import train

            train(config, urls)
        return 0
    return launch_training(args.config, args.overrides)


def launch_training(path: Path, overrides: Sequence[str]) -> int:
    config = load_config(path, overrides)
    check_inputs(config)
    folder = RunFolder(config.run.dir)
    with folder.claimed():
        if folder.is_finished(config):
            print(folder.finished_note())
            return 0
    arguments = ["train", str(path.absolute()), *overrides]
    return launch(config, arguments, folder.path / "logs", config.trainer.processes)
