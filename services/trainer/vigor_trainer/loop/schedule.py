"""How far generation runs ahead of training. Step N trains version N - 1 into version N."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The bound holds by waiting: a batch starts only once its oldest version is loaded, and its
    step waits for all of it. No rollout is ever dropped for being slow."""

    max_staleness: int

    @property
    def pins_policy(self) -> bool:
        """Whether a push waits for running rollouts. Otherwise it interrupts them."""
        return self.max_staleness == 0

    def in_flight(self, step: int) -> range:
        """The steps whose batches are submitted by the time that `step` begins."""
        return range(step, step + self.max_staleness + 1)

    def oldest_version(self, step: int) -> int:
        """The oldest policy version that may write a token of that step's batch."""
        return max(0, step - 1 - self.max_staleness)
