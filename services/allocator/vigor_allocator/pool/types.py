"""What passes between the pool and the batches that use it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from vigor_proto.batches import Sampling
from vigor_proto.errors import VigorError


class PromptError(VigorError):
    """No engine can ever serve this prompt. The rest of its batch goes on."""


class PromptTooLong(PromptError):
    """It leaves no room in the model's context."""


class PoolError(VigorError):
    """The batch cannot go on, and waiting will not help."""


@dataclass(slots=True)
class Priority:
    """How urgent a slot is. The slot carries it into each queue in which it waits."""

    needed: bool = False
    """The plan needs the slot. Until then it is a guess of look-ahead."""
    started: bool = False
    """It has reached an engine, so it may no longer be withdrawn."""
    _on_promotion: Callable[[], None] | None = None

    def promote(self) -> None:
        self.needed = True
        self.when_needed(self._on_promotion)

    def when_needed(self, callback: Callable[[], None] | None) -> None:
        """Calls back now, or at promotion. It replaces any earlier callback."""
        self._on_promotion = None if self.needed else callback
        if self.needed and callback:
            callback()


class BatchRegistry(Protocol):
    """What a policy update needs of the journal, for the batches of every replica."""

    async def is_open(self, batch_id: str) -> bool:
        """False once it has ended or is unknown, so that a dead owner's pin can be dropped."""

    async def cancel_all(self, reason: str) -> None:
        """Cancels every open batch, for a new run."""


def lost_version(pinned: int, current: int) -> PoolError:
    return PoolError(
        f"the batch is pinned to policy version {pinned}, and the engines now hold {current}; "
        "submit it again under a new id"
    )


def sampling_warnings(sampling: Sampling) -> list[str]:
    if sampling.top_p == 1:
        return []
    return [
        f"sampling.top_p is {sampling.top_p}: tokens come from a truncated distribution, and "
        "engines differ on whether its logprobs are renormalised, so importance ratios are "
        "biased. Use 1 for rollouts that are trained on"
    ]
