"""Runs a strategy in a stack's own process. The stack generates and scores each rollout.

These stacks do not go through the allocator, which counts a rollout only once its engine has
confirmed the version of its weights. verl 0.9.1 pins vLLM 0.24, which has no route for that, and
SkyRL 0.3.0 an older one. All three also put their engines to sleep and update them by themselves.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Generic, TypeVar

from pydantic import Field, ValidationError

from vigor_core import ClosedGroup, Planner, Rules, SettingsError, is_mixed
from vigor_core.strategy import Budgeted
from vigor_integrations._support import refuse
from vigor_proto import Method, VigorError
from vigor_proto.base import Strict
from vigor_proto.batches import Allocation
from vigor_proto.errors import field_faults
from vigor_proto.rewards import CORRECT

T = TypeVar("T")
RolledOut = tuple[T, float | None, Mapping[str, Any]]
"""A rollout, its reward or None if it failed, and what else the stack's reward said of it."""
RollOut = Callable[[int, int], Coroutine[Any, Any, RolledOut[T]]]
"""Takes a prompt's place and a rollout's number."""

# Without priors these silently equal `uniform`.
_NEED_HISTORY = ("vip", "knapsack")


class Options(Strict):
    strategy: dict[str, Any] = Field(default_factory=dict)
    success_threshold: float = 1.0
    correct_key: str | None = None
    lookahead: bool = True


@dataclass(frozen=True)
class Allocated(Generic[T]):
    groups: list[list[T]]
    """For each prompt, in order. Empty for one that failed."""
    unused: list[T]
    """Wrong guesses of look-ahead, and the rollouts of failed prompts."""
    metrics: dict[str, float]


class Allocator:
    """Spends `mean_rollouts` for each prompt, so the stack trains on as many rows as before."""

    def __init__(self, options: Mapping[str, Any] | None, mean_rollouts: int) -> None:
        try:
            self._options = Options.model_validate(options or {})
        except ValidationError as error:
            raise SettingsError(*field_faults(error.errors(), "vigor")) from None
        self._mean_rollouts = mean_rollouts

    def require_supported(self, stack: str, prompts: int, causes: Iterable[str]) -> None:
        """`causes` are what is wrong with the stack's own settings."""
        refuse(f"the {stack} adapter", [*causes, *self._faults(prompts)])

    async def run(self, step: int, prompts: int, roll_out: RollOut[T]) -> Allocated[T]:
        """Keeps nothing between steps, so a repeated or resumed step decides as it did before."""
        planner = self._planner(step, prompts)
        slots = _RolloutTasks(roll_out)
        closed: list[ClosedGroup] = []
        try:
            while True:
                progress = planner.advance()
                closed += progress.closed
                if planner.done:
                    break
                slots.start((slot.prompt, slot.number) for slot in progress.needed)
                if self._options.lookahead:
                    sizes = planner.guess(slots.running, hedge=False)
                    slots.start((p, n) for p, size in sizes.items() for n in range(size))
                for prompt, number, reward, extras in await slots.finished():
                    correctness = None if reward is None else self._correctness(extras)
                    planner.record(prompt, number, reward, correctness)
            # Cancelling would not stop the stack's engine, which is about to sleep or load weights.
            while slots.running:
                await slots.finished()
        finally:
            await slots.cancel()
        return _allocated(sorted(closed, key=lambda group: group.prompt), slots.rollouts)

    def _correctness(self, extras: Mapping[str, Any]) -> float | None:
        """None where the reward is to stand for it."""
        key = self._options.correct_key
        if key is None and extras.get(CORRECT) is None:
            return None
        try:
            return float(extras[key or CORRECT])
        except (KeyError, TypeError, ValueError):
            raise VigorError(
                f"vigor.correct_key: a reward has no number under {key or CORRECT!r}, "
                f"but only {dict(extras)!r:.300}"
            ) from None

    def _rules(self, **changes: int) -> Rules:
        strategy = Method(**{"name": "vigor", **self._options.strategy, **changes})
        threshold = self._options.success_threshold
        return Rules.of(Allocation(strategy=strategy, success_threshold=threshold))

    def _planner(self, step: int, prompts: int) -> Planner:
        rules = self._rules(budget=prompts * self._mean_rollouts)
        # Places, since verl's ids are random and would break ties anew after a resume.
        return Planner(rules, [str(place) for place in range(prompts)], step=step)

    def _faults(self, prompts: int) -> Iterator[str]:
        strategy = self._rules().strategy
        if not isinstance(strategy, Budgeted):
            yield f"the strategy {strategy.name} cannot give a fixed number of rows; try vigor"
        elif strategy.name in _NEED_HISTORY:
            yield f"the strategy {strategy.name} needs prompts' history, which `vigor train` keeps"
        elif strategy.budget is not None:
            yield "the strategy must have no budget, since the batch's size sets it"
        elif getattr(strategy, "audit", 0):
            yield "the strategy must have no audit, which needs `vigor train`"
        else:
            planner = self._planner(0, prompts)
            planner.advance()
            if min(map(planner.size, range(prompts))) < 2:
                yield "every prompt needs 2 rollouts or more, since a group of one has no baseline"


class _RolloutTasks(Generic[T]):
    """One step's rollouts, by prompt and number. Each is started once."""

    def __init__(self, roll_out: RollOut[T]) -> None:
        self.rollouts: dict[tuple[int, int], T] = {}
        self._roll_out = roll_out
        self._started: set[tuple[int, int]] = set()
        self._tasks: dict[asyncio.Task[RolledOut[T]], tuple[int, int]] = {}
        self._done: asyncio.Queue[asyncio.Task[RolledOut[T]]] = asyncio.Queue()

    @property
    def running(self) -> int:
        return len(self._tasks)

    def start(self, slots: Iterable[tuple[int, int]]) -> None:
        for slot in slots:
            if slot not in self._started:
                self._started.add(slot)
                task = asyncio.create_task(self._roll_out(*slot))
                task.add_done_callback(self._done.put_nowait)
                self._tasks[task] = slot

    async def finished(self) -> list[tuple[int, int, float | None, Mapping[str, Any]]]:
        """Waits for one at least. Raises what a rollout raised."""
        tasks = [await self._done.get()]
        tasks += [self._done.get_nowait() for _ in range(self._done.qsize())]
        results = []
        for task in tasks:
            slot = self._tasks.pop(task)
            self.rollouts[slot], reward, extras = task.result()
            results.append((*slot, reward, extras))
        return results

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _allocated(closed: list[ClosedGroup], rollouts: dict[tuple[int, int], T]) -> Allocated[T]:
    groups = [
        [rollouts.pop((g.prompt, n)) for n, kept in enumerate(g.train) if kept] for g in closed
    ]
    metrics: dict[str, float] = {"vigor/unused_rollouts": len(rollouts)}
    if scored := [group for group in closed if group.rewards]:
        metrics |= {
            # Later rounds oversample some prompts, so only the first compares with plain GRPO.
            "vigor/reward": fmean(fmean(g.rewards[: g.rounds.count(1)]) for g in scored),
            "vigor/mixed_groups": fmean(is_mixed(group.rewards) for group in scored),
            "vigor/largest_group": max(len(group.rewards) for group in scored),
        }
    return Allocated(groups, list(rollouts.values()), metrics)
