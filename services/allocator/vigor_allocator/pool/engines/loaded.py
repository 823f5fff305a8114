"""What an engine holds.

An engine knows one thing about its weights: a *label*, the text that it reports as its weight
version. The label outlives the allocator, and a restart of the engine resets it. So the allocator's
record of an engine, `LoadedWeights`, is true for as long as the engine still shows that label.
"""

import re

import msgspec

LAUNCH_LABEL = "default"
"""What an engine reports after it starts. Once it has loaded a version, the label is its number."""
UNVERIFIED_LABEL = "unverified"
"""The weights are half loaded, failed a check, or are a probe. No allocator may adopt them."""
RECEIVING_LABEL = "receiving"
"""vLLM has a broadcast's update open, which must be closed before any other load."""
RESTART_LABEL = "restart-needed"
"""A failed load has left the engine in a state that no later load is sure to repair. Nothing but a
restart clears it, and the deployments watch for it."""
UNTRUSTED_LABELS = (UNVERIFIED_LABEL, RECEIVING_LABEL, RESTART_LABEL)
ASLEEP_PREFIX = "asleep:"
LAUNCH_BASE = "launch"
"""The `base` of an engine that still has the weights that it was started with."""


class LoadedWeights(msgspec.Struct, frozen=True):
    """The weights with which an engine passed its checks."""

    id: str
    """The `Weights.id` of that policy."""
    version: int
    label: str | None
    """None if the engine has no route for a label."""
    run: str | None = None
    base: str | None = None
    """Names the weights beneath any LoRA adapter, so that the next adapter need not reload them."""
    lora: str | None = None
    """The name of the LoRA adapter, which every request must give."""
    canary_gap: float | None = None
    canary_digest: str | None = None
    """A hash of its logprobs for the canary. The same hash for another version shows a load that
    did nothing."""


def version_in(label: str | None) -> int | None:
    found = re.fullmatch(f"(?:{ASLEEP_PREFIX})?([0-9]{{1,16}})", label or "")
    return int(found[1]) if found else None
