"""The `[data]` section, and the sources that it lists."""

import codecs
import difflib
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from vigor_proto.base import Strict
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.tasks import (
    CodeTask,
    CustomTask,
    EpisodeTask,
    GymTask,
    JudgeTask,
    MathTask,
    StdioTests,
)
from vigor_trainer.data.rows import column_name

HUB_PREFIX, GYM_PREFIX, SEEDS_PREFIX = "hf:", "gym:", "seeds:"
NO_TASK = {"type": "none"}
"""As `task`: the rows have no gold answer, and `[rewards]` gives the whole reward."""
TEST_SETTINGS = ("ignore_case", "ignore_spacing", "checker")
"""The keys of `task` that belong to its `stdio` tests."""
TEMPLATE_FIELD = re.compile(r"\{(\w+)\}")
MAX_ROWS = 10_000_000
MAX_SOURCES = 1024
_MOST_WEIGHT = 1e12
# reasoning-gym seeds a problem with `seed` plus its place, so near seeds give the same problems.
_HELD_OUT_SEEDS, _HELD_OUT_SIZE = 10**9, 200
# A name becomes part of prompt ids, and of the names of metrics, whose levels "/" divides.
_SOURCE_NAME = re.compile(r"(?!\s)[^/\x00-\x1f\x7f-\x9f]{1,64}")


class _ReadingConfig(Strict):
    """The keys of `[data]` that one source may set for itself."""

    columns: dict[
        Literal["prompt", "question", "answer", "options", "tests", "task", "solution"], str
    ] = {}
    """The column for each part of a row, where the layout is not recognised. Dots reach inside."""
    ignore_columns: list[str] = []
    """Columns to pass over, although they look like options, tests, tools or images."""
    first_option: Literal[0, 1] | None = None
    """The number of the first option, where the answer to a multiple choice is a number."""
    template: str | None = None
    """Rewrites the prompt, or the last user message. `{prompt}` and `{column}` are filled in."""
    instruction: str | None = None
    """Added after the prompt or the last user message, as a paragraph."""
    system_prompt: str | None = None
    """For rows that have no system message of their own."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the tokenizer's chat template, such as `enable_thinking`."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer prompts are left out, and reported. Default: what fits the model's context."""
    task: dict[str, Any] = {}
    """Settings for every row's task, such as `format`, `scoring`, or a custom `type` and `name`.
    With `type = "none"`, rows need no gold answer, and `[rewards]` gives the whole reward."""
    gym: dict[str, Any] = {}
    """For `gym:NAME`: `size` (2,000, or 200 if held out), `seed`, and the dataset's settings."""
    keep_repeats: bool = False
    """Keep rows whose prompt and task repeat an earlier row's."""
    encoding: str | None = None
    """Of text files. Default: UTF-8, or what a byte-order mark says."""
    decimal_comma: bool | None = None
    """Whether, in a CSV file with semicolons, the answer `3,5` means 3.5 and `1.250` means 1250."""

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(str(error)) from None

    @field_validator("task")
    @classmethod
    def _fits_a_task(cls, task: dict[str, Any]) -> dict[str, Any]:
        if task == NO_TASK:
            return task
        for name, kind in (("custom", CustomTask), ("judge", JudgeTask), ("episode", EpisodeTask)):
            if task.get("type") == name:
                kind.model_validate(task)
                return task
        # A file may hold math and code, and each kind takes its own settings.
        own = MathTask.model_fields.keys() - (set() if task.get("type") == "math" else {"type"})
        for_math = {key: task[key] for key in task.keys() & own}
        for_tests = {key: task[key] for key in task.keys() & TEST_SETTINGS}
        for_gym = {key: task[key] for key in task.keys() & {"partial_credit"}}
        for_code = {key: task[key] for key in task.keys() - {*for_math, *for_tests, *for_gym}}
        StdioTests.model_validate({"cases": [], **for_tests})
        GymTask.model_validate({"dataset": "any", "entry": {}, **for_gym})
        MathTask.model_validate({"answer": "", **for_math})
        CodeTask.model_validate({"tests": {"style": "assert", "cases": []}, **for_code})
        return task

    @field_validator("gym")
    @classmethod
    def _fits_a_generator(cls, gym: dict[str, Any]) -> dict[str, Any]:
        for key, least, most in (("size", 1, MAX_ROWS), ("seed", 0, 2**31)):
            if key in gym and not (type(gym[key]) is int and least <= gym[key] <= most):
                raise ValueError(f"{key} must be a whole number from {least} to {most:,}")
        return gym

    def gym_dataset_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.gym.items() if key not in ("size", "seed")}

    def named_columns(self) -> set[str]:
        """The columns that `template` or `columns` puts to use."""
        named = [*TEMPLATE_FIELD.findall(self.template or ""), *self.columns.values()]
        return {column_name(name.partition(".")[0]) for name in named}


