"""From `history.jsonl`: where each step's rollouts went, and the prompts that were never solved."""

import contextlib
import heapq
from typing import Any, NamedTuple

from vigor_core import is_mixed
from vigor_trainer.report.groups import group_for_page
from vigor_trainer.report.page import Encoded, encoded
from vigor_trainer.store.folder import RunFolder
from vigor_trainer.store.step_log import Line

MOST_FAILING = 200
_CHARACTERS = 3000


class _Tries(NamedTuple):
    steps: int = 0
    rollouts: int = 0


class _Failure(NamedTuple):
    agreeing: int
    offset: int
    """Of the prompt's newest line in `failures.jsonl`."""


class PromptHistory:
    """Its memory grows with the prompts that have been tried, and not with the steps."""

    def __init__(self, folder: RunFolder, success_threshold: float) -> None:
        self._folder, self._threshold = folder, success_threshold
        self._step = self._history_read = self._failures_read = 0
        self._solved: set[str] = set()
        self._unsolved: dict[str, _Tries] = {}
        self._failures: dict[str, _Failure] = {}
        self.outcomes: dict[int, dict[str, int]] = {}
        """By step: its rollouts by the kind of their group. The reader removes what it has used."""

    def read_through(self, step: int) -> None:
        lines = self._folder.history.read_from(self._history_read)
        while self._step < step and (found := next(lines, None)):
            line, self._history_read = found
            self._step = line["step"]
            with contextlib.suppress(KeyError, TypeError):  # A line that somebody has edited.
                self.outcomes[self._step] = self._add(line["prompts"])

    def for_page(self, most_bytes: int) -> dict[str, Any]:
        self._read_failures()
        listed: list[Encoded] = []
        for name in heapq.nlargest(MOST_FAILING, self._unsolved, key=self._rank):
            entry = encoded(self._entry(name))
            if (most_bytes := most_bytes - len(entry)) < 0:
                break
            listed.append(entry)
        return {
            "tried": len(self._solved) + len(self._unsolved),
            "unsolved": len(self._unsolved),
            "listed": listed,
        }

    def _add(self, prompts: list[Line]) -> dict[str, int]:
        outcomes = {"mixed": 0, "all_right": 0, "all_wrong": 0}
        for prompt in prompts:
            name, rewards = prompt["id"], prompt["rewards"]
            if not rewards:
                continue
            is_solved = max(prompt.get("correctness") or rewards) >= self._threshold
            flat = "all_right" if is_solved else "all_wrong"
            outcomes["mixed" if is_mixed(rewards) else flat] += len(rewards)
            if name in self._solved:
                continue
            if is_solved:
                self._solved.add(name)
                self._unsolved.pop(name, None)
                self._failures.pop(name, None)
            else:
                before = self._unsolved.get(name, _Tries())
                self._unsolved[name] = _Tries(before.steps + 1, before.rollouts + len(rewards))
        return outcomes

    def _read_failures(self) -> None:
        for line, end in self._folder.failures.read_from(self._failures_read):
            if line["step"] > self._step:
                break
            name, agreeing = str(line.get("prompt_id")), line.get("agreeing")
            if name in self._unsolved and isinstance(agreeing, int):
                self._failures[name] = _Failure(agreeing, self._failures_read)
            self._failures_read = end

    def _rank(self, name: str) -> tuple[int, int, int]:
        tries, failure = self._unsolved[name], self._failures.get(name)
        return tries.steps, failure.agreeing if failure else -1, tries.rollouts

    def _entry(self, name: str) -> dict[str, Any]:
        entry = {"id": name, **self._unsolved[name]._asdict()}
        if failure := self._failures.get(name):
            line, _ = next(self._folder.failures.read_from(failure.offset))
            entry |= {"agreeing": failure.agreeing, "group": group_for_page([line], _CHARACTERS)}
        return entry
