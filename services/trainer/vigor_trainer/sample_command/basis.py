"""All that a sample's results depend on, so that a resume cannot mix results of two kinds."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple, Self

from vigor_proto import Policy, VigorError
from vigor_proto.base import Reply
from vigor_trainer.config import Config
from vigor_trainer.data.config import is_a_path
from vigor_trainer.data.loading import ProgressCallback
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.rewards import reading_config
from vigor_trainer.sample_command.goal import SampleGoal
from vigor_trainer.store.changes import changes_since, stored_form
from vigor_trainer.store.rewards import agent_fingerprints, changed_files, reward_fingerprints

_SECTIONS_THAT_MATTER = ("data.", "sampling.", "rewards.", "judge.", "agent.")
_KEYS_THAT_MATTER = (
    *("run.seed", "batch.success_threshold", "batch.truncated_reward"),
    "engine.context_length",
)
# The training rows are compared by their content, so their files may move.
_KEYS_THAT_DO_NOT = ("data.train", "data.eval")
_MODEL_FILES = ("*.safetensors", "*.bin", "tokenizer*.json", "chat_template.jinja")
# Training changes nearly every weight, so blocks from all over a file tell two models apart.
_BLOCKS, _BLOCK_BYTES = 64, 1 << 16


class DataSurvey(NamedTuple):
    rows: int
    """The usable ones, before repeats and long prompts are left out."""
    digest: str


def survey_data(config: Config, progress: ProgressCallback) -> DataSurvey:
    rows, digest = 0, hashlib.sha256()
    for source in reading_config(config, config.data).train_sources:
        reader = SourceReader(source.path, source.config)
        for place, _, problem in reader.problems():
            if problem:
                rows += 1
                row = [source.id_prefix, place, problem.original.columns(source=None)]
                digest.update(json.dumps([*row, problem.original.results_key()]).encode())
            if place % 256 == 0:
                progress(f"reading {source.path}: {place:,} rows", reader.source.share_read())
    return DataSurvey(rows, digest.hexdigest())


def file_stamps(config: Config) -> list[tuple[int, int]]:
    """Each data file's size and time, which show an edit while it is being sampled."""
    paths = (Path(s.path) for s in config.data.train_sources if is_a_path(s.path))
    return [(stat.st_size, stat.st_mtime_ns) for stat in (p.stat() for p in paths if p.is_file())]


class SampleBasis(Reply):
    goal: SampleGoal
    config: dict[str, Any]
    rows: int
    data: str
    model: list[str]
    reward_files: dict[str, str]
    agent_files: dict[str, str]

    @classmethod
    def of(cls, config: Config, goal: SampleGoal, data: DataSurvey) -> Self:
        names = filter(None, (config.model.name, config.model.adapter))
        return cls(
            goal=goal,
            config=stored_form(config),
            rows=data.rows,
            data=data.digest,
            model=[_model_fingerprint(str(name)) for name in names],
            reward_files=reward_fingerprints(config.reward_functions),
            agent_files=agent_fingerprints(config.agent),
        )

    def changes(self, now: Self, config: Config) -> list[str]:
        """`config` is the one that `now` was made of."""
        changes = [
            str(change)
            for change in changes_since(self.config, config)
            if change.key in _KEYS_THAT_MATTER
            or (
                change.key.startswith(_SECTIONS_THAT_MATTER)
                and not change.key.startswith(_KEYS_THAT_DO_NOT)
                and change.alters_results
            )
        ]
        if now.goal != self.goal:
            changes.append(f"the flags were {self.goal}, and are now {now.goal}")
        if now.data != self.data:
            changes.append("the training rows, or their sources' own settings, have changed")
        if now.model != self.model:
            changes.append("the model has changed")
        changes += changed_files("reward function", self.reward_files, now.reward_files)
        return changes + changed_files("agent", self.agent_files, now.agent_files)


class ServedWeights(Reply):
    """What engines that are given by URL hold, which the config cannot say."""

    name: str
    version: int | None
    """None during a run, whose weights change as it trains."""

    @classmethod
    def of(cls, policy: Policy) -> Self:
        models = ", ".join(sorted({engine.model for engine in policy.engines if engine.model}))
        return cls(
            name=f"the weights of the run {policy.run}" if policy.run else models,
            version=None if policy.run_status == "live" else policy.version,
        )

    def require_same(self, now: Self, output: Path) -> None:
        versions = {self.version, now.version} - {None}
        if now.name != self.name or len(versions) > 1:
            raise VigorError(
                f"{output} cannot be continued, since the engines held {self} and now hold {now}; "
                "give them those weights again, or choose another --output"
            )

    def __str__(self) -> str:
        return f"{self.name} (version {self.version})" if self.version else self.name


def _model_fingerprint(name: str) -> str:
    """A folder goes by its content, since a run that goes on writes new weights to the same one."""
    if not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in Path(name).glob(pattern)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
