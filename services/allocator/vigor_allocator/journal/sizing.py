"""How much of the journal a batch will take.

Only its worst case is known at submission, and most batches stay far below that. So one that may
not fit is accepted with a warning, and judged by its first rollouts.
"""

import asyncio

import numpy as np

from vigor_allocator.journal.store import TooLarge
from vigor_core import Planner, Rules
from vigor_proto.batches import BatchSettings

_BYTES_A_TOKEN, _BYTES_A_ROLLOUT = 12, 128
_JUDGED_BETWEEN = (1 / 16, 1 / 4)
"""The shares of the journal between which a batch's rollouts are extrapolated. Before, they are too
few to go by. After, too much work would be lost."""
_OVERDRAFT = 1.5
"""How far past the journal's limit a batch may grow, once it has been judged to fit."""


def worst_case(settings: BatchSettings, prompts: int) -> int:
    """Bytes, if the strategy asks for all that it may and every rollout reaches `max_tokens`."""
    rollout = settings.sampling.max_tokens * _BYTES_A_TOKEN + _BYTES_A_ROLLOUT
    return Rules.of(settings).cost(prompts).rollouts * rollout


def best_case(settings: BatchSettings, prompts: int) -> int:
    """Bytes, if the strategy asks for little and every rollout ends at once."""
    return _fewest_rollouts(settings, prompts) * _BYTES_A_ROLLOUT // 2


def size_warnings(settings: BatchSettings, prompts: int, max_bytes: int) -> list[str]:
    if (worst := worst_case(settings, prompts)) <= max_bytes:
        return []
    return [
        f"the batch may not fit the journal's {_mb(max_bytes)}, and then fails at its start. It "
        f"fits if its rollouts average under {settings.sampling.max_tokens * max_bytes // worst} "
        f"tokens, or with --max-journal-mb {-(-worst // 2**20)}"
    ]


class SizeCheck:
    """Fails a batch that cannot fit while little of its work is done. Raises `TooLarge`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._expected = self._rollouts = self._bytes = 0

    async def expect(self, settings: BatchSettings, prompts: int, *, has_episodes: bool) -> None:
        """Only for a batch that has no rollouts yet. An episode is not bounded by `max_tokens`."""
        if has_episodes or worst_case(settings, prompts) > self._max_bytes:
            self._expected = await asyncio.to_thread(_fewest_rollouts, settings, prompts)

    def add_rollout(self, size: int) -> None:
        """Short rollouts end first, so the estimate errs in the batch's favour."""
        first, last = (share * self._max_bytes for share in _JUDGED_BETWEEN)
        is_early = self._bytes < last
        self._rollouts, self._bytes = self._rollouts + 1, self._bytes + size
        estimate = self._bytes * self._expected // self._rollouts
        if is_early and self._bytes >= first and estimate > self._max_bytes:
            raise self._too_large(
                f"by its first {self._rollouts} rollouts, the batch needs {_mb(estimate)} or more"
            )

    def require_room_for(self, size: int) -> None:
        if size > _OVERDRAFT * self._max_bytes:
            raise self._too_large(f"the batch has grown to {_mb(size)}")

    def _too_large(self, cause: str) -> TooLarge:
        return TooLarge(
            f"{cause}, and the journal holds {_mb(self._max_bytes)}; "
            "raise --max-journal-mb, or send fewer prompts"
        )


def _fewest_rollouts(settings: BatchSettings, prompts: int) -> int:
    """What the strategy asks for if every rollout fails, every one succeeds, or every other."""
    planner = Planner(Rules.of(settings), [str(number) for number in range(prompts)])
    success = settings.success_threshold

    def rollouts(even: float, odd: float) -> int:
        return int(planner.forecast(lambda _, slots: np.where(slots % 2, odd, even)).sum())

    failure = success - 1
    return min(rollouts(failure, failure), rollouts(success, success), rollouts(success, failure))


def _mb(size: int) -> str:
    return f"{size / 2**20:,.1f} MB"
