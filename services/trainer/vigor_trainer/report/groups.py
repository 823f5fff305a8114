"""Chooses the groups of `samples.jsonl` that fit in the page. The file may hold gigabytes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vigor_trainer.report.page import Encoded, encoded
from vigor_trainer.sample_log.conversation import messages_in, without_end_tokens
from vigor_trainer.sample_log.shortening import shortened
from vigor_trainer.store.step_log import Line, StepLog

MOST_STEPS = 400
_NEWEST_STEPS = 2
"""Their texts get as much room as those of a run that fits in the page."""
_ROOMY_CHARACTERS = 200_000
_TIGHT_CHARACTERS = 20_000
_FEWEST_STEPS, _FEWEST_GROUPS = 8, 4
"""However large they are, so many steps fit in the page, and so many groups in a step."""
_SMALL_GROUP_BYTES = 50_000
"""A group of this size is not made smaller for the sake of others."""
_BYTES_A_CHARACTER = 6
"""At most, in the page's JSON."""
_GROUP_KEYS = ("step", "prompt_id", "source", "answer", "group_size")
_ROLLOUT_KEYS = (
    *("completion", "reward", "rewards", "correct", "advantage", "answered", "found_answer"),
    *("detail", "finish_reason", "tokens", "round", "train", "end", "shortened"),
)


class _StepGroups(NamedTuple):
    groups: list[Encoded]
    is_cut: bool
    """Whether the step has other groups, which did not fit."""


class SampledGroups:
    def __init__(self, log: StepLog, most_bytes: int) -> None:
        self._log, self._most_bytes = log, most_bytes
        self._cache: dict[tuple[int, int, int], _StepGroups] = {}
        """The groups that the page last had, by the arguments of `_read`."""

    def for_page(self, steps: range) -> dict[str, Any]:
        size = self._log.path.stat().st_size if self._log.path.exists() else 0
        is_small = size <= self._most_bytes or len(steps) <= 2 * _NEWEST_STEPS
        step_bytes = self._most_bytes
        if size > self._most_bytes:
            step_bytes //= min(_FEWEST_STEPS, len(steps) or 1)
        chosen: dict[tuple[int, int, int], _StepGroups] = {}
        room = self._most_bytes
        for rank, step in enumerate(itertools.islice(_by_interest(steps), MOST_STEPS)):
            is_roomy = is_small or rank < _NEWEST_STEPS
            characters = _ROOMY_CHARACTERS if is_roomy else _TIGHT_CHARACTERS
            key = (step, min(characters, step_bytes // _BYTES_A_CHARACTER), step_bytes)
            found = self._cache.get(key) or self._read(*key)
            if (room := room - sum(map(len, found.groups))) < 0:
                break
            chosen[key] = found
        self._cache = chosen
        return {
            "steps": len(steps),
            "steps_shown": len(chosen),
            "steps_cut": sum(found.is_cut for found in chosen.values()),
            "listed": [each for key in sorted(chosen, reverse=True) for each in chosen[key].groups],
        }

    def _read(self, step: int, characters: int, most_bytes: int) -> _StepGroups:
        groups: list[Encoded] = []
        is_cut = False
        share = min(most_bytes, max(_SMALL_GROUP_BYTES, most_bytes // _FEWEST_GROUPS))
        # Release 0.1.0 wrote one rollout of each group, with no `prompt_id`.
        for _, lines in itertools.groupby(
            self._log.of_step(step), lambda line: line.get("prompt_id", object())
        ):
            forms = map(encoded, _ever_smaller(list(lines), characters, share))
            if not (group := next((form for form in forms if len(form) <= share), None)):
                is_cut = True
            elif (most_bytes := most_bytes - len(group)) < 0:
                return _StepGroups(groups, is_cut=True)
            else:
                groups.append(group)
        return _StepGroups(groups, is_cut)


def _ever_smaller(lines: list[Line], characters: int, most_bytes: int) -> Iterator[dict[str, Any]]:
    """A group, then with shorter texts, with fewer rollouts, and with fewer turns.

    Shortening alone is not enough, since thousands of short turns also come to megabytes.
    """
    yield group_for_page(lines, characters)
    characters = min(characters, most_bytes // _BYTES_A_CHARACTER)
    while lines:
        yield (group := group_for_page(lines, characters))
        lines = lines[: len(lines) // 2]
    [rollout] = group["rollouts"]
    turns = rollout.get("turns", [])
    while turns := turns[: len(turns) // 2]:
        yield group | {"rollouts": [rollout | {"turns": turns}], "lacks_turns": True}


def group_for_page(lines: Sequence[Line], characters: int) -> dict[str, Any]:
    """The lines of one group, with what they share said once."""
    prompt = str(lines[0].get("prompt", ""))
    group = _picked(lines[0], _GROUP_KEYS) | {"prompt": prompt, "messages": messages_in(prompt)}
    rollouts = [_picked(line, _ROLLOUT_KEYS) | _turns(line, prompt) for line in lines]
    return shortened(group | {"rollouts": rollouts}, characters)


def _turns(line: Line, prompt: str) -> Line:
    """An episode's turns. A context that is the group's prompt is not repeated."""
    if not isinstance(turns := line.get("turns"), list):
        return {}
    return {
        "turns": [
            _picked(turn, ("parent", "finish_reason"))
            | {"reply": without_end_tokens(str(turn.get("reply", "")))}
            | {"messages": [] if context == prompt else messages_in(context)}
            for turn in turns
            if isinstance(turn, dict) and isinstance(context := turn.get("context"), str)
        ]
    }


def _picked(line: Line, keys: Sequence[str]) -> Line:
    return {key: line[key] for key in keys if line.get(key) is not None}


def _by_interest(steps: range) -> Iterator[int]:
    """The newest steps and the first, then the others ever more densely.

    A multiple of 64 comes before any other multiple of 32, so wherever the list is cut it covers
    the whole run evenly, and it changes little from one step to the next.
    """
    ends = dict.fromkeys([*steps[::-1][:_NEWEST_STEPS], *steps[:1]])
    yield from ends
    for power in reversed(range(steps.stop.bit_length())):
        stride = 2 ** (power + 1)
        first = steps.start + (2**power - steps.start) % stride
        yield from (step for step in reversed(range(first, steps.stop, stride)) if step not in ends)
