"""The little that the allocator needs to know of a task, which it otherwise passes through."""

from typing import NamedTuple

import msgspec

from vigor_allocator.journal.records import StoredTask
from vigor_proto.rewards import CORRECT

_NULL = msgspec.Raw(b"null")
_AGENT = "the agent"
_DECIDERS = {
    "external": "the caller",
    "episode": _AGENT,
    "judge": "the judge",
    "parts": "the sum of the parts",
}


class _Fields(msgspec.Struct):
    type: str
    name: str = ""
    prompt: msgspec.Raw = _NULL
    second_opinion: bool = False
    parts: "dict[str, _Part]" = {}


class _Part(msgspec.Struct):
    task: _Fields


class TaskTraits(NamedTuple):
    functions: tuple[str, ...]
    """The names of the reward functions that it calls."""
    asks_judge: bool
    counts_tokens: bool
    decided_by: str | None
    """What says whether a rollout is correct, in words. None if only a built-in grader can."""
    needs_decoding: bool
    """The verifier needs the prompt's tokens as text."""
    needs_agents_reward: bool


def traits_of(task: StoredTask) -> TaskTraits:
    whole = msgspec.json.decode(task.task, type=_Fields)
    singles = [part.task for part in whole.parts.values()] or [whole]
    decider = _decider(whole.parts[CORRECT].task if CORRECT in whole.parts else whole)
    if task.agent and decider != _AGENT:
        # A reward that an agent returns takes the place of the task's own.
        decider = f"{_AGENT} or {decider or 'the task'}"
    return TaskTraits(
        functions=tuple(sorted({each.name for each in singles if each.type == "custom"})),
        asks_judge=any(each.type == "judge" or each.second_opinion for each in singles),
        counts_tokens=any(each.type in ("custom", "length") for each in singles),
        decided_by=decider,
        needs_decoding=any(_needs_decoding(each, task.source) for each in singles),
        needs_agents_reward=any(each.type == "episode" for each in singles),
    )


def _decider(task: _Fields) -> str | None:
    return f"the function {task.name}" if task.type == "custom" else _DECIDERS.get(task.type)


def _needs_decoding(task: _Fields, source: bytes) -> bool:
    if task.type == "custom":
        # A reward function gets its task's own prompt, or else the batch's text or messages.
        return source == b"null" and task.prompt == _NULL
    if task.type == "judge":
        return source == b"null"
    return task.type != "external" and not source.startswith(b'"')
