"""Turns the body of a submission into what the journal stores.

This runs in a thread, and parses one prompt at a time: one call on the whole of a large body
would hold the interpreter's lock for seconds.
"""

import hashlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError

from vigor_allocator.api.bodies import invalid, validated
from vigor_allocator.journal import records
from vigor_allocator.journal.records import Header, StoredAgent, StoredPrompt, StoredTask
from vigor_allocator.journal.sizing import best_case, worst_case
from vigor_allocator.journal.store import NewBatch
from vigor_core import Rules
from vigor_proto import AgentRef, Batch, CodeTask, CustomTask, Prompt
from vigor_proto.batches import BatchSettings, require_distinct
from vigor_proto.errors import FieldFault, describe_faults, field_faults
from vigor_proto.limits import MAX_PROMPTS
from vigor_proto.tasks import StoredTests, single_tasks, with_stored_tests
from vigor_service.guards import parse_json

_STAND_IN = {"id": "-", "text": "", "task": {"type": "external"}}
_LARGEST_RESERVATION = 1 / 8
"""The share of the journal that one batch may reserve. Few come near their worst case."""


@dataclass(frozen=True)
class ParsedBatch:
    batch: NewBatch
    test_sets: dict[str, bytes]
    """The large test sets that came inline. The stored batch names them by their hash."""
    needs_verifier: bool
    least_size: int
    """Bytes that the batch will take, however short its rollouts are."""


def read_submission(body: bytes, journal_bytes: int) -> ParsedBatch:
    first, prompts = _split(body)
    rules = Rules.of(first)
    given = {name: getattr(first, name) for name in BatchSettings.model_fields}
    settings = BatchSettings.model_validate(given | rules.resolved())
    contents = _Contents(settings)
    batch_id = first.id or uuid.uuid4().hex
    if not first.is_seeded:
        settings.seed = _seed_of(batch_id)
    settings_json = settings.model_dump_json().encode()
    for prompt in prompts:
        contents.add(*prompt)
    try:
        require_distinct(contents.ids)
    except ValueError as error:
        raise invalid([FieldFault(field="", cause=str(error))]) from None
    worst = worst_case(settings, len(contents.ids))
    batch = NewBatch(
        id=batch_id,
        attempt=uuid.uuid4().hex,
        digest=contents.digest.hexdigest(),
        header=records.encode(Header(settings_json, len(contents.ids), time.time())),
        blobs=contents.blobs,
        test_sets=sorted(contents.named_test_sets),
        reserved=min(worst, int(journal_bytes * _LARGEST_RESERVATION)),
    )
    size = sum(map(len, [*contents.blobs.values(), *contents.inline_test_sets.values()]))
    if size + worst > journal_bytes:
        size += best_case(settings, len(contents.ids))
    return ParsedBatch(batch, contents.inline_test_sets, contents.needs_verifier, size)


def _seed_of(batch_id: str) -> int:
    """A resubmitted batch gets the same seed. It has 48 bits, which any JSON parser keeps."""
    return int.from_bytes(hashlib.sha256(batch_id.encode()).digest()[:6])


def _split(body: bytes) -> tuple[Batch, Iterator[tuple[Prompt, str | None]]]:
    """The batch with a stand-in for its prompts, and each prompt with its task's flaw."""
    try:
        fields = msgspec.json.decode(
            body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, msgspec.Raw]
        )
        prompts = msgspec.json.decode(fields["prompts"], type=list[msgspec.Raw])
    except (ValueError, KeyError, RecursionError):
        batch = validated(Batch, parse_json(body))
        return batch, ((prompt, None) for prompt in batch.prompts)
    if len(prompts) > MAX_PROMPTS:
        cause = f"{len(prompts)} prompts are over the limit of {MAX_PROMPTS}"
        raise invalid([FieldFault(field="prompts", cause=cause)])
    head = msgspec.json.encode({**fields, "prompts": [_STAND_IN] if prompts else []})
    return validated(Batch, parse_json(head)), (
        # Two levels down, as in the body, for the limit on nesting.
        _prompt(parse_json(b"[[%b]]" % prompt)[0][0], f"prompts.{position}")
        for position, prompt in enumerate(prompts)
    )


def _prompt(value: Any, field: str) -> tuple[Prompt, str | None]:
    """A malformed task costs only its prompt. Any other fault is the request's."""
    try:
        return Prompt.model_validate(value), None
    except ValidationError as error:
        faults = field_faults(error.errors(include_input=False))
    if not (isinstance(value, dict) and isinstance(value.get("task"), dict)):
        return validated(Prompt, value, field), None
    prompt = validated(Prompt, value | {"task": _STAND_IN["task"]}, field)
    return prompt, f"malformed task: {describe_faults(faults)}"


class _Contents:
    def __init__(self, settings: BatchSettings) -> None:
        self.digest = hashlib.sha256(_canonical_json(settings))
        self.ids: list[str] = []
        self.blobs: dict[str, bytes] = {}
        self.inline_test_sets: dict[str, bytes] = {}
        self.named_test_sets: set[str] = set()
        self.needs_verifier = False

    def add(self, prompt: Prompt, task_flaw: str | None) -> None:
        prompt.task = with_stored_tests(prompt.task, self.inline_test_sets)
        for task in single_tasks(prompt.task):
            if isinstance(task, CodeTask) and isinstance(task.tests, StoredTests):
                self.named_test_sets.add(task.tests.sha256)
            # A function is given the messages, though the parts beside it need them rendered.
            if task is not prompt.task and isinstance(task, CustomTask) and prompt.messages:
                task.prompt = task.prompt or [message.model_dump() for message in prompt.messages]
        self.digest.update(_canonical_json(prompt) + (task_flaw or "").encode())
        position, (tokens, flaw) = len(self.ids), _packed(prompt.token_ids)
        self.ids.append(prompt.id)
        self.needs_verifier |= prompt.task.type not in ("external", "episode")
        echo = StoredPrompt(prompt.id, msgspec.json.encode(prompt.metadata), tokens)
        self.blobs[records.prompt_blob(position)] = records.encode(echo)
        self.blobs[records.task_blob(position)] = records.encode(_task(prompt, task_flaw or flaw))


def _canonical_json(model: BaseModel) -> bytes:
    """JSON that depends neither on the order of keys, nor on whether defaults are spelt out."""
    return msgspec.json.encode(model.model_dump(exclude_defaults=True), order="sorted")


def _packed(token_ids: list[int] | None) -> tuple[bytes | None, str | None]:
    if token_ids is None:
        return None, None
    try:
        return records.pack_tokens(token_ids), None
    except OverflowError:
        return None, "a token id is outside the vocabulary: it does not fit in 32 bits"


def _task(prompt: Prompt, flaw: str | None) -> StoredTask:
    fields = prompt.model_dump(include={"task", "messages"}, exclude_unset=True)
    return StoredTask(
        task=msgspec.json.encode(fields["task"]),
        type=prompt.task.type,
        source=msgspec.json.encode(fields.get("messages") if prompt.text is None else prompt.text),
        prior=(prompt.prior.mean_reward, prompt.prior.rollouts) if prompt.prior else None,
        temperature=prompt.temperature,
        flaw=flaw,
        agent=None if prompt.agent is None else _agent(prompt.agent),
    )


def _agent(agent: AgentRef) -> StoredAgent:
    return StoredAgent(agent.name, msgspec.json.encode(agent.data), agent.side_effects)
