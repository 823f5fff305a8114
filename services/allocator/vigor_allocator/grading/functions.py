"""What one batch has seen of its reward functions and its judge.

It tells one that fails on some completions from one that never works, and one that is free to call
from one that may cost money.
"""

import time
from dataclasses import dataclass, field

from vigor_allocator.grading.tasks import TaskTraits
from vigor_proto import VigorError

RETRY_PAUSES_S = (0.1, 0.5, 2.0)
"""Before each further try of a function that failed, since it may have met a brief fault."""
# The shortest completions come first, and may all be odd, so a large batch needs more evidence.
_FAILED_PROMPTS, _FAILED_SHARE = 8, 1 / 4
# Each hang has cost minutes, so fewer are waited for.
_HUNG_PROMPTS = 2


@dataclass
class _Evidence:
    """On the tasks that call the same functions, and all or none of which ask the judge."""

    works: bool = False
    is_free: bool = False
    failing_since: float | None = None
    failed: set[int] = field(default_factory=set)
    hung: set[int] = field(default_factory=set)


class RewardFunctions:
    def __init__(self, prompts: int) -> None:
        # One prompt alone says nothing of the function, since its data may be at fault.
        self._enough = max(2, min(prompts, _FAILED_PROMPTS), prompts * _FAILED_SHARE)
        self._evidence: dict[tuple[tuple[str, ...], bool], _Evidence] = {}

    def may_cost_money(self, task: TaskTraits) -> bool:
        """A function is taken to, until a verdict shows that it is not async."""
        return task.asks_judge or bool(task.functions and not self._of(task).is_free)

    def succeeded(self, task: TaskTraits, *, paid: bool) -> None:
        """A single reward clears its functions for the batch."""
        evidence = self._of(task)
        evidence.works, evidence.is_free = True, not paid

    def failed(self, prompt: int, task: TaskTraits, detail: str, *, hung: bool) -> None:
        """Raises `VigorError` once they have failed on enough prompts, and scored none."""
        if (evidence := self._of(task)).works:
            return
        evidence.failed.add(prompt)
        if hung:
            evidence.hung.add(prompt)
        now = time.monotonic()
        evidence.failing_since = evidence.failing_since or now
        has_lasted = now - evidence.failing_since >= RETRY_PAUSES_S[-1]
        is_common = len(evidence.failed) >= self._enough
        if (has_lasted and is_common) or len(evidence.hung) >= _HUNG_PROMPTS:
            scorers = ["a reward function"] * bool(task.functions) + ["the judge"] * task.asks_judge
            raise VigorError(
                f"{' or '.join(scorers)} failed on {len(evidence.failed)} prompts and has scored "
                f"no completion; {detail}"
            )

    def _of(self, task: TaskTraits) -> _Evidence:
        return self._evidence.setdefault((task.functions, task.asks_judge), _Evidence())
