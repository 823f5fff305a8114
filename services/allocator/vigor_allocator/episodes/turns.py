"""Generates an episode's turns, on whichever replica is asked."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from vigor_allocator.episodes.turn_ids import blob_of_turn, id_of_turn, read_turn, turn_key
from vigor_allocator.journal import records
from vigor_allocator.journal.episodes import EpisodeAttempt, slot_of
from vigor_allocator.journal.records import StoredPrompt, StoredTask, StoredTurn
from vigor_allocator.journal.store import BatchGone, Journal
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.link import Link
from vigor_allocator.pool.pool import EnginePool
from vigor_allocator.pool.session import PoolSession
from vigor_allocator.pool.types import Priority, PromptError
from vigor_core import slot_seed
from vigor_proto.batches import BatchSettings
from vigor_proto.episodes import TurnReply, TurnRequest
from vigor_proto.limits import MAX_STOP_STRINGS
from vigor_proto.rollout import Trajectory

_CACHED_BATCHES = 32
_CACHED_TOKENS = 2**25
_BYTES_A_TOKEN, _BYTES_A_TURN = 16, 256
_STORED_ATTEMPTS = 8
"""An agent that is not deterministic leaves new turns at each attempt."""


@dataclass
class BatchView:
    """What any replica may keep of a batch, since it never changes."""

    settings: BatchSettings
    accepted_at: float
    session: PoolSession | None = None
    prompts: dict[int, tuple[str, float | None]] = field(default_factory=dict)
    """The id and temperature of each prompt that has had a turn here."""


class _TurnTokens(NamedTuple):
    """All the tokens up to the end of a turn, and the engine that has them cached."""

    token_ids: EncodedTokens
    home: Link | None
    stored_in_attempt: int | None = None
    """Set if this replica has just stored the turn, for a needed episode.

    The next turn of that attempt then skips its look-up. Storing it still checks the lease, and
    keeps any turn that another replica has stored meanwhile.
    """


class Turns:
    def __init__(self, journal: Journal, pool: EnginePool) -> None:
        self._journal = journal
        self._pool = pool
        self._batches: OrderedDict[tuple[str, str], BatchView] = OrderedDict()
        self._branches: OrderedDict[tuple[str, str], _TurnTokens] = OrderedDict()
        self._cached_tokens = 0

    async def batch(self, episode: EpisodeAttempt) -> BatchView:
        key = episode.batch_id, episode.batch_attempt
        if key not in self._batches:
            if (state := await self._journal.state(episode.batch_id)) is None:
                raise BatchGone(episode.batch_id)
            settings = BatchSettings.model_validate_json(state.header.settings)
            self._batches.setdefault(key, BatchView(settings, state.header.accepted_at))
            if len(self._batches) > _CACHED_BATCHES:
                self._batches.popitem(last=False)
        self._batches.move_to_end(key)
        return self._batches[key]

    async def prompt(self, episode: EpisodeAttempt) -> tuple[StoredPrompt, StoredTask]:
        number = slot_of(episode.name)[0]
        prompt, task = await self._blobs(
            episode, records.prompt_blob(number), records.task_blob(number)
        )
        return records.decode(prompt, type=StoredPrompt), records.decode(task, type=StoredTask)

    async def take(self, episode: EpisodeAttempt, asked: TurnRequest) -> TurnReply:
        """Returns once the turn is journalled.

        Raises `AttemptLost`, `EpisodeFull` and `PromptError`.
        """
        context = records.pack_tokens(asked.context_ids)
        key = turn_key(asked, context)
        branch = self._cached_branch(episode, asked.parent)
        if branch and branch.stored_in_attempt == episode.attempt:
            stored, is_guess = None, False
        else:
            stored, is_guess = await self._journal.find_turn(episode, key)
        branch = branch or await self._read_branch(episode, asked.parent)
        token_ids, home = branch.token_ids.plus(asked.context_ids), branch.home
        stored_in_attempt = None
        if stored is None:
            batch = await self.batch(episode)
            reply, home = await self._generate(
                episode, batch, asked, key, _TurnTokens(token_ids, home), is_guess=is_guess
            )
            blob = records.encode_trajectory(reply.model_copy(update={"text": ""}))
            turn = records.encode(StoredTurn(asked.parent, context, blob))
            stored = await self._journal.put_turn(episode, key, turn, _max_bytes(batch.settings))
            if stored is None and not is_guess:
                stored_in_attempt = episode.attempt
        if stored is not None:
            reply = records.decode_trajectory(records.decode(stored, type=StoredTurn).reply)
        turn_id = id_of_turn(key, reply)
        token_ids = token_ids.plus(reply.token_ids)
        self._remember(episode, turn_id, _TurnTokens(token_ids, home, stored_in_attempt))
        return TurnReply.model_construct(
            id=turn_id, token_ids=reply.token_ids, finish_reason=reply.finish_reason
        )

    async def _generate(
        self,
        episode: EpisodeAttempt,
        batch: BatchView,
        asked: TurnRequest,
        key: str,
        context: _TurnTokens,
        *,
        is_guess: bool,
    ) -> tuple[Trajectory, Link | None]:
        settings, (number, index) = batch.settings, slot_of(episode.name)
        if number not in batch.prompts:
            prompt, task = await self.prompt(episode)
            batch.prompts[number] = prompt.id, task.temperature
        prompt_id, temperature = batch.prompts[number]
        session = batch.session or await self._pool.join(settings, batch.accepted_at)
        batch.session = session = batch.session or session
        prepared = await session.prepare(None, context.token_ids, temperature)
        sampling = prepared.sampling
        strings = list(dict.fromkeys([*sampling.stop, *asked.stop]))
        tokens = list(dict.fromkeys([*sampling.stop_token_ids, *asked.stop_token_ids]))
        if problem := session.why_unknown(asked.stop_token_ids):
            raise PromptError(f"stop_token_ids {problem}")
        if len(strings) > MAX_STOP_STRINGS:
            raise PromptError(f"with the batch's, it has over {MAX_STOP_STRINGS} stop strings")
        prepared.sampling = sampling.model_copy(update={"stop": strings, "stop_token_ids": tokens})
        prepared.home = context.home
        prepared.max_tokens = min(prepared.max_tokens, asked.max_tokens or prepared.max_tokens)
        # By its whole context, so that no turn depends on the order of parallel calls.
        seed = slot_seed(settings.seed, settings.step, f"{prompt_id}/{index}/{key}", 0)
        return await session.generate(prepared, seed, Priority(needed=not is_guess)), prepared.home

    def _cached_branch(self, episode: EpisodeAttempt, turn_id: str | None) -> _TurnTokens | None:
        """Taken out of the cache, since a turn is seldom continued twice."""
        if turn_id is not None and (cached := self._branches.pop(_key(episode, turn_id), None)):
            self._cached_tokens -= len(cached.token_ids)
            return cached
        return None

    async def _read_branch(self, episode: EpisodeAttempt, turn_id: str | None) -> _TurnTokens:
        parts = []
        while turn_id is not None:
            name = blob_of_turn(episode.name, turn_id)
            (blob,) = await self._journal.blobs(episode.batch_id, episode.batch_attempt, [name])
            if (found := read_turn(turn_id, blob)) is None:
                raise PromptError(f"parent: the episode has no turn {turn_id!r}")
            turn, reply = found
            parts += [records.pack_tokens(reply.token_ids), turn.context]
            turn_id = turn.parent
        token_ids = records.unpack_tokens(b"".join(reversed(parts)))
        return _TurnTokens(EncodedTokens.of(token_ids), None)

    def _remember(self, episode: EpisodeAttempt, turn_id: str, branch: _TurnTokens) -> None:
        if (key := _key(episode, turn_id)) not in self._branches:
            self._branches[key] = branch
            self._cached_tokens += len(branch.token_ids)
        while self._cached_tokens > _CACHED_TOKENS or len(self._branches) > _CACHED_TOKENS >> 10:
            self._cached_tokens -= len(self._branches.popitem(last=False)[1].token_ids)

    async def _blobs(self, episode: EpisodeAttempt, *names: str) -> list[bytes]:
        blobs = await self._journal.blobs(episode.batch_id, episode.batch_attempt, names)
        if None in blobs:
            raise BatchGone(episode.batch_id)
        return [blob for blob in blobs if blob is not None]


def _key(episode: EpisodeAttempt, turn_id: str) -> tuple[str, str]:
    return episode.batch_attempt, f"{episode.name}:{turn_id}"


def _max_bytes(settings: BatchSettings) -> int:
    """The agents service keeps to the limits exactly. This bounds what any caller can store."""
    limits = settings.episode
    tokens = limits.max_tokens + settings.sampling.max_tokens
    return _STORED_ATTEMPTS * (tokens * _BYTES_A_TOKEN + limits.max_turns * _BYTES_A_TURN)
