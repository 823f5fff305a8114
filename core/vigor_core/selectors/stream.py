"""The endless shuffled stream from which every selector draws its candidates."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np


class PromptStream:
    """Walks a permutation of the pool that is seeded by the epoch."""

    def __init__(self, ids: Sequence[str], seed: int) -> None:
        self._ids = ids
        self._seed = seed % 2**64
        self._waiting: dict[str, None] = {}
        """Drawn but not used, in order. They come before the permutation."""
        self._retired: set[str] = set()
        self._enter(epoch=0, cursor=0)

    def __len__(self) -> int:
        return len(self._ids) - len(self._retired)

    def __contains__(self, prompt_id: str) -> bool:
        return prompt_id in self._members and prompt_id not in self._retired

    @cached_property
    def _members(self) -> frozenset[str]:
        return frozenset(self._ids)

    def walk(self, without: Collection[str] = ()) -> Iterator[str]:
        """Distinct prompts, at most the whole pool. A repeat is kept for the next call."""
        seen = set(without)
        for prompt_id in list(self._waiting):
            if prompt_id not in seen:
                del self._waiting[prompt_id]
                seen.add(prompt_id)
                yield prompt_id
        while len(seen) < len(self):
            if self._cursor == len(self._order):
                self._enter(self.epoch + 1, cursor=0)
            prompt_id = self._ids[self._order[self._cursor]]
            self._cursor += 1
            if prompt_id in seen:
                self._waiting[prompt_id] = None
            elif prompt_id not in self._retired:
                seen.add(prompt_id)
                yield prompt_id

    def take(self, count: int, without: Collection[str] = ()) -> list[str]:
        return list(islice(self.walk(without), count))

    def put_back(self, ids: Sequence[str]) -> None:
        returned = (prompt_id for prompt_id in ids if prompt_id not in self._retired)
        self._waiting = dict.fromkeys(returned) | self._waiting

    def retire(self, prompt_id: str) -> None:
        self._retired.add(prompt_id)
        self._waiting.pop(prompt_id, None)

    def state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "cursor": self._cursor,
            "waiting": list(self._waiting),
            "retired": sorted(self._retired),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._enter(state["epoch"], state["cursor"])
        self._waiting, self._retired = dict.fromkeys(state["waiting"]), set(state["retired"])

    def _enter(self, epoch: int, cursor: int) -> None:
        self.epoch, self._cursor = epoch, cursor
        self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self._ids))
