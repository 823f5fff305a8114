"""`vigor train`: checks what is quick to check, starts the services, and trains."""

import signal
from collections.abc import Sequence
from pathlib import Path

from vigor_cli.launching import claimed_by_rank_0, launch, launched_urls
from vigor_trainer.config import load_config
from vigor_trainer.inputs import check_inputs
from vigor_trainer.store.folder import RunFolder

# Time for the ranks to end an update that has begun, and to write a large model's checkpoint.
_STOP_S = 3600


def check_and_launch(path: Path, overrides: Sequence[str]) -> int:
    config = load_config(path, overrides)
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


def train_as_rank(path: Path, overrides: Sequence[str]) -> int:
    config = load_config(path, overrides)
    urls = launched_urls(config)
    assert urls, "this process is no rank"
    with claimed_by_rank_0(config):
        from vigor_trainer.loop.start import train

        try:
            return train(config, urls)
        finally:
            # A launcher ends this rank when another has ended, which could cut off its error.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
