"""Runs a strategy on rewards that arrive in any order, with gaps.

What a replay asks for and closes depends only on which slots have which results, never on when
they were recorded. So any replica reaches the same plan from the journal.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vigor_core.arrays import Bools, Floats, Ints, spans
from vigor_core.board import CLOSING, OPEN, OUTCOMES, Board
from vigor_core.rules import Rules
from vigor_core.table import FAILED, RewardTable
from vigor_proto.batches import Prior
from vigor_proto.errors import VigorError
from vigor_proto.stream import Outcome

_FIRST_WIDTH = 32

Draw = Callable[[Ints, Ints], Floats]
"""Gives a reward for each slot, from the slots' prompts and indices."""


class Slot(NamedTuple):
    prompt: int
    """The prompt's index in the request."""
    number: int
    """The rollout's index in its group."""
    round: int
    """Counted from 1."""


@dataclass(frozen=True)
class ClosedGroup:
    """A final group. Each list has an entry for each of its slots, from 0."""

    prompt: int
    position: int
    """From 0: its place among the batch's groups, in an order that timing cannot change."""
    outcome: Outcome
    rewards: list[float]
    rounds: list[int]
    advantages: list[float]
    train: list[bool]
    audit: list[bool]


@dataclass
class Progress:
    """What is new since the last `advance`."""

    needed: list[Slot] = field(default_factory=list)
    """Slots that the plan needs and that have no result yet. Each is reported once."""
    closed: list[ClosedGroup] = field(default_factory=list)


class Replay:
    """One batch's plan. Prompts are named by their index in `ids`.

    `unservable` prompts are known to be faulty from the start, and take no part in any round.
    """

    def __init__(
        self,
        rules: Rules,
        ids: Sequence[str],
        priors: Sequence[Prior | None] | None = None,
        *,
        seed: int = 0,
        step: int = 0,
        unservable: Iterable[int] = (),
    ) -> None:
        self._rules = rules
        self._board = Board(rules, seed, step, ids, priors or [None] * len(ids))
        self._table = RewardTable(len(ids), min(self._board.cost.largest_group, _FIRST_WIDTH))
        self._rounds: list[list[int]] = [[] for _ in ids]
        self._missing: dict[int, int] = {}
        self._ready = set(range(len(ids)))
        self._failed = set(unservable)
        self._in_step = not rules.strategy.independent
        """Whether the next decision waits for every open prompt."""
        self._positions = {} if self._in_step else {prompt: prompt for prompt in self._ready}
        self._unclosed = len(ids)

    @property
    def done(self) -> bool:
        return self._unclosed == 0

    @property
    def sizes(self) -> Ints:
        """How many slots of each prompt the plan has asked for so far."""
        return self._board.size.copy()

    def record(self, prompt: int, index: int, reward: float) -> None:
        """Note a reward, whether or not the plan has asked for it. A slot's first result stands."""
        if not math.isfinite(reward):
            raise VigorError(f"a reward must be a finite number, not {reward}")
        if self._table.put(prompt, index, reward) and self._awaits(prompt, index):
            self._missing[prompt] -= 1
            if not self._missing[prompt]:
                del self._missing[prompt]
                self._ready.add(prompt)

    def fail(self, prompt: int, index: int = 0) -> None:
        """Note a slot that can have no reward. Its prompt leaves in the round that needs it."""
        if self._table.put(prompt, index, FAILED) and self._awaits(prompt, index):
            del self._missing[prompt]
            self._failed.add(prompt)
            self._ready.add(prompt)

    def advance(self) -> Progress:
        """Play every decision that is now certain. It costs next to nothing if there is none."""
        progress = Progress()
        while self._ready and not (self._in_step and self._missing):
            prompts = self._take_ready(progress)
            rounds = self._board.round[prompts]
            for finished in sorted(set(rounds.tolist())):
                self._play(prompts[rounds == finished], progress)
        return progress

    def forecast(self, draw: Draw) -> Ints:
        """Each prompt's final number of slots, if `draw` gave the rewards that are not known.

        It resumes from the last certain round, draws no slot twice, and changes nothing.
        """
        board, table = self._board.copy(), self._table.copy()
        board.fail(np.array(list(self._failed), np.int64))
        while len(prompts := np.flatnonzero(board.status == OPEN)):
            prompts = prompts[board.round[prompts] == board.round[prompts].min()]
            sizes = board.size[prompts]
            cells = table.locate(prompts, sizes)
            rewards, owners = table.cells[cells], prompts.repeat(sizes)
            if (failed := rewards == FAILED).any():
                board.fail(np.unique(owners[failed]))
                continue
            if (unknown := np.isnan(rewards)).any():
                indices = spans(np.zeros_like(sizes), sizes)
                rewards[unknown] = draw(owners[unknown], indices[unknown])
                table.cells[cells] = rewards
            board.decide(prompts, rewards)
        return board.size

    def _awaits(self, prompt: int, index: int) -> bool:
        return prompt in self._missing and index < len(self._rounds[prompt])

    def _take_ready(self, progress: Progress) -> Ints:
        """Close what has failed or ended its last round. The rest await a decision."""
        board = self._board
        ready: Ints = np.array(sorted(self._ready))
        self._ready = set()
        if self._failed:
            board.fail(np.array(list(self._failed)))
            self._failed = set()
        undecided: Bools = board.status[ready] == OPEN
        for prompt in ready[~undecided].tolist():
            self._close(prompt, progress)
        return ready[undecided]

    def _play(self, prompts: Ints, progress: Progress) -> None:
        board, table = self._board, self._table
        cells = table.locate(prompts, board.size[prompts])
        more = board.decide(prompts, table.cells[cells])
        table.locate(prompts, board.size[prompts])
        number = int(board.round[prompts[0]])
        statuses = board.status[prompts].tolist()
        for prompt, added, status in zip(prompts.tolist(), more.tolist(), statuses, strict=True):
            if status in (OPEN, CLOSING):
                self._ask(prompt, added, number, progress)
            else:
                self._close(prompt, progress)
        for prompt in prompts[board.status[prompts] == CLOSING].tolist():
            self._positions.setdefault(prompt, len(self._positions))
            self._in_step = False

    def _ask(self, prompt: int, added: int, round_number: int, progress: Progress) -> None:
        first = len(self._rounds[prompt])
        self._rounds[prompt] += [round_number] * added
        results = self._table.row(prompt, first + added)[first:].tolist()
        missing = [index for index, result in enumerate(results, first) if math.isnan(result)]
        if FAILED in results:
            self._failed.add(prompt)
            self._ready.add(prompt)
        elif missing:
            self._missing[prompt] = len(missing)
            progress.needed += [Slot(prompt, index, round_number) for index in missing]
        else:
            self._ready.add(prompt)

    def _close(self, prompt: int, progress: Progress) -> None:
        outcome = OUTCOMES[int(self._board.status[prompt])]
        rounds = [] if outcome == "error" else self._rounds[prompt]
        rewards = self._table.row(prompt, len(rounds)).tolist()
        audited = int(self._board.audited[prompt]) if outcome == "kept" else 0
        own = len(rounds) - audited
        advantages, train = self._rules.finish(rewards[:own]) if outcome == "kept" else ([], [])
        untrained = len(rounds) - len(train)
        group = ClosedGroup(
            prompt,
            self._positions.setdefault(prompt, len(self._positions)),
            outcome,
            rewards,
            rounds,
            advantages=advantages + [0.0] * untrained,
            train=train + [False] * untrained,
            audit=[False] * own + [True] * audited,
        )
        progress.closed.append(group)
        self._unclosed -= 1
