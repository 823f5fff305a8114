"""Drives a strategy over one batch, on rewards that arrive in any order and with gaps.

What the planner asks for and closes depends only on which slots have which results, never on when
they were recorded. So any replica reaches the same plan from the journal.

    while not planner.done:
        progress = planner.advance()    # the slots to start, and the groups that are final
        planner.guess(...)              # optional: the slots that later rounds will likely need
        planner.record(...)             # each reward, as it arrives

A shaped reward comes with its correctness (`vigor_proto.rewards.correctness_of`). The strategy and
look-ahead see only that, as if it were the reward. The shaped reward is used for the advantages.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vigor_core.arrays import Bools, Floats, Ints, ranges
from vigor_core.lookahead import Draw, Lookahead
from vigor_core.plan_state import CLOSING, OPEN, OUTCOMES, PlanState
from vigor_core.rules import Rules
from vigor_core.table import FAILED, RewardTable
from vigor_proto.batches import Prior
from vigor_proto.errors import VigorError
from vigor_proto.stream import Outcome

_FIRST_WIDTH = 32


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
    correctness: list[float]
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


class Simulated(NamedTuple):
    """How a prompt ends in `Planner.simulate`."""

    outcome: Outcome
    correctness: list[float]
    """Without those of an audit."""
    rollouts: int
    """With those of an audit."""


class Planner:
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
        self._state = PlanState(rules, seed, step, ids, priors or [None] * len(ids))
        self._table = RewardTable(len(ids), min(self._state.cost.largest_group, _FIRST_WIDTH))
        self._shaped: defaultdict[int, dict[int, float]] = defaultdict(dict)
        """By prompt and slot: the rewards that differ from the correctness in the table."""
        self._stalled: defaultdict[int, set[int]] = defaultdict(set)
        self._rounds: list[list[int]] = [[] for _ in ids]
        """For each prompt: the round that asked for each of its slots."""
        self._missing: dict[int, int] = {}
        """For each prompt that waits for rewards: how many."""
        self._ready = set(range(len(ids)))
        """The prompts that wait for nothing, and are to be closed or decided on."""
        self._failed = set(unservable)
        self._in_step = not rules.strategy.independent
        """Whether the next decision waits for every open prompt."""
        self._positions = {} if self._in_step else {prompt: prompt for prompt in self._ready}
        self._unclosed = len(ids)
        self._lookahead = Lookahead(len(ids), rules.success_threshold)
        self._guessed: Ints = np.zeros(len(ids), np.int64)

    @property
    def done(self) -> bool:
        return self._unclosed == 0

    def size(self, prompt: int) -> int:
        """How many of the prompt's slots the plan has asked for so far."""
        return len(self._rounds[prompt])

    def record(
        self,
        prompt: int,
        index: int,
        reward: float | None,
        correctness: float | None = None,
        *,
        has_stalled: bool = False,
    ) -> None:
        """Note a result, whether or not the plan has asked for it. A slot's first result stands.

        None means that the slot can have no reward. Its prompt fails in the round that needs it.
        `correctness` defaults to the reward. A slot that `has_stalled` ends with the lowest reward
        of its group, so that running out the clock never beats losing.
        """
        if reward is None:
            correctness = FAILED
        else:
            correctness = reward if correctness is None else correctness
            for value in (reward, correctness):
                if not math.isfinite(value):
                    raise VigorError(f"a reward must be a finite number, not {value}")
        if not self._table.put(prompt, index, correctness):
            return
        if has_stalled:
            self._stalled[prompt].add(index)
        if reward is not None:
            self._lookahead.record(prompt, correctness)
            if reward != correctness:
                self._shaped[prompt][index] = reward
        if prompt not in self._missing or index >= self.size(prompt):
            return
        self._missing[prompt] -= 1
        if reward is None:
            self._failed.add(prompt)
        if reward is None or not self._missing[prompt]:
            del self._missing[prompt]
            self._ready.add(prompt)

    def record_length(self, prompt: int, tokens: int) -> None:
        """Optional: a rollout's length, which only look-ahead uses."""
        self._lookahead.record_length(prompt, tokens)

    def advance(self) -> Progress:
        """Make every decision that is now certain. It costs next to nothing if there is none."""
        progress = Progress()
        while self._ready and not (self._in_step and self._missing):
            prompts = self._take_ready(progress)
            rounds = self._state.round[prompts]
            for finished in sorted(set(rounds.tolist())):
                self._decide(prompts[rounds == finished], progress)
        return progress

    def guess(self, running: int, *, hedge: bool, hurry: bool = False) -> dict[int, int]:
        """Look-ahead: how many slots a prompt will likely end with, for each whose guess changed.

        It guesses again only once enough rewards have come, relative to the `running` slots.
        `hedge` adds a few doubtful slots, which pays only for a caller that can cancel them.
        `hurry` adds more, for a batch whose engines have nothing else to do.
        """
        state = self._state
        is_due = self._lookahead.is_due(running, hurry=hurry)
        if not is_due or state.size.sum() >= state.cost.rollouts:
            return {}
        sizes = self._lookahead.likely_sizes(self.forecast, hedge=hedge, hurry=hurry)
        changed, self._guessed = np.flatnonzero(sizes != self._guessed), sizes
        return dict(zip(changed.tolist(), sizes[changed].tolist(), strict=True))

    def forecast(self, draw: Draw) -> Ints:
        """Each prompt's final number of slots, if `draw` gave the rewards that are not known."""
        return self._run_to_end(draw)[0].size

    def simulate(self, draw: Draw) -> list[Simulated]:
        """How each prompt would end, if `draw` gave the rewards that are not known."""
        state, table = self._run_to_end(draw)
        last_round = np.flatnonzero(state.status == CLOSING)
        _fill(table, last_round, state.size[last_round], draw)
        ends = zip(state.status.tolist(), state.size.tolist(), state.audited.tolist(), strict=True)
        return [
            Simulated(OUTCOMES[status], table.row(prompt, size - audited).tolist(), size)
            for prompt, (status, size, audited) in enumerate(ends)
        ]

    def _run_to_end(self, draw: Draw) -> tuple[PlanState, RewardTable]:
        """Makes every remaining decision on copies, a whole round at a time."""
        state, table = self._state.copy(), self._table.copy()
        state.fail(np.array(list(self._failed), np.int64))
        while len(prompts := np.flatnonzero(state.status == OPEN)):
            prompts = prompts[state.round[prompts] == state.round[prompts].min()]
            sizes = state.size[prompts]
            rewards = _fill(table, prompts, sizes, draw)
            if (failed := rewards == FAILED).any():
                state.fail(np.unique(prompts.repeat(sizes)[failed]))
            else:
                state.decide(prompts, rewards)
        return state, table

    def _take_ready(self, progress: Progress) -> Ints:
        """Close what has failed or ended its last round. The rest await a decision."""
        state = self._state
        ready: Ints = np.array(sorted(self._ready))
        self._ready = set()
        if self._failed:
            state.fail(np.array(list(self._failed)))
            self._failed = set()
        undecided: Bools = state.status[ready] == OPEN
        for prompt in ready[~undecided].tolist():
            self._close(prompt, progress)
        return ready[undecided]

    def _decide(self, prompts: Ints, progress: Progress) -> None:
        state, table = self._state, self._table
        cells = table.locate(prompts, state.size[prompts])
        more = state.decide(prompts, table.cells[cells])
        table.locate(prompts, state.size[prompts])
        number = int(state.round[prompts[0]])
        statuses = state.status[prompts].tolist()
        for prompt, added, status in zip(prompts.tolist(), more.tolist(), statuses, strict=True):
            if status in (OPEN, CLOSING):
                self._ask(prompt, added, number, progress)
            else:
                self._close(prompt, progress)
        for prompt in prompts[state.status[prompts] == CLOSING].tolist():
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
        outcome = OUTCOMES[int(self._state.status[prompt])]
        rounds = [] if outcome == "error" else self._rounds[prompt]
        correctness = self._table.row(prompt, len(rounds)).tolist()
        shaped = self._shaped.pop(prompt, {})
        rewards = [shaped.get(index, value) for index, value in enumerate(correctness)]
        if stalled := self._stalled.pop(prompt, None):
            rewards = [min(rewards) if i in stalled else value for i, value in enumerate(rewards)]
        audited = int(self._state.audited[prompt]) if outcome == "kept" else 0
        own = len(rounds) - audited
        advantages, train = (
            self._rules.finish(rewards[:own], correctness[:own]) if outcome == "kept" else ([], [])
        )
        untrained = len(rounds) - len(train)
        group = ClosedGroup(
            prompt,
            self._positions.setdefault(prompt, len(self._positions)),
            outcome,
            rewards,
            correctness,
            rounds,
            advantages=advantages + [0.0] * untrained,
            train=train + [False] * untrained,
            audit=[False] * own + [True] * audited,
        )
        progress.closed.append(group)
        self._unclosed -= 1


def _fill(table: RewardTable, prompts: Ints, sizes: Ints, draw: Draw) -> Floats:
    """Draws the unknown rewards among each prompt's first `sizes` slots, and returns them all."""
    cells = table.locate(prompts, sizes)
    rewards = table.cells[cells]
    if (unknown := np.isnan(rewards)).any():
        indices = ranges(np.zeros_like(sizes), sizes)
        rewards[unknown] = draw(prompts.repeat(sizes)[unknown], indices[unknown])
        table.cells[cells] = rewards
    return rewards
