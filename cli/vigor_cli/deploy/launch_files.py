"""The files that tell each container's launcher what to run. See `stack/scripts/launcher.py`."""

import dataclasses
import fcntl
import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from vigor_cli.stack import launches
from vigor_cli.stack.scripts import SCRIPTS
from vigor_cli.stack.scripts.launcher import ProcessSpec
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.config.agent import DEFAULT_NAME
from vigor_trainer.store import files

ALLOCATOR_PORT, VERIFIER_PORT, AGENTS_PORT, FIRST_ENGINE_PORT = 8700, 8701, 8703, 8000
TRAINER_STOP_S = 3600
_LAUNCH_FILE = "launch.json"


class LaunchFolder:
    """One service's folder, which its container sees at the same path."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._file = self.path / _LAUNCH_FILE

    def holds(self, specs: Sequence[ProcessSpec]) -> bool:
        """False after an upgrade that has changed only the scripts, too."""
        return all(self.read_text(name) == text for name, text in _contents(specs).items())

    def write(self, specs: Sequence[ProcessSpec]) -> None:
        for name, text in _contents(specs).items():
            self.write_text(name, text)

    def read_text(self, name: str) -> str:
        return (self.path / name).read_text() if (self.path / name).exists() else ""

    def write_text(self, name: str, text: str) -> None:
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        files.replace_text(self.path / name, text)

    def is_running(self) -> bool:
        if not self._file.exists():
            return False
        with self._file.open() as file:
            return not _try_to_lock(file)

    def withdraw(self) -> None:
        """Removes the file, and waits until a launcher that runs it has stopped its processes."""
        if not self._file.exists():
            return
        deadline = time.monotonic() + TRAINER_STOP_S + 120
        with files.writing(self._file), self._file.open() as file:
            self._file.unlink()
            while not _try_to_lock(file):
                if time.monotonic() > deadline:
                    raise VigorError(f"the {self.path.name} does not stop; stop its container")
                time.sleep(0.2)

    def spec_of(self, launch: launches.Launch) -> ProcessSpec:
        """The same command for another container, which has its own Python and address."""
        command = [
            "python3" if word == sys.executable else word.replace(str(SCRIPTS), str(self.path))
            for word in launch.command
        ]
        command[command.index("--host") + 1] = "0.0.0.0"
        return ProcessSpec(command, dict(launch.env), port=launch.port)

    def agents_specs(
        self, config: Config, model: Path, allocators: list[str], verifiers: list[str]
    ) -> list[ProcessSpec]:
        """Empty if the config has no agent to run. `model` is as for `engine_specs`."""
        if not (config.agent and config.agent.loops):
            return []
        config = config.model_copy(deep=True)
        config.model.name = str(model)
        launch = launches.agents_launch(config, AGENTS_PORT, DEFAULT_NAME, allocators, verifiers)
        return [self.spec_of(launch)]

    def engine_specs(
        self, config: Config, model: Path, gpus: Iterable[list[str]]
    ) -> list[ProcessSpec]:
        """One for each list of `gpus`. `model` is the folder that `model.name` was fetched to."""
        name, engine = config.model.name, config.engine
        is_renamed = engine.kind != "builtin" and not Path(name).is_dir()
        naming = ["--served-model-name", name] if is_renamed else []
        specs = []
        for port, devices in enumerate(gpus, FIRST_ENGINE_PORT):
            launch = launches.engine_launch(
                engine.model_copy(update={"args": [*naming, *engine.args]}),
                str(model),
                port,
                devices,
                lora=config.trainer.lora,
                trust_remote_code=config.model.trust_remote_code,
            )
            specs.append(dataclasses.replace(self.spec_of(launch), engine=engine.kind))
        return specs


def check_deployable(config: Config, overrides_name: str) -> None:
    """Refuses the settings that only mean something where `vigor train` starts the services."""
    engine = config.engine
    for key, value, reason in (
        ("engine.url", engine.url, "this deployment starts its own engines"),
        ("verifier.url", config.verifier.url, "this deployment starts its own verifier"),
        ("engine.python", engine.python, "the engines run on their image's Python"),
    ):
        if value:
            raise VigorError(
                f"the config sets {key}, but {reason}; "
                f"remove it, or add --{key}=null to {overrides_name}"
            )
    for section in ("engine", "verifier", "allocator", *(["agent"] if config.agent else [])):
        flags = {word.partition("=")[0] for word in getattr(config, section).args}
        if fixed := flags & {"--host", "--port"}:
            raise VigorError(f"{section}.args has {min(fixed)}, which this deployment sets itself")


def _contents(specs: Sequence[ProcessSpec]) -> dict[str, str]:
    """The launch file comes last, since a launcher starts as soon as it appears."""
    scripts = {script.name: script.read_text() for script in SCRIPTS.glob("[!_]*.py")}
    return scripts | {_LAUNCH_FILE: json.dumps(list(map(dataclasses.asdict, specs)), indent=2)}


def _try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
