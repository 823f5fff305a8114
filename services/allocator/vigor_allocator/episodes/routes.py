"""`/v1/episodes`, which only agents services call."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator

import msgspec
from fastapi import APIRouter, Response

from vigor_allocator.concurrency import wait_at_most
from vigor_allocator.episodes.turns import Turns
from vigor_allocator.grading.tasks import traits_of
from vigor_allocator.journal import records
from vigor_allocator.journal.episodes import (
    AttemptLost,
    EpisodeAttempt,
    EpisodeFull,
    agent_key,
    slot_of,
)
from vigor_allocator.journal.store import BatchGone, Journal
from vigor_allocator.pool.pool import EnginePool
from vigor_allocator.pool.types import PoolError, PromptError, PromptTooLong
from vigor_core import slot_seed
from vigor_proto.episodes import (
    LONGEST_SILENCE_S,
    Assignment,
    Claim,
    ClaimReply,
    EpisodeResult,
    TokenizerSample,
    TurnReply,
    TurnRequest,
)
from vigor_service.app import api_router
from vigor_service.patience import PatientResponse
from vigor_service.problems import ProblemError

_ID = re.compile(r"([^~]+)~([^~]+)~(\d{5}-\d{4,7})", re.ASCII)
_MOST_ATTEMPTS = 12
_TOKENIZE_S = 1.0
_TRUST_TOKENIZER_S = 60.0


class EpisodeRoutes:
    def __init__(self, journal: Journal, pool: EnginePool, lease_s: float) -> None:
        self._journal = journal
        self._pool = pool
        self._lease_s = lease_s
        self._turns = Turns(journal, pool)
        self._engines_tokens: tuple[str, list[int], float] = "", [], 0
        """A sample's text, what the engines made of it, and when."""

    def router(self) -> APIRouter:
        router = api_router("/v1/episodes")
        router.post("/claim")(self.claim)
        router.post("/{id}/turns", response_model=TurnReply)(self.turn)
        router.post("/{id}/result", status_code=204)(self.result)
        return router

    async def claim(self, body: Claim) -> ClaimReply:
        """Renews the leases of a service's episodes, and gives it new ones."""
        held = [_parsed(each.id, each.attempt) for each in body.held]
        agent, deadline = agent_key(body.agent), time.monotonic() + body.wait_s
        free = body.free if await self._shares_tokenizer(body.tokenizer) else 0
        with self._journal.notifier.listen("agents", "") as offered:
            claimed, lost = await self._journal.claim_episodes(agent, held, free, self._lease_s)
            while not claimed and not lost and (left_s := deadline - time.monotonic()) > 0:
                await wait_at_most(offered, left_s)
                if offered.is_set():
                    offered.clear()
                    claimed, _ = await self._journal.claim_episodes(agent, [], free, self._lease_s)
        episodes = []
        for episode in claimed:
            with contextlib.suppress(BatchGone, AttemptLost):
                if episode.attempt <= _MOST_ATTEMPTS:
                    episodes.append(await self._assignment(episode))
                else:
                    cause = f"{_MOST_ATTEMPTS} attempts at it ended without a result"
                    await self._end(episode, EpisodeResult(attempt=episode.attempt, error=cause))
        return ClaimReply(episodes=episodes, lost=[body.held[place] for place in lost])

    async def turn(self, id: str, body: TurnRequest) -> Response:
        """The policy's next reply in an episode. It is in the journal before it is sent."""
        episode = _parsed(id, body.attempt)

        async def take() -> bytes:
            with _as_problems():
                return (await self._turns.take(episode, body)).model_dump_json().encode()

        return PatientResponse(take(), keep_alive_s=LONGEST_SILENCE_S / 3)

    async def result(self, id: str, body: EpisodeResult) -> None:
        """Ends an attempt at an episode."""
        with _as_problems():
            await self._end(_parsed(id, body.attempt), body)

    async def _end(self, episode: EpisodeAttempt, result: EpisodeResult) -> None:
        stored = records.StoredResult(*slot_of(episode.name), result.model_dump_json().encode())
        may_retry = result.retry and result.error is not None
        await self._journal.end_episode(episode, records.encode(stored), may_retry=may_retry)

    async def _assignment(self, episode: EpisodeAttempt) -> Assignment:
        settings = (await self._turns.batch(episode)).settings
        prompt, task = await self._turns.prompt(episode)
        assert task.agent is not None
        source = msgspec.json.decode(task.source)
        return Assignment(
            id="~".join(episode[:3]),
            attempt=episode.attempt,
            seed=slot_seed(settings.seed, settings.step, prompt.id, 0) % 2**31,
            messages=[{"role": "user", "content": source}]
            if isinstance(source, str)
            else source or [],
            data=msgspec.json.decode(task.agent.data),
            limits=settings.episode,
            needs_reward=traits_of(task).needs_agents_reward,
        )

    async def _shares_tokenizer(self, sample: TokenizerSample) -> bool:
        """False while no engine says. Another model's tokens would be gibberish to the policy."""
        text, token_ids, asked_at = self._engines_tokens
        if text != sample.text or time.monotonic() > asked_at + _TRUST_TOKENIZER_S:
            try:
                async with asyncio.timeout(_TOKENIZE_S):
                    token_ids = await self._pool.tokenize(sample.text)
            except TimeoutError:
                return False
            except PromptError as error:
                raise ProblemError(422, f"tokenizer: {error}") from None
            self._engines_tokens = sample.text, token_ids, time.monotonic()
        if token_ids != sample.token_ids:
            detail = "its tokenizer is not that of the engines' model; give it the same --model"
            raise ProblemError(422, detail)
        return True


def _parsed(episode_id: str, attempt: int) -> EpisodeAttempt:
    if (parts := _ID.fullmatch(episode_id)) is None:
        raise ProblemError(404, f"{episode_id[:200]!r} is not the id of an episode")
    return EpisodeAttempt(parts[1], parts[2], parts[3], attempt)


@contextlib.contextmanager
def _as_problems() -> Iterator[None]:
    try:
        yield
    except AttemptLost:
        raise ProblemError(409, "the episode has ended, or gone on to another attempt") from None
    except EpisodeFull:
        detail = "the episode's turns are far past the batch's episode.max_tokens"
        raise ProblemError(422, detail) from None
    except PromptTooLong as error:
        raise ProblemError(413, str(error)) from None
    except (PromptError, PoolError) as error:
        raise ProblemError(422, str(error)) from None
