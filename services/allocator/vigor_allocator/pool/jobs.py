"""A generation that waits for an engine, and the queue in which it waits."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from vigor_allocator.pool.engines.sampling import GenerationRequest
from vigor_allocator.pool.link import Link
from vigor_allocator.pool.types import Priority


class PreparedPrompt(GenerationRequest):
    home: Link | None = None
    """The engine that has its prefix cached."""


@dataclass(slots=True, eq=False)
class Job:
    """One request to an engine: a rollout, or its next piece."""

    prompt: PreparedPrompt
    request: GenerationRequest
    """The prompt itself, or its continuation."""
    seed: int
    priority: Priority
    accepted_at: float
    """When its batch was accepted."""
    is_interruptible: bool
    was_interrupted: bool
    """An earlier job of its rollout was aborted."""
    is_withdrawn: bool = False
    link: Link | None = None
    """The engine that it was last given."""
    rejected_by: tuple[Link, ...] = ()


class Withdrawn(Exception):
    """The job was taken back before an engine got it."""


class Lane(NamedTuple):
    """Jobs that are alike in urgency, and in which engines may take them."""

    is_guess: bool
    accepted_at: float
    rejected_by: tuple[Link, ...]


class JobQueue:
    """Each lane is first come, first served. A lane that must wait need not hold up another."""

    def __init__(self) -> None:
        self._lanes: dict[Lane, OrderedDict[Job, asyncio.Future[Link]]] = {}

    def size(self, *, guesses: bool) -> int:
        return sum(len(jobs) for lane, jobs in self._lanes.items() if lane.is_guess == guesses)

    def lanes(self) -> list[Lane]:
        """The oldest batch first. Within it, needed work before guesses, and rejected jobs first.

        If its guesses waited for younger batches, all would advance round by round and end
        together, and the engines would run dry while they were trained on.
        """
        return sorted(self._lanes, key=lambda x: (x.accepted_at, x.is_guess, not x.rejected_by))

    def first(self, lane: Lane) -> Job | None:
        return next(iter(self._lanes.get(lane, ())), None)

    def push(self, job: Job, engine: asyncio.Future[Link]) -> None:
        lane = Lane(not job.priority.needed, job.accepted_at, job.rejected_by)
        self._lanes.setdefault(lane, OrderedDict())[job] = engine
        if job.was_interrupted:
            self._lanes[lane].move_to_end(job, last=False)  # It has waited its turn already.

    def remove(self, job: Job) -> asyncio.Future[Link] | None:
        """Returns the future that it was pushed with, if it was waiting."""
        for is_guess in (False, True):
            lane = Lane(is_guess, job.accepted_at, job.rejected_by)
            if (jobs := self._lanes.get(lane)) and job in jobs:
                if len(jobs) == 1:
                    del self._lanes[lane]
                return jobs.pop(job)
        return None