class SourceConfig(_ReadingConfig):
    """One `[[data.train]]` or `[[data.eval]]` table."""

    path: str
    name: str | None = None
    weight: float | None = None

    @field_validator("name", mode="before")
    @classmethod
    def _is_a_name(cls, name: Any) -> Any:
        if not (isinstance(name, str) and _SOURCE_NAME.fullmatch(name)):
            raise ValueError(f"give 1 to 64 characters with no slash, not {name!r:.80}")
        return name

    @field_validator("weight", mode="before")
    @classmethod
    def _is_a_weight(cls, weight: Any) -> Any:
        if type(weight) not in (int, float) or not 0 < weight <= _MOST_WEIGHT:
            raise ValueError(f"give a number above 0 and at most 1e12, not {weight!r:.80}")
        return weight

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A default that was stored would, once read back, replace the value in `[data]`."""
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}

    def own_settings(self) -> dict[str, Any]:
        keys = self.model_fields_set & _ReadingConfig.model_fields.keys()
        own = {key: getattr(self, key) for key in keys}
        # TOML has no null with which to undo a key of `[data]`.
        return own | {key: None for key in ("template", "system_prompt") if own.get(key) == ""}


class DataSource(NamedTuple):
    """A source, with all that is needed to read it."""

    name: str
    path: str
    config: "DataConfig"
    """`[data]`, with the source's own keys in place."""
    id_prefix: str = ""
    weight: float | None = None
    """None if no source has one. The rows of all are then pooled."""


class DataConfig(_ReadingConfig):
    """`[data]`: the prompts, and how they are shown to the model."""

    train: str | list[str | SourceConfig]
    """One source or a list. A source is a JSON Lines, JSON, CSV or Parquet file, the folder of a
    saved dataset, `hf:NAME[:CONFIG]:SPLIT`, `gym:NAME`, or `seeds:N` for an agent that needs no
    rows (its default is `seeds:1000`). As a `[[data.train]]` table it has a `path`, and may have a
    `name`, a `weight`, and its own value for any other key here."""
    eval: str | dict[str, str] | list[str | SourceConfig] | None = None
    """Held-out rows: one source, a table of named ones, or `[[data.eval]]` tables. A set with the
    name of a training source is read with that source's keys."""
    _agent: Literal["uses_tools", "may_score"] | None = None
    _table: SourceConfig | None = None

    @property
    def table(self) -> SourceConfig | None:
        """The training source whose own keys this config holds."""
        return self._table

    @property
    def is_for_agent(self) -> bool:
        """Prompts stay messages, and every column goes to the agent."""
        return self._agent is not None

    @property
    def needs_problems(self) -> bool:
        """Whether each row must have a prompt and a task, since no agent can supply them."""
        return self._agent != "may_score"

    def for_agent(self, *, may_score: bool) -> Self:
        marked = self.model_copy()
        marked._agent = "may_score" if may_score else "uses_tools"
        return marked

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _read_sources(cls, given: Any, info: ValidationInfo) -> Any:
        """Pydantic's own message would list how the value fails to be each type of the union."""
        is_train = info.field_name == "train"
        if isinstance(given, str) or (given is None and not is_train):
            return given
        if isinstance(given, dict) and not is_train and "path" not in given:
            if all(isinstance(path, str) for path in given.values()):
                return given
            raise ValueError("give a path for each name, or else [[data.eval]] tables")
        entries = [given] if isinstance(given, dict) else given
        if not isinstance(entries, list | tuple) or not 0 < len(entries) <= MAX_SOURCES:
            raise ValueError(
                f"give a path, or from 1 to {MAX_SOURCES:,} paths or [[data.{info.field_name}]] "
                "tables"
            )
        sources = [_read_source(entry, number) for number, entry in enumerate(entries, 1)]
        _check_together(sources, is_train)
        return sources

    @property
    def train_sources(self) -> list[DataSource]:
        return self.sources(self.train)

    def sources(self, given: str | list[str | SourceConfig]) -> list[DataSource]:
        entries = [given] if isinstance(given, str) else given
        tables = list(map(_as_table, entries))
        is_weighted = any(table.weight for table in tables)
        sources = []
        for number, (name, table) in enumerate(zip(_names(tables), tables, strict=True), 1):
            # Stored runs know the rows of a list of paths by these ids.
            by_number = f"set-{number}-" if number > 1 else ""
            prefix = f"{table.name}:" if table.name else by_number
            config = self.model_copy(update=table.own_settings())
            config._table = table
            weight = (table.weight or 1.0) if is_weighted else None
            sources.append(DataSource(name, table.path, config, prefix, weight))
        return sources

    @property
    def eval_sets(self) -> dict[str, DataSource]:
        if isinstance(self.eval, list):
            tables = list(map(_as_table, self.eval))
            named = dict(zip(_names(tables), tables, strict=True))
        else:
            paths = {"eval": self.eval} if isinstance(self.eval, str) else self.eval or {}
            named = {name: _as_table(path) for name, path in paths.items()}
        trained = {source.name: source.config for source in self.train_sources}
        sets = {}
        for name, table in named.items():
            config = trained.get(name, self)
            seed = config.gym.get("seed", 0) + _HELD_OUT_SEEDS
            gym = config.gym | {"seed": seed, "size": _HELD_OUT_SIZE} | table.gym
            own = table.own_settings() | {"gym": gym}
            sets[name] = DataSource(name, table.path, config.model_copy(update=own))
        return sets

    def relative_to(self, folder: Path) -> Self:
        """With absolute paths: each is sought in `folder`, and then in the working directory."""

        def locate(given: Any) -> Any:
            if isinstance(given, list):
                return list(map(locate, given))
            if isinstance(given, dict):
                return {name: locate(path) for name, path in given.items()}
            if isinstance(given, SourceConfig):
                return given.model_copy(update={"path": locate(given.path)})
            if given is None or not is_a_path(given):
                return given
            path = Path(given).expanduser()
            return str((folder / path if (folder / path).exists() else path).absolute())

        return self.model_copy(update={"train": locate(self.train), "eval": locate(self.eval)})


