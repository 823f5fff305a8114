"""How a config differs from the one that a run had so far, and which differences matter."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vigor_trainer.config import Config
from vigor_trainer.store.credentials import settings_without_credentials

# Keys that may not change on a resume: the checkpoint's weights and prompt history depend on them.
_FIXED = (
    *("model.name", "model.adapter", "trainer.lora"),
    *("selector.name", "strategy.name", "run.seed"),
)
# Keys that affect where and how fast a run goes, but not what it learns.
_INCIDENTAL = (
    *("engine", "allocator", "verifier", "logging", "checkpoint", "run.dir", "run.wait_s"),
    *("batch.deadline_s", "judge.url", "judge.concurrency"),
    *("agent.name", "agent.workers", "agent.max_episodes", "agent.side_effects", "agent.args"),
    *("trainer.processes", "trainer.device", "trainer.offload", "trainer.micro_batch_tokens"),
    *("trainer.activation_checkpointing", "trainer.max_logprob_gap", "batch.max_error_share"),
)
# (key, old default, new default). A run stores its defaults, and a new default is not a change.
_NEW_DEFAULTS = (("loss.correction", "none", "auto"),)
_LENGTH = ("run.steps", "run.epochs", "run.rollouts")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("unset" if v is None else json.dumps(v) for v in (self.old, self.new))
        return f"{self.key} was {old} and is now {new}"

    @property
    def breaks_checkpoints(self) -> bool:
        return self._is_among(_FIXED) and not self._is_a_move()

    @property
    def alters_results(self) -> bool:
        return not (self._is_among(_INCIDENTAL) or self._is_a_move() or self._is_a_new_default())

    @property
    def alters_length(self) -> bool:
        return self.key in _LENGTH

    def _is_among(self, keys: tuple[str, ...]) -> bool:
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys)

    def _is_a_new_default(self) -> bool:
        return (self.key, self.old, self.new) in _NEW_DEFAULTS

    def _is_a_move(self) -> bool:
        """Whether a path has only moved: its name is the same, and its old location is gone."""
        if not (isinstance(self.old, str) and isinstance(self.new, str)):
            return False
        old = Path(self.old)
        return old.is_absolute() and old.name == Path(self.new).name and not old.exists()


def stored_form(config: Config) -> dict[str, Any]:
    """Every setting, without the secrets: run folders get shared."""
    return settings_without_credentials(config.model_dump(mode="json", exclude_none=True))


def changes_since(stored: dict[str, Any], config: Config) -> list[Change]:
    old, new = dict(_flat(_with_todays_defaults(stored))), dict(_flat(stored_form(config)))
    keys = dict.fromkeys((*old, *new))
    return [Change(key, old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)]


def defining_settings(sections: dict[str, Any]) -> dict[str, Any]:
    """The settings, by dotted key, that decide what each step learns."""
    settings = (Change(key, None, value) for key, value in _flat(sections))
    return {s.key: s.new for s in settings if s.alters_results and not s.alters_length}


def _with_todays_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Fills in keys that later releases added, so that they do not count as changes."""
    try:
        return stored_form(Config.model_validate(stored))
    except ValueError:
        return stored


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
