"""Notices a shaped reward that never reaches the threshold, so that no rollout is correct."""

from vigor_allocator.grading.tasks import TaskTraits
from vigor_allocator.journal.records import Score
from vigor_proto.rewards import correctness_of


class ThresholdWatch:
    def __init__(self, success_threshold: float) -> None:
        self._threshold = success_threshold
        self._ranges: dict[str, tuple[float, float]] = {}

    def record(self, task: TaskTraits, score: Score) -> None:
        if source := task.decided_by:
            value = correctness_of(score.reward, score.rewards)
            least, most = self._ranges.get(source, (value, value))
            self._ranges[source] = min(least, value), max(most, value)

    def warnings(self) -> list[str]:
        """Rewards that are all one value of 0 or less are simply wrong answers."""
        return [
            f"in a whole batch, no reward from {source} reached batch.success_threshold "
            f"({self._threshold:g}), so strategies, selectors and pass@k count every rollout as "
            "wrong; if some are right, give a part named `correct` that is 1 for those, or lower "
            "the threshold"
            for source, (least, most) in self._ranges.items()
            if most < self._threshold and (most > 0 or least < most)
        ]