def is_a_path(source: str) -> bool:
    return not source.startswith((HUB_PREFIX, GYM_PREFIX, SEEDS_PREFIX))


def _as_table(entry: str | SourceConfig) -> SourceConfig:
    return SourceConfig(path=entry) if isinstance(entry, str) else entry


def _names(tables: list[SourceConfig]) -> list[str]:
    """A source with no name takes its file's, or its whole path where that would be ambiguous."""
    short = [table.name or _file_name(table.path) for table in tables]
    uses = Counter(name for name, _ in {*zip(short, (t.path for t in tables), strict=True)})
    return [
        table.name or (name if uses[name] == 1 else table.path)
        for name, table in zip(short, tables, strict=True)
    ]


def _file_name(source: str) -> str:
    return Path(source.removesuffix(".gz")).stem if is_a_path(source) else source


def _read_source(entry: Any, number: int) -> str | SourceConfig:
    if isinstance(entry, str | SourceConfig):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"source {number} is {entry!r:.80}; give a path, or a table with one")
    label = f"the source {entry['name']!r:.80}" if "name" in entry else f"source {number}"
    keys = SourceConfig.model_fields
    for key in entry.keys() - keys.keys():
        close = difflib.get_close_matches(str(key), keys, n=1)
        hint = f"did you mean {close[0]}?" if close else f"its keys are {', '.join(keys)}"
        raise ValueError(f"{label} has the unknown key {key!r:.80}; {hint}")
    if not (isinstance(entry.get("path"), str) and entry["path"]):
        raise ValueError(f'{label} needs one path, as in path = "rows.jsonl"')
    try:
        return SourceConfig.model_validate({k: v for k, v in entry.items() if v is not None})
    except ValidationError as error:
        raise ValueError(f"{label}: {describe_faults(field_faults(error.errors()))}") from None


def _check_together(entries: list[str | SourceConfig], is_train: bool) -> None:
    tables = list(map(_as_table, entries))
    names = _names(tables)
    # A path may be listed twice, so that its rows count twice.
    may_repeat = is_train and all(isinstance(entry, str) for entry in entries)
    for name, uses in Counter(names).items():
        if uses > 1 and not may_repeat:
            raise ValueError(f"{uses} sources have the name {name!r}; give each a name of its own")
    for name, table in zip(names, tables, strict=True):
        if table.weight and not is_train:
            raise ValueError(f"the set {name!r} has a weight, but a held-out set is scored whole")
