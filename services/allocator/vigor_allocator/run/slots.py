"""One coroutine for each slot, from its start to its reward."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from vigor_allocator.concurrency import stop, task_group
from vigor_allocator.grading.calls import Completion
from vigor_allocator.grading.grader import Grader
from vigor_allocator.journal.records import Fault, Score
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.pool.types import Priority, PromptError
from vigor_allocator.run.producer import Producer
from vigor_allocator.run.writer import Writer
from vigor_core import Slot
from vigor_proto.rollout import Trajectory


class _LiveSlot(NamedTuple):
    task: asyncio.Task[None]
    priority: Priority


class Slots:
    """A batch's slots that have been started and have no result yet."""

    def __init__(
        self,
        prompts: Sequence[PromptState],
        producer_of: Callable[[PromptState], Producer],
        grader: Grader,
        writer: Writer,
    ) -> None:
        self.has_results = asyncio.Event()
        self._prompts = prompts
        self._producer_of = producer_of
        self._grader = grader
        self._writer = writer
        self._live: dict[tuple[int, int], _LiveSlot] = {}
        self._ends = [0] * len(prompts)
        """For each prompt: one past the last slot that was ever started."""
        self._results: list[Score | Fault] = []

    async def _run(
        self, prompt: PromptState, index: int, priority: Priority, trajectory: Trajectory | None
    ) -> None:
        """A slot's life. It has a `trajectory` already if an earlier owner journalled one."""
        try:
            if trajectory is None:
                trajectory = await self._producer_of(prompt).produce(prompt, index, priority)
            completion = Completion.of(prompt, index, trajectory)
            if index not in prompt.generated:
                asks_caller = self._grader.asks_caller(completion)
                self._writer.generated(prompt, index, trajectory, asks_caller=asks_caller)
            del trajectory  # The journal has its tokens, and grading may take minutes.
            result = await self._grader.grade(completion, priority)
        except PromptError as error:
            result = Fault(prompt.number, index, str(error))
        self._writer.graded(prompt, result)
        del self._live[prompt.number, index]
        self._results.append(result)
        self.has_results.set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Slots start inside this block and end with it. An error in one ends the block."""
        async with task_group() as self._tasks:
            try:
                yield
            finally:
                await stop(slot.task for slot in self._live.values())

    def __len__(self) -> int:
        return len(self._live)

    def take_results(self) -> list[Score | Fault]:
        self.has_results.clear()
        results, self._results = self._results, []
        return results

    def need(self, slots: Iterable[Slot]) -> None:
        """Starts slots that the plan needs, or promotes those that are running as guesses."""
        for number, index, _ in slots:
            self._start(self._prompts[number], index)
            if live := self._live.get((number, index)):
                live.priority.promote()

    def guess(self, prompt: PromptState, needed: int, size: int) -> None:
        """The plan needs the prompt's first `needed` slots, and will likely end with `size`."""
        for index, live in self._live_from(prompt, max(needed, size)):
            # A guess that has reached an engine runs on until its prompt closes. Drawing it again
            # later would favour short rollouts, on an engine that ignores seeds.
            if not live.priority.started:
                self._live.pop((prompt.number, index)).task.cancel()
        for index in range(needed, size):
            self._start(prompt, index)

    def resume(self, prompt: PromptState, index: int, trajectory: Trajectory) -> None:
        """Takes on a rollout that an earlier owner journalled without its reward."""
        self._spawn(prompt, index, Priority(started=True), trajectory)

    def close(self, prompt: PromptState, needed: int) -> int:
        """Ends all work on a prompt. Returns how many of its slots were guessed in vain."""
        begun = set(prompt.generated)
        for index, live in self._live_from(prompt, 0):
            self._live.pop((prompt.number, index)).task.cancel()
            if live.priority.started:
                begun.add(index)
        self._grader.forget(prompt)
        return sum(index >= needed for index in begun)

    def _start(self, prompt: PromptState, index: int) -> None:
        if not (prompt.closed or index in prompt.results or (prompt.number, index) in self._live):
            self._spawn(prompt, index, Priority(), None)

    def _spawn(
        self, prompt: PromptState, index: int, priority: Priority, trajectory: Trajectory | None
    ) -> None:
        self._grader.prepare(prompt)
        task = self._tasks.create_task(self._run(prompt, index, priority, trajectory))
        self._live[prompt.number, index] = _LiveSlot(task, priority)
        self._ends[prompt.number] = max(self._ends[prompt.number], index + 1)

    def _live_from(self, prompt: PromptState, first: int) -> list[tuple[int, _LiveSlot]]:
        indices = range(first, self._ends[prompt.number])
        return [(i, live) for i in indices if (live := self._live.get((prompt.number, i)))]
