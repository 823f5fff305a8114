"""A run folder: what is where, who may write to it, and whether a config may continue it."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, Field, ValidationError

from vigor_proto import VigorError
from vigor_trainer.config import Config, load_config
from vigor_trainer.store import files
from vigor_trainer.store.changes import Change, changes_since, stored_form
from vigor_trainer.store.checkpoints import Checkpoints
from vigor_trainer.store.locking import is_locked, locked
from vigor_trainer.store.rewards import agent_fingerprints, changed_files, reward_fingerprints
from vigor_trainer.store.step_log import StepLog

_RUN_FILES = (
    *("config.toml", "metrics.jsonl", "history.jsonl", "samples.jsonl", "failures.jsonl"),
    *("checkpoints", "model", "adapter", "report.html"),
)
_NOT_OF_A_STEP = ("run", "checkpoint", "logging", "allocator")
_DATA_READING = 2
_START_AFRESH = "restore it, or choose another run.dir"


class RunRecord(BaseModel):
    """`run.json`."""

    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    folder_id: str = Field(default_factory=lambda: secrets.token_hex(6))
    """Unlike `id`, it stays when a run that has no checkpoint starts afresh."""
    config: dict[str, Any]
    """The config of the latest launch. `config.toml` has it too, but a user may edit that."""
    data_fingerprint: str
    data_reading: int = 1
    """The version of the rules for reading rows behind that fingerprint: 1 in release 0.1.0."""
    reward_fingerprints: dict[str, str] = {}
    """A hash of each reward function's file, as of the latest launch."""
    agent_fingerprints: dict[str, str] = {}
    finished_step: int | None = None
    """The step of `model/`, while the run has no more steps to take."""
    changes: list[str] = []

    @property
    def settings(self) -> str:
        """A fingerprint of what shapes a step. It stays when a run is only lengthened or moved."""
        sections = {name: keys for name, keys in self.config.items() if name not in _NOT_OF_A_STEP}
        text = json.dumps([sections, self.reward_fingerprints, self.agent_fingerprints])
        return hashlib.sha256(text.encode()).hexdigest()[:8]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.report = path / "report.html"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics = StepLog(path / "metrics.jsonl")
        self.samples = StepLog(path / "samples.jsonl")
        self.failures = StepLog(path / "failures.jsonl")
        self.history = StepLog(path / "history.jsonl")
        self._record = path / "run.json"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other trainers out."""
        self._refuse_foreign_folder()
        with locked(self.path, "trainer", "run.dir"):
            yield

    def is_claimed(self) -> bool:
        return is_locked(self.path)

    def record(self) -> RunRecord | None:
        if not self._record.exists():
            return None
        try:
            return RunRecord.model_validate(files.read_versioned(self._record))
        except ValidationError:
            raise VigorError(f"{self._record} is damaged; {_START_AFRESH}") from None

    def is_finished(self, config: Config) -> bool:
        """Whether there is nothing left to do. Refuses a config that cannot continue the run."""
        record, has_checkpoint = self.record(), bool(self.checkpoints.steps())
        if record is None or not (has_checkpoint or record.finished_step):
            return False
        changes = changes_since(record.config, config)
        if broken := [change for change in changes if change.breaks_checkpoints]:
            raise VigorError(
                f"{self.path} cannot be resumed, because {_listed(broken)}; {_START_AFRESH}"
            )
        if not record.finished_step:
            return False
        lengthened = any(change.alters_length for change in changes)
        if lengthened and not has_checkpoint:
            raise VigorError(f"{self.path} has no checkpoint to go on from; choose another run.dir")
        if lengthened or (has_checkpoint and not self.model.exists()):
            return False
        if unapplied := [change for change in changes if change.alters_results]:
            raise VigorError(
                f"{self.path} finished at step {record.finished_step} with another config: "
                f"{_listed(unapplied)}; choose another run.dir, or lengthen the run to go on"
            )
        return True

    def config_of_weights(self, config: Config) -> Config:
        """`config`, or the run's own if it was trained with another model or LoRA setting."""
        record = self.record()
        if record is None:
            return config
        differs = any(c.breaks_checkpoints for c in changes_since(record.config, config))
        return load_config(self.config) if differs else config

    def finished_note(self) -> str:
        return (
            f"{self.path} has finished; "
            "lengthen the run to go on, or choose another run.dir to start afresh"
        )

    def require_same_data(
        self, fingerprint: str, may_read_differently: Callable[[], bool] = lambda: False
    ) -> list[str]:
        """Returns a warning where the prompts may differ only by how this release reads rows."""
        record = self.record()
        if not (record and self.checkpoints.steps()) or record.data_fingerprint == fingerprint:
            return []
        if record.data_reading < _DATA_READING and may_read_differently():
            return [
                "data.train is now read differently than when this run began (see "
                "docs/data-formats.md), so its prompts or rewards change from here"
            ]
        raise VigorError(
            f"{self.path} cannot be resumed, because the prompts from data.train, or the "
            f"[data] settings that shape them, have changed; {_START_AFRESH}"
        )

    def begin(
        self,
        config: Config,
        data_fingerprint: str,
        may_read_differently: Callable[[], bool] = lambda: False,
    ) -> tuple[RunRecord, list[str]]:
        """Goes back to the newest checkpoint, or to nothing, and saves the config.

        Also returns a warning for each change since the last launch, except that of its length.
        """
        record, steps = self.record(), self.checkpoints.steps()
        rewards = reward_fingerprints(config.reward_functions)
        agent = agent_fingerprints(config.agent)
        warnings: list[str] = []
        if record and steps:
            settings = changes_since(record.config, config)
            edits = self.require_same_data(data_fingerprint, may_read_differently)
            edits += changed_files("reward function", record.reward_fingerprints, rewards)
            edits += changed_files("agent", record.agent_fingerprints, agent)
            # A new length is the usual reason to run again, and the step's line shows it.
            others = (change for change in settings if not change.alters_length)
            warnings = [*(f"the config has changed: {change}" for change in others), *edits]
            record.changes += [f"after step {steps[-1]}: {what}" for what in (*settings, *edits)]
            record.config, record.finished_step = stored_form(config), None
        else:
            fresh = RunRecord(config=stored_form(config), data_fingerprint=data_fingerprint)
            record = fresh.model_copy(update={"folder_id": (record or fresh).folder_id})
        record.data_fingerprint, record.data_reading = data_fingerprint, _DATA_READING
        record.reward_fingerprints |= rewards
        record.agent_fingerprints |= agent
        self.save(record)
        files.replace_text(self.config, tomli_w.dumps(record.config))
        for log in (self.metrics, self.samples, self.failures, self.history):
            log.forget_after(steps[-1] if steps else -1)
        self.checkpoints.prune(config.checkpoint.keep)
        return record, warnings

    def save(self, record: RunRecord) -> None:
        files.write_versioned(self._record, record.model_dump())

    def discard_weights(self) -> None:
        with self.claimed(), files.writing(self.path):
            files.remove_tree(self.path / "checkpoints")
            files.remove_tree(self.model)
            files.remove_tree(self.adapter)

    def _refuse_foreign_folder(self) -> None:
        if self._record.exists():
            return
        for name in _RUN_FILES:
            if (self.path / name).exists():
                raise VigorError(
                    f"{self.path} holds {name} but no run.json, so it is not a run folder, and "
                    "training would write over it; choose another run.dir"
                )


def _listed(changes: list[Change]) -> str:
    return ", ".join(map(str, changes))
