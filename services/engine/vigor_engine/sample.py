"""One completion while it is generated, and the rules that end it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from vigor_engine.adapter import NO_ADAPTER, LoadedAdapter

FinishReason = Literal["stop", "length", "abort"]


class Distribution(NamedTuple):
    """How logits become probabilities. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Draw(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]
    """As many of the likeliest tokens as were asked for, with their logprobs."""


@dataclass(frozen=True)
class Stops:
    max_tokens: int
    token_ids: frozenset[int] = frozenset()
    strings: Sequence[str] = ()
    decode: Callable[[list[int]], str] = str

    def string_in(self, completion: list[int]) -> str | None:
        """The stop string that the newest token has completed, if any."""
        if not self.strings:
            return None
        # A token is at least a byte. The tail may decode differently, so the whole confirms it.
        reach = max(len(string.encode()) for string in self.strings) + 8
        tail = self.decode(completion[-reach:])
        if not any(string in tail for string in self.strings):
            return None
        text = self.decode(completion)
        return min((s for s in self.strings if s in text), key=text.find, default=None)


class Sample:
    def __init__(
        self,
        prompt: Sequence[int],
        stops: Stops,
        distribution: Distribution,
        seed: int | None,
        alternatives: int = 0,
        adapter: LoadedAdapter = NO_ADAPTER,
        request_id: str | None = None,
    ) -> None:
        self.request_id = request_id
        self.adapter = adapter
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.stops = stops
        self.distribution = distribution
        self.alternatives = alternatives
        self.random = np.random.default_rng(None if seed is None else seed % 2**64)
        self.draws: list[Draw] = []
        self.stopped_by: int | str | None = None
        self.finished: Future[FinishReason] = Future()
        """Cancel it to stop the work."""

    @property
    def completion(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def append(self, draw: Draw) -> FinishReason | None:
        self.tokens.append(draw.token)
        self.draws.append(draw)
        if draw.token in self.stops.token_ids:
            self.stopped_by = draw.token
        elif self.stops.strings:
            self.stopped_by = self.stops.string_in(self.completion)
        if self.stopped_by is not None:
            return "stop"
        return "length" if len(self.draws) >= self.stops.max_tokens else None
