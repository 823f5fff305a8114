"""The service's main loop: claim episodes, play each to its result, and keep their leases."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge

from vigor_agents.chat.model import ChatModel
from vigor_agents.episode import Episode
from vigor_agents.gateway.routes import MODEL_NAME
from vigor_agents.play import Play
from vigor_agents.settings import Settings
from vigor_agents.upstream import Rejected, Upstream
from vigor_agents.workers.messages import Ended
from vigor_agents.workers.pool import Worker, WorkerDied, Workers
from vigor_proto.episodes import (
    LONGEST_SILENCE_S,
    Assignment,
    Attempt,
    Claim,
    ClaimReply,
    EpisodeResult,
    TurnReply,
    TurnRequest,
)

_log = logging.getLogger(__name__)
_CLAIM_WAIT_S = 1.0
_CLAIM_SILENCE_S = 5.0
# A renewal costs the journal time for each episode held, so a full replica renews less often. The
# longest pause, with a claim's wait, fits in the shortest lease.
_RENEW_IDLE_S, _RENEW_FULL_S = 0.5, 1.5
_HELD_UP_SHARE = 0.1  # Of timeout_s.
_CLAIMED_AT_ONCE = 64  # So that a batch is spread over the replicas.


class Claims:
    def __init__(
        self, settings: Settings, model: ChatModel, base_url: str, registry: CollectorRegistry
    ) -> None:
        self.plays: dict[str, Play] = {}
        """By API key."""
        self.why_unready: str | None = "no allocator has answered yet"
        self._settings = settings
        self._model = model
        self._base_url = base_url
        self._allocator = Upstream("allocator", settings.allocator, settings.api_key)
        self._workers = Workers(settings.agent(), settings.workers, settings.frozen_s)
        self._held: dict[Attempt, asyncio.Task[None]] = {}
        self._has_room = asyncio.Event()
        self._renew_at = 0.0
        running = Gauge("vigor_agents_running", "Episodes being played.", registry=registry)
        running.set_function(lambda: len(self._held))
        self._ended = Counter(
            "vigor_agents_episodes", "Episodes, by how they ended.", ["end"], registry=registry
        )

    @contextlib.asynccontextmanager
    async def running(self, is_stopping: Callable[[], bool]) -> AsyncIterator[None]:
        self._is_stopping = is_stopping
        async with self._allocator, self._workers.running():
            claiming = asyncio.create_task(self._claim_forever())
            try:
                yield
            finally:
                tasks = [claiming, *self._held.values()]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _claim_forever(self) -> None:
        while not self._is_stopping():
            self._has_room.clear()
            free = min(self._settings.max_episodes - len(self._held), _CLAIMED_AT_ONCE)
            reply = await self._claim(free)
            for attempt in reply.lost if reply else ():
                if task := self._held.get(attempt):
                    task.cancel()
            for assignment in reply.episodes if reply else ():
                self._start(assignment)
            if reply is None or not free:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(
                        self._has_room.wait(), _CLAIM_WAIT_S / (1 if reply else 4)
                    )

    async def _claim(self, free: int) -> ClaimReply | None:
        now = time.monotonic()
        is_renewal = now >= self._renew_at
        claim = Claim(
            agent=self._settings.name,
            tokenizer=self._model.sample,
            free=free,
            held=list(self._held) if is_renewal else [],
            wait_s=_CLAIM_WAIT_S if free else 0,
        )
        try:
            body = claim.model_dump_json().encode()
            reply = await self._allocator.try_post("/v1/episodes/claim", body, _CLAIM_SILENCE_S)
            self.why_unready = self._allocator.failure if reply is None else None
            if is_renewal and reply is not None:
                load = len(claim.held) / self._settings.max_episodes
                self._renew_at = now + _RENEW_IDLE_S + load * (_RENEW_FULL_S - _RENEW_IDLE_S)
            return None if reply is None else ClaimReply.model_validate(reply)
        except (Rejected, ValueError) as error:
            if (cause := f"the allocator gives out no episodes: {error}") != self.why_unready:
                _log.error(cause)
            self.why_unready = cause
            return None

    def _start(self, assignment: Assignment) -> None:
        attempt = Attempt(id=assignment.id, attempt=assignment.attempt)

        def forget(task: "asyncio.Task[None]") -> None:
            del self._held[attempt]
            self._has_room.set()
            if not task.cancelled() and (error := task.exception()):
                _log.error("an episode failed", exc_info=error, extra={"episode": attempt.id})

        if attempt not in self._held:
            self._held[attempt] = task = asyncio.create_task(self._finish(assignment))
            task.add_done_callback(forget)

    async def _finish(self, assignment: Assignment) -> None:
        result = await self._outlast_workers(assignment)
        # A stopping server turns the agent's calls away, and the agent may have scored that.
        if result is None or self._is_stopping():
            return
        self._ended.labels("error" if result.error else result.end).inc()
        if result.error:
            _log.warning("no reward: %s", result.error, extra={"episode": assignment.id})
        try:
            await self._post(assignment, "result", result)
        except Rejected as rejection:
            if not rejection.is_attempt_lost:
                cause = f"the allocator refused the episode's result: {rejection}"
                failure = EpisodeResult(attempt=assignment.attempt, error=cause[:1000])
                await self._post(assignment, "result", failure)

    async def _outlast_workers(self, assignment: Assignment) -> EpisodeResult | None:
        worker = None
        while True:
            try:
                with self._workers.borrow(instead_of=worker) as worker:
                    return await self._play(assignment, worker)
            except WorkerDied as death:
                is_first_freeze = death.has_frozen and not (worker and worker.is_spare)
                if death.was_alone and not is_first_freeze:
                    cause = str(death)[:8192]
                    return EpisodeResult(attempt=assignment.attempt, error=cause, retry=True)

    async def _play(self, assignment: Assignment, worker: Worker) -> EpisodeResult | None:
        """None if the attempt is lost."""
        await worker.loaded()
        keep_reasoning = self._settings.keep_reasoning
        play = Play(assignment, self._model, self._generate, keep_reasoning=keep_reasoning)
        self.plays[play.key] = play
        try:
            ended = await self._run_agent_unless_frozen(play, worker)
            return None if play.is_lost else await play.result(ended)
        finally:
            del self.plays[play.key]
            play.close()

    async def _run_agent_unless_frozen(self, play: Play, worker: Worker) -> Ended | None:
        """An episode that freezes a spare worker, alone, has stalled. The policy can cause that,
        as by asking a calculator for 9**9**9, so it counts as a timeout."""
        try:
            return await self._run_agent(play, worker)
        except WorkerDied as death:
            is_culprit = death.has_frozen and death.was_alone and worker.is_spare
            if not (is_culprit and play.has_had_reply):
                raise
            play.expire()
            return None

    async def _run_agent(self, play: Play, worker: Worker) -> Ended | None:
        assignment = play.assignment
        episode = Episode(
            self._base_url,
            play.key,
            MODEL_NAME,
            assignment.messages,
            assignment.data,
            assignment.seed,
            assignment.needs_reward,
        )
        held_up_before_s = worker.held_up_s
        play.clock.start()
        agent = asyncio.create_task(worker.run(episode))
        stopping = asyncio.create_task(play.must_stop.wait())
        try:
            await asyncio.wait([agent, stopping], return_when=asyncio.FIRST_COMPLETED)
            play.clock.stop()
            if agent.done():
                return agent.result()
        finally:
            agent.cancel()
            stopping.cancel()
        # Time that another episode took, by freezing the worker, must not count as a timeout.
        await worker.answering()
        was_held_up = (
            worker.held_up_s - held_up_before_s > _HELD_UP_SHARE * assignment.limits.timeout_s
        )
        if play.has_timed_out and was_held_up and worker.episodes > 1:
            raise WorkerDied("froze for a time", was_alone=False)
        return None

    async def _generate(self, assignment: Assignment, turn: TurnRequest) -> TurnReply:
        return TurnReply.model_validate(await self._post(assignment, "turns", turn))

    async def _post(
        self, assignment: Assignment, route: str, body: TurnRequest | EpisodeResult
    ) -> object:
        path = f"/v1/episodes/{quote(assignment.id, safe='')}/{route}"
        return await self._allocator.post(path, body.model_dump_json().encode(), LONGEST_SILENCE_S)
