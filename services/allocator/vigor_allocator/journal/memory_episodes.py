"""One batch's episodes in the memory journal. `episodes.lua` has the same rules."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from vigor_allocator.journal.episodes import RETRY_PAUSES_S, AttemptLost, Offer


@dataclass(slots=True)
class StoredEpisode:
    agent: str
    is_guess: bool
    status: Literal["waiting", "held", "paused", "done"] = "waiting"
    attempt: int = 0
    failures: int = 0
    size: int = 0
    turn_blobs: list[str] = field(default_factory=list)


class EpisodeQueue:
    def __init__(self) -> None:
        self._episodes: dict[str, StoredEpisode] = {}
        self._waiting: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
        """A heap for each agent's needed episodes, and one for its guesses. Some are outdated."""
        self._until: dict[str, float] = {}
        """When each lease or pause ends."""

    def offer(self, offer: Offer) -> None:
        episode = self._episodes.setdefault(offer.name, StoredEpisode(offer.agent, offer.is_guess))
        episode.is_guess &= offer.is_guess
        if episode.status == "waiting":
            self._enqueue(offer.name)

    def drop(self, name: str) -> list[str]:
        """Returns the names of its blobs."""
        self._until.pop(name, None)
        return episode.turn_blobs if (episode := self._episodes.pop(name, None)) else []

    def held(self, name: str, attempt: int) -> StoredEpisode:
        episode = self._episodes.get(name)
        if episode is None or (episode.status, episode.attempt) != ("held", attempt):
            raise AttemptLost
        return episode

    def renew(self, name: str, attempt: int, until: float) -> None:
        self.held(name, attempt)
        self._until[name] = until

    def requeue(self, agent: str, now: float, *, is_in_grace: bool) -> None:
        for name in [name for name, until in self._until.items() if until <= now]:
            episode = self._episodes[name]
            if episode.agent == agent and not (is_in_grace and episode.status == "held"):
                del self._until[name]
                self._enqueue(name)

    def claims(self, agent: str, *, guesses: bool, until: float) -> Iterator[tuple[str, int]]:
        """Each step claims one more."""
        waiting = self._waiting[agent, guesses]
        while waiting:
            episode = self._episodes.get(name := heapq.heappop(waiting))
            if episode and episode.status == "waiting":
                episode.status, self._until[name] = "held", until
                episode.attempt += 1
                yield name, episode.attempt

    def end(self, name: str, attempt: int, now: float, *, may_retry: bool) -> bool:
        """Whether this result is to be logged."""
        episode = self._episodes.get(name)
        if episode and (episode.status, episode.attempt) == ("done", attempt):
            return False
        episode = self.held(name, attempt)
        if may_retry and episode.failures < len(RETRY_PAUSES_S):
            episode.status, self._until[name] = "paused", now + RETRY_PAUSES_S[episode.failures]
            episode.failures += 1
            return False
        episode.status = "done"
        del self._until[name]
        return True

    def _enqueue(self, name: str) -> None:
        episode = self._episodes[name]
        episode.status = "waiting"
        heapq.heappush(self._waiting[episode.agent, episode.is_guess], name)
