"""Turns a batch into what is sent: it gets an id, and large test sets travel by their hash."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from vigor_proto import Batch, Prompt, VigorError
from vigor_proto.errors import describe_faults, field_faults
from vigor_proto.tasks import with_stored_tests

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Submission:
    id: str
    batch: Batch
    test_sets: dict[str, bytes]

    def body(self) -> bytes:
        # Sent as their defaults, these two would give every batch the same samples.
        unset = set() if self.batch.is_seeded else {"seed", "step"}
        return self.batch.model_dump_json(exclude=unset).encode()


def validated(model: type[M], value: M | Mapping[str, Any]) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise VigorError(describe_faults(field_faults(error.errors()))) from None


def prepare(given: Batch | Mapping[str, Any], run: str | None) -> Submission:
    """`run` is the client's, for a batch that does not give its own."""
    batch = validated(Batch, given)
    # Without an id, a retry after a lost reply would start a second batch.
    batch_id = batch.id or uuid.uuid4().hex
    test_sets: dict[str, bytes] = {}
    prompts = [_with_stored_tests(prompt, test_sets) for prompt in batch.prompts]
    named = batch.model_copy(update={"id": batch_id, "prompts": prompts, "run": batch.run or run})
    return Submission(batch_id, named, test_sets)


def _with_stored_tests(prompt: Prompt, test_sets: dict[str, bytes]) -> Prompt:
    task = with_stored_tests(prompt.task, test_sets)
    return prompt if task is prompt.task else prompt.model_copy(update={"task": task})
