"""`vigor train CONFIG`: checks what is quick to check, starts the services, and trains."""

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path

from vigor_cli.launching import add_config_arguments, claimed_by_rank_0, launch, launched_urls
from vigor_cli.settings_help import settings_help
from vigor_trainer.config import load_config
from vigor_trainer.inputs import check_inputs
from vigor_trainer.store.folder import RunFolder

# Time for the ranks to end an update that has begun, and to write a large model's checkpoint.
_STOP_S = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, settings_help()


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    if urls := launched_urls(config):
        with claimed_by_rank_0(config):
            from vigor_trainer.loop.start import train

            try:
                return train(config, urls)
            finally:
                # A launcher ends this rank when another has ended, which could cut off its error.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return launch_training(args.config, args.overrides)


def launch_training(path: Path, overrides: Sequence[str], name: str = "") -> int:
    """`name` is what to call the config, if its file is only a temporary one."""
    config = load_config(path, overrides)
    print(f"checking {name or path}, its data and its model", flush=True)
    check_inputs(config)
    folder = RunFolder(config.run.dir)
    with folder.claimed():
        if folder.is_finished(config):
            print(folder.finished_note())
            return 0
    arguments = ["train", str(path.absolute()), *overrides]
    logs = folder.path / "logs"
    services = "" if config.allocator.url else f" and its services, which log to {logs}"
    print(f"starting the trainer{services}", flush=True)
    return launch(config, arguments, logs, config.trainer.processes, stop_s=_STOP_S)
