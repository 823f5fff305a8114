"""A batch's main loop: start the slots that the strategy asks for, and emit the closed groups."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from vigor_allocator.concurrency import by_weight, in_chunks
from vigor_allocator.journal.records import Fault, Score
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.metrics import BatchMetrics, round_label
from vigor_allocator.run.slots import Slots
from vigor_allocator.run.writer import Writer
from vigor_core import ClosedGroup, Planner, Rules, is_mixed
from vigor_proto.batches import BatchSettings, Prior
from vigor_proto.rewards import correctness_of

T = TypeVar("T")

_MOST_PROMPTS_ON_THE_LOOP = 1024
_AT_ONCE = 256  # Slots to start or close before other tasks get a turn.


class PlanLoop:
    def __init__(
        self, prompts: Sequence[PromptState], slots: Slots, writer: Writer, metrics: BatchMetrics
    ) -> None:
        self._prompts = prompts
        self._slots = slots
        self._writer = writer
        self._metrics = metrics

    async def run(self, settings: BatchSettings, *, look_ahead: bool) -> None:
        """Returns once every group has been given to the writer."""
        slots = self._slots
        journalled = [result for prompt in self._prompts for result in prompt.results.values()]
        planner = await self._compute(lambda: self._planner(settings, journalled))
        while True:
            _record(planner, results := slots.take_results())
            self._record_lengths(planner, results)
            progress = await self._compute(planner.advance)
            async for needed in in_chunks(progress.needed, _AT_ONCE):
                slots.need(needed)
            # A group's own records cost about as much as eight slots.
            async for group in by_weight(progress.closed, lambda g: 8 + len(g.rewards), _AT_ONCE):
                self._close(group, needed=planner.size(group.prompt))
            if planner.done:
                return
            if look_ahead:
                # No batch of the next version can fill the engines while a pinned one runs.
                sizes = await self._compute(
                    lambda: planner.guess(len(slots), hedge=True, hurry=settings.pin_policy)
                )
                async for number in by_weight(sizes, sizes.__getitem__, _AT_ONCE):
                    slots.guess(self._prompts[number], planner.size(number), sizes[number])
            await slots.has_results.wait()

    async def _compute(self, work: Callable[[], T]) -> T:
        """A large plan runs in a thread, so as not to delay heartbeats. No other task uses it."""
        if len(self._prompts) <= _MOST_PROMPTS_ON_THE_LOOP:
            return work()
        return await asyncio.to_thread(work)

    def _planner(self, settings: BatchSettings, journalled: Sequence[Score | Fault]) -> Planner:
        priors = [prompt.task.prior for prompt in self._prompts]
        planner = Planner(
            Rules.of(settings),
            [prompt.stored.id for prompt in self._prompts],
            [Prior(mean_reward=prior[0], rollouts=prior[1]) if prior else None for prior in priors],
            seed=settings.seed,
            step=settings.step,
            unservable=[result.prompt for result in journalled if result.index is None],
        )
        _record(planner, journalled)
        return planner

    def _record_lengths(self, planner: Planner, results: Iterable[Score | Fault]) -> None:
        for score in (result for result in results if isinstance(result, Score)):
            if generated := self._prompts[score.prompt].generated.get(score.index):
                planner.record_length(score.prompt, generated.tokens)

    def _close(self, group: ClosedGroup, needed: int) -> None:
        prompt = self._prompts[group.prompt]
        if not prompt.closed:  # An earlier owner may have emitted it.
            discarded = self._slots.close(prompt, needed)
            self._count(group, prompt, needed, discarded)
            self._writer.closed(prompt, group, discarded)

    def _count(self, group: ClosedGroup, prompt: PromptState, needed: int, discarded: int) -> None:
        metrics, generated = self._metrics, prompt.generated
        metrics.groups.labels(group.outcome).inc()
        if group.outcome == "kept" and is_mixed(group.rewards[: group.audit.count(False)]):
            metrics.mixed_groups.inc()
        for number in set(group.rounds):
            tokens = [generated[i].tokens for i, r in enumerate(group.rounds) if r == number]
            metrics.rollouts.labels(round_label(number)).inc(len(tokens))
            metrics.tokens.labels(round_label(number)).inc(sum(tokens))
        metrics.discarded_rollouts.inc(discarded)
        metrics.discarded_tokens.inc(sum(g.tokens for g in generated.values() if g.index >= needed))


def _record(planner: Planner, results: Iterable[Score | Fault]) -> None:
    for result in results:
        if isinstance(result, Score):
            correctness = correctness_of(result.reward, result.rewards)
            slot = result.prompt, result.index
            planner.record(*slot, result.reward, correctness, has_stalled=result.has_stalled)
        elif result.index is not None:
            planner.record(result.prompt, result.index, None)
