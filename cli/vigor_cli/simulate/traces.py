"""Reads a run's history, or a trace of another stack's rollouts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from vigor_core.simulation.recording import Observation
from vigor_proto import VigorError
from vigor_proto.base import Reply
from vigor_proto.errors import describe_faults, field_faults

MAX_TRACE_BYTES = 1 << 29
ASSUMED_LENGTH, _LENGTH_SIGMA = 1000, 0.8
_ROLLOUTS_BEHIND_A_PASS_RATE = 8

Length = Annotated[int, Field(ge=0, lt=2**31)]
_PASS_RATES = TypeAdapter(dict[str, list[Annotated[float, Field(ge=0, le=1)]]])


class _TraceRecord(Reply):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _PromptRecord(_TraceRecord):
    id: str
    step: int = Field(0, ge=0, lt=2**53)
    rewards: list[float]
    lengths: list[Length] = Field(default_factory=list)
    correctness: list[float] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_an_entry_for_each_reward(self) -> Self:
        for name in ("lengths", "correctness"):
            if len(getattr(self, name)) not in (0, len(self.rewards)):
                raise ValueError(f"rewards and {name} must be equally many")
        return self

    def at(self, step: int) -> Observation:
        return Observation(self.id, step, self.rewards, self.lengths, self.correctness)


class _StepRecord(_TraceRecord):
    step: int = Field(ge=0, lt=2**53)
    prompts: list[_PromptRecord]


class _AnswersRecord(_TraceRecord):
    """The layout of the Best-of-Infinity traces."""

    problem_num: str
    gold_answer: str
    all_answers: list[tuple[str | None, Length]]


def read_trace(path: Path) -> tuple[list[Observation], bool]:
    """The observations, and whether some of their lengths had to be assumed."""
    observations = []
    for line, record in _records(path):
        try:
            observations += [seen for seen in _observations(record) if seen.rewards]
        except ValidationError as error:
            cause = describe_faults(field_faults(error.errors())[:1])
            raise VigorError(
                f'{path}, line {line}: {cause}. A trace has rows such as {{"id": "p1", '
                '"rewards": [0, 1], "lengths": [812, 640]}'
            ) from None
    if not observations:
        raise VigorError(f"{path} holds no rewards")
    random = np.random.default_rng(0)
    middle = np.log(ASSUMED_LENGTH) - _LENGTH_SIGMA**2 / 2
    filled = [
        seen
        if seen.lengths
        else seen._replace(
            lengths=random.lognormal(middle, _LENGTH_SIGMA, len(seen.rewards)).tolist()
        )
        for seen in observations
    ]
    return filled, not all(seen.lengths for seen in observations)


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """JSON Lines, or one JSON document. A last line that a kill cut short is left out."""
    try:
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise VigorError(f"{path} is over {MAX_TRACE_BYTES >> 20} MB; give its last lines only")
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise VigorError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise VigorError(f"{path} is not a text file") from None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        yield from _lines(path, text.split("\n"))
    else:
        yield from ((1, row) for row in (document if isinstance(document, list) else [document]))


def _lines(path: Path, lines: list[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError):
            if number < len(lines) or number == 1:
                raise VigorError(f"{path}, line {number}: not JSON") from None


def _observations(record: Any) -> list[Observation]:
    keys = record.keys() if isinstance(record, dict) else {"id"}
    if "prompts" in keys:
        step = _StepRecord.model_validate(record)
        return [prompt.at(step.step) for prompt in step.prompts]
    if "all_answers" in keys:
        row = _AnswersRecord.model_validate(record)
        rewards = [float(answer == row.gold_answer) for answer, _ in row.all_answers]
        return [Observation(row.problem_num, 0, rewards, [n for _, n in row.all_answers])]
    if "id" in keys or "rewards" in keys:
        prompt = _PromptRecord.model_validate(record)
        return [prompt.at(prompt.step)]
    return [
        Observation(prompt_id, visit, _rewards_with(rate), [])
        for prompt_id, rates in _PASS_RATES.validate_python(record).items()
        for visit, rate in enumerate(rates)
    ]


def _rewards_with(pass_rate: float) -> list[float]:
    correct = round(pass_rate * _ROLLOUTS_BEHIND_A_PASS_RATE)
    return [1.0] * correct + [0.0] * (_ROLLOUTS_BEHIND_A_PASS_RATE - correct)
