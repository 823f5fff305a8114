"""What passes between the pool and the scheduler."""

from array import array
from typing import Literal, Protocol

import msgspec

from vigor_proto.batches import Sampling
from vigor_proto.errors import VigorError


class PromptError(VigorError):
    """No engine can ever serve this prompt. The rest of its batch goes on."""


class PoolError(VigorError):
    """The batch cannot go on, and waiting will not help."""


class Sample(msgspec.Struct, gc=False):
    """One finished generation, from weights whose version the engine has confirmed."""

    token_ids: "array[int]"
    """32 bits each."""
    logprobs: "array[float]"
    """Finite, 64 bits each, one for each token."""
    text: str
    finish_reason: Literal["stop", "length"]
    policy_version: int
    """Of every token: an update waits for running requests, so none spans two versions."""


class OpenBatches(Protocol):
    """What a policy update needs of the journal, for the batches of every replica."""

    async def is_open(self, batch_id: str) -> bool:
        """False once it has ended or is unknown, so that a dead owner's pin can be dropped."""

    async def cancel_all(self, reason: str) -> None:
        """Cancels every open batch, for a new run."""


def sampling_warnings(sampling: Sampling) -> list[str]:
    if sampling.top_p == 1:
        return []
    return [
        f"sampling.top_p is {sampling.top_p}: tokens come from a truncated distribution, and "
        "engines differ on whether its logprobs are renormalised, so importance ratios are "
        "biased. Use 1 for rollouts that are trained on"
    ]
