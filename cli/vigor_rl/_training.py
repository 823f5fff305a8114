"""`train`: makes an ordinary config of its arguments, and waits for the run."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vigor_proto import VigorError
from vigor_rl._functions import replace_functions
from vigor_rl._loading import PRIVATE_FOLDER
from vigor_rl._process import SupervisorProcess
from vigor_rl._rows import replace_rows
from vigor_rl._run import Run
from vigor_rl._sections import GivenFile, given_files, sections_of, subsection, with_references
from vigor_trainer.config import Config
from vigor_trainer.config.loading import Table, config_of, default_run_dir, read_toml
from vigor_trainer.store import files
from vigor_trainer.store.changes import defining_settings
from vigor_trainer.store.folder import RunFolder

_NAME_OF_A_DICT = "the config"
_NO_STRATEGY = (
    "note: the config names no strategy, so it gets VIGOR with the paper's settings, which learned "
    'more slowly than plain GRPO ("strategy": "uniform") in docs/learning.md'
)


def run_training(given: Any, rewards: Any, agent: Any) -> Run:
    if PRIVATE_FOLDER in os.environ:
        raise VigorError(
            "a worker of this run imported the script that calls vigor_rl.train; pass the function "
            "itself as `rewards` or `agent`, in place of its file's name"
        )
    with (
        _putting_off_termination() as signals,
        tempfile.TemporaryDirectory("", "vigor-") as private,
    ):
        config = prepare(given, rewards, agent, Path(private))
        name = _NAME_OF_A_DICT if isinstance(given, Mapping) else os.fspath(given)
        supervisor = SupervisorProcess(config, ["train", name], Path(private))
        try:
            try:
                supervisor.show_output(until=lambda: signals)
            finally:
                supervisor.stop()
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_how_to_go_on(RunFolder(config.run.dir)))
            raise interrupt.with_traceback(None) from None
        if failure := supervisor.failure():
            raise failure
    return Run(config.run.dir)


def prepare(given: Any, rewards: Any, agent: Any, private: Path) -> Config:
    """Writes the rows and the functions' files to the run folder, and the pickles to `private`."""
    if isinstance(given, Mapping):
        file = None
    elif isinstance(given, str | os.PathLike):
        given = read_toml(file := Path(given).expanduser())
    else:
        raise VigorError(f"config: give a dict or the path of a TOML file, not {given!r:.80}")
    sections = sections_of(given, rewards, agent)
    replace_rows(subsection(sections, "data"), private)
    replace_functions(sections, private)
    run = subsection(sections, "run")
    run.setdefault("dir", default_run_dir(file) if file else _folder_for(sections))
    folder = Path(str(run["dir"])).expanduser().resolve()
    home, name = (file.absolute().parent, str(file)) if file else (Path.cwd(), _NAME_OF_A_DICT)
    config = config_of(with_references(sections, folder), home, name)
    for path in {each.path for each in given_files(sections)}:
        _move(private / path, folder / path)
    if not (file or "strategy" in sections):
        print(_NO_STRATEGY, file=sys.stderr)
    return config


def _folder_for(sections: Table) -> str:
    """A dict has no name, so the same call finds its run again by a hash, and another does not."""

    def as_text(value: Any) -> str:
        return value.digest if isinstance(value, GivenFile) else str(value)

    settings = json.dumps(sorted(defining_settings(sections).items()), default=as_text)
    model = re.sub(r"[^\w.-]", "", Path(str(subsection(sections, "model").get("name"))).name)
    return f"runs/{model[:64]}-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"


def _move(source: Path, target: Path) -> None:
    """Whole or not at all, since a run that is under way may be reading the same file."""
    with files.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(target, writer=f".{secrets.token_hex(6)}") as draft:
        shutil.move(source, draft)


def _how_to_go_on(folder: RunFolder) -> str:
    if steps := folder.checkpoints.steps():
        return f"Step {steps[-1]} is saved in {folder.path}. Make the same call to resume."
    return "No step is saved yet. Make the same call to start again."


@contextlib.contextmanager
def _putting_off_termination() -> Iterator[list[int]]:
    """A signal that would end the caller at once does so after this block, so a run can save.

    Yields the signals that have come. A handler of the caller's own is left alone.
    """
    received: list[int] = []
    may_handle = threading.current_thread() is threading.main_thread()
    fatal = (signal.SIGTERM, signal.SIGHUP) if may_handle else ()
    handled = [number for number in fatal if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
