"""Joins a row's own task and the parts in `[rewards]` into the task that the verifier is sent."""

from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from vigor_proto import CustomTask, FormatTask, JudgeTask, LengthTask, MathTask, Prompt, VigorError
from vigor_proto.rewards import CORRECT
from vigor_proto.tasks import GymTask, PartsTask, RewardPart, SingleTask, Task, VerifiedTask
from vigor_trainer.config import Config
from vigor_trainer.config.rewards import RewardConfig
from vigor_trainer.data import DataConfig, Example
from vigor_trainer.data.config import NO_TASK

# `task_of` replaces this stand-in. It never changes, so a new reward is not taken for new data.
_STAND_IN = "-"


def needs_rows(config: Config) -> bool:
    parts = config.rewards.values()
    return bool(config.agent) or any(part.function or part.reference_column for part in parts)


def reading_config(config: Config, data: DataConfig) -> DataConfig:
    """A row needs only a prompt if `[rewards.correct]` replaces its task, or that is `none`."""
    if config.agent:
        data = data.for_agent(may_score=not config.agent.tools)
    own = config.rewards.get(CORRECT, RewardConfig())
    if data.task != NO_TASK and (not own.kinds or "type" in data.task):
        return data
    stand_in = {"type": "custom", "name": _STAND_IN}
    if own.kinds and not own.function:
        stand_in = {"type": "judge", "rubric": _STAND_IN}
    return data.model_copy(update={"task": stand_in})


def check_rows(config: Config, examples: list[Example], source: str | None = None) -> None:
    """Finds now what `task_of` would otherwise meet in the middle of a run."""
    for example in examples if needs_rows(config) else ():
        try:
            to_json(task_of(config, example, source))
        except PydanticSerializationError as error:
            raise VigorError(
                f"{example.id} of {source or example.source} cannot be given to a reward "
                f"function, since a cell is not text or numbers: {error}"
            ) from None


def task_of(config: Config, example: Example, source: str | None = None) -> VerifiedTask:
    """`source` is the name of a held-out set, which stands in for the example's own source."""
    own = config.rewards.get(CORRECT, RewardConfig())
    parts = {}
    if not (own.kinds or (isinstance(example.task, CustomTask) and example.task.name == _STAND_IN)):
        parts = _own_parts(example.task, own.weight, config.judge.second_opinion)
    for name, part in config.rewards.items():
        if part.kinds and (not part.sources or (source or example.source) in part.sources):
            task = _part_task(name, part, example, config.sampling.max_tokens)
            parts[name] = RewardPart(task=task, weight=part.weight)
    if parts.keys() == {CORRECT} and parts[CORRECT].weight == 1:
        return parts[CORRECT].task
    return PartsTask(parts=parts)


def prompt_of(config: Config, example: Example, source: str | None = None, **more: Any) -> Prompt:
    """`more` holds other fields of the prompt. Its id is the example's, unless given there."""
    fields = {"id": example.id, "task": task_of(config, example, source), **more}
    if config.agent:
        agent = config.agent.for_row(example.written)
        return Prompt.model_validate(fields | {"messages": example.prompt, "agent": agent})
    return Prompt.model_validate(fields | {"token_ids": example.token_ids})


def gold_of(task: Task) -> Any:
    """The right answer, for a reader of the run's files. None where there is no short one."""
    if isinstance(task, PartsTask):
        return gold_of(task.parts[CORRECT].task) if CORRECT in task.parts else None
    if isinstance(task, CustomTask | GymTask):
        row = task.data if isinstance(task, CustomTask) else task.entry
        answer = row.get("answer") if isinstance(row, dict) else None
        return answer if isinstance(answer, str | int | float) else None
    return task.reference if isinstance(task, JudgeTask) else getattr(task, "answer", None)


def _own_parts(task: VerifiedTask, weight: float, second_opinion: bool) -> dict[str, RewardPart]:
    given = task.parts if isinstance(task, PartsTask) else {CORRECT: RewardPart(task=task)}
    parts = {}
    for name, part in given.items():
        single = part.task
        if second_opinion and isinstance(single, MathTask):
            single = single.model_copy(update={"second_opinion": True})
        parts[name] = RewardPart(task=single, weight=weight * part.weight)
    return parts


def _part_task(name: str, part: RewardConfig, example: Example, max_tokens: int) -> SingleTask:
    if part.function:
        function = part.function.rpartition(":")[2]
        return CustomTask(name=function, data=example.row, prompt=example.prompt)
    if part.rubric:
        return JudgeTask(rubric=part.rubric, reference=_reference(name, part, example))
    if part.format:
        return FormatTask(format=part.format)
    assert part.overlong_buffer
    return LengthTask(max_tokens=max_tokens, buffer=part.overlong_buffer)


def _reference(name: str, part: RewardConfig, example: Example) -> str | None:
    if not (column := part.reference_column):
        return None
    if column not in (row := example.row or {}):
        raise VigorError(
            f"rewards.{name}.reference_column: {example.id} of {example.source} has no column "
            f"{column!r} among {', '.join(row)[:300]}"
        )
    cell = row[column]
    return cell if cell is None or isinstance(cell, str) else to_json(cell).decode()
