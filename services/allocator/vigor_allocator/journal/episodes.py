"""The part of the journal's contract that is for episodes.

An episode waits, is held by an agents service under a lease, and ends with one entry in its batch's
`results` log. Each claim is a new attempt, which fences the writes of earlier ones. Its turns are
blobs, which stay through all attempts, until the batch's owner drops the episode.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

RETRY_PAUSES_S = (1.0, 5.0, 30.0)
"""Before each further attempt at an episode that met an outage."""


class AttemptLost(Exception):
    """The episode was dropped, or has gone on to another attempt."""


class EpisodeFull(Exception):
    """A turn would take the episode past the bytes that it may store."""


class EpisodeAttempt(NamedTuple):
    batch_id: str
    batch_attempt: str
    name: str
    """From `episode_name`."""
    attempt: int


class Offer(NamedTuple):
    name: str
    agent: str
    """From `agent_key`."""
    is_guess: bool


class FoundTurn(NamedTuple):
    blob: bytes | None
    is_guess: bool
    """Of its episode."""


def episode_name(prompt: int, index: int) -> str:
    """Of one width, so that episodes wait in the order of their prompts."""
    return f"{prompt:05}-{index:04}"


def slot_of(name: str) -> tuple[int, int]:
    prompt, index = name.split("-")
    return int(prompt), int(index)


def turn_blob(name: str, turn_id: str) -> str:
    return f"u:{name}:{turn_id}"


def agent_key(agent: str) -> str:
    return hashlib.sha256(agent.encode()).hexdigest()[:16]


class EpisodeJournal(ABC):
    """Each method that takes an attempt raises `AttemptLost`."""

    @abstractmethod
    async def claim_episodes(
        self, agent: str, held: Sequence[EpisodeAttempt], free: int, lease_s: float
    ) -> tuple[list[EpisodeAttempt], list[int]]:
        """Renews `held`, and claims more. Also returns the places in `held` of those that are lost.

        Needed episodes go before guesses, and then older batches first. After half a lease without
        any claim for the agent, no lease lapses for one lease more: the allocator may have been
        the one that was away.
        """

    @abstractmethod
    async def is_served(self, agent: str) -> bool:
        """Whether a service has claimed for this agent within half a lease."""

    @abstractmethod
    async def find_turn(self, episode: EpisodeAttempt, turn_id: str) -> FoundTurn: ...

    @abstractmethod
    async def put_turn(
        self, episode: EpisodeAttempt, turn_id: str, blob: bytes, max_bytes: int
    ) -> bytes | None:
        """Returns the turn that was stored first, if this one was not.

        Raises `EpisodeFull` if the episode's turns, of all its attempts, would pass `max_bytes`.
        """

    @abstractmethod
    async def end_episode(self, episode: EpisodeAttempt, result: bytes, *, may_retry: bool) -> None:
        """Logs the result, unless `may_retry` and one of `RETRY_PAUSES_S` is left."""
