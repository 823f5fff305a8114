"""Makes a slot's rollout: offers it to the agents services, and joins the turns."""

import asyncio
import contextlib
from array import array
from collections.abc import Sequence
from functools import partial

from vigor_allocator.concurrency import race
from vigor_allocator.episodes.turn_ids import blob_of_turn, read_turn
from vigor_allocator.journal import records
from vigor_allocator.journal.episodes import agent_key, episode_name
from vigor_allocator.journal.records import StoredResult, StoredTurn
from vigor_allocator.journal.recovery import PromptState, follow
from vigor_allocator.journal.store import Journal, JournalUnavailable, Lease
from vigor_allocator.pool.types import Priority, PromptError, lost_version
from vigor_allocator.run.writer import Writer
from vigor_proto.batches import BatchSettings
from vigor_proto.episodes import EpisodeResult
from vigor_proto.rollout import Span, Trajectory, Turn

_LOOK_FOR_SERVICES_S = 2.0
_RETRY_S = 0.25


class Episodes:
    def __init__(
        self,
        settings: BatchSettings,
        prompts: Sequence[PromptState],
        journal: Journal,
        lease: Lease,
        writer: Writer,
    ) -> None:
        self.failure: str | None = None
        """Why no episode is being played, if none can be."""
        self._is_pinned = settings.pin_policy
        self._prompts = prompts
        self._journal = journal
        self._lease = lease
        self._writer = writer
        self._agents = {prompt.task.agent.name for prompt in prompts if prompt.task.agent}
        # After a takeover, a result may be read before its slot waits for it.
        self._results: dict[tuple[int, int], asyncio.Future[bytes]] = {}

    async def run(self) -> None:
        """Must be running for as long as any slot is produced."""
        await (race(self._read_results(), self._watch()) if self._agents else asyncio.Future())

    async def produce(self, prompt: PromptState, index: int, priority: Priority) -> Trajectory:
        agent = prompt.task.agent
        assert agent is not None
        if prompt.error:
            raise PromptError(prompt.error)
        if agent.side_effects:
            priority.when_needed((is_needed := asyncio.Event()).set)
            await is_needed.wait()
        priority.started = True
        if not priority.needed:
            self._writer.offered(prompt, index, is_guess=True)
        priority.when_needed(partial(self._writer.offered, prompt, index, is_guess=False))
        try:
            result = EpisodeResult.model_validate_json(await self._result(prompt.number, index))
        finally:
            priority.when_needed(None)
            del self._results[prompt.number, index]
        if result.error is not None:
            raise PromptError(f"the agent {agent.name!r}: {result.error}")
        trajectory = _joined(result, await self._turns(episode_name(prompt.number, index), result))
        pinned = self._writer.totals.policy_version
        pinned = trajectory.policy_version if pinned is None else pinned
        if self._is_pinned and trajectory.newest_policy_version != pinned:
            raise lost_version(pinned, trajectory.newest_policy_version)
        return trajectory

    def _result(self, prompt: int, index: int) -> "asyncio.Future[bytes]":
        return self._results.setdefault((prompt, index), asyncio.Future())

    async def _turns(self, name: str, result: EpisodeResult) -> list[tuple[StoredTurn, Trajectory]]:
        names = [blob_of_turn(name, turn_id) for turn_id in result.turns]
        while True:
            with contextlib.suppress(JournalUnavailable):
                blobs = await self._journal.blobs(self._lease.id, self._lease.attempt, names)
                break
            await asyncio.sleep(_RETRY_S)
        turns = [turn for turn in map(read_turn, result.turns, blobs) if turn]
        if not turns or len(turns) < len(names):
            raise PromptError("the episode's result names no turn, or one that was never generated")
        return turns

    async def _read_results(self) -> None:
        async for entry in follow(self._journal, self._lease, "results"):
            stored = records.decode(entry, type=StoredResult)
            prompt = self._prompts[stored.prompt]
            is_awaited = stored.index not in prompt.generated and stored.index not in prompt.results
            if prompt.closed or not is_awaited:
                continue
            if not (result := self._result(stored.prompt, stored.index)).done():
                result.set_result(stored.result)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_FOR_SERVICES_S)
            with contextlib.suppress(JournalUnavailable):
                absent = [
                    a for a in self._agents if not await self._journal.is_served(agent_key(a))
                ]
                self.failure = (
                    f"no agents service takes episodes of {min(absent)!r}; start one under that "
                    "--name, or see its log"
                    if absent
                    else None
                )


def _joined(result: EpisodeResult, stored: Sequence[tuple[StoredTurn, Trajectory]]) -> Trajectory:
    places: dict[str | None, int | None] = {None: None}
    spans, turns = list[Span](), list[Turn]()
    for turn_id, (turn, reply) in zip(result.turns, stored, strict=True):
        if turn_id in places or turn.parent not in places:
            raise PromptError("the episode's result names a turn twice, or before its parent")
        places[turn_id] = len(turns)
        context = array("i", turn.context)
        spans += [Span(context, array("f", bytes(len(turn.context))), None), *reply.spans]
        turns.append(
            Turn(
                parent=places[turn.parent],
                context_tokens=len(context),
                sampled_tokens=reply.length,
                finish_reason=reply.finish_reason,
            )
        )
    return Trajectory(
        spans=spans,
        text=result.text,
        finish_reason=result.finish_reason,
        turns=turns,
        end=result.end,
        agent_reward=result.reward,
    )
