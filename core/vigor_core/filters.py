"""Filters keep part of a group out of the loss."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from vigor_core.advantages import is_mixed
from vigor_core.arrays import ranking
from vigor_core.settings import ComparableRollouts, Settings, by_name


class Pods(Settings):
    """PODS (arXiv 2504.13818): train on the rollouts whose rewards vary most.

    It follows the authors' code. Of two subsets with equal variance, the one with fewer high
    rewards is kept.
    """

    name: ClassVar[str] = "pods"

    keep: ComparableRollouts = 8
    """Rollouts to train on in each group."""

    def chosen(self, rewards: Sequence[float], correctness: Sequence[float]) -> list[int]:
        """The indices to keep, rising. Correctness decides, and shaping only breaks its ties."""
        if len(rewards) <= self.keep:
            return list(range(len(rewards)))
        deciding = correctness if is_mixed(correctness) else rewards
        values = np.array(deciding) - min(deciding)
        rising = np.lexsort((rewards, values))
        falling = np.lexsort((-np.array(rewards), -values))
        # Entry j is for the j highest rewards with the keep - j lowest.
        total, squares = (
            np.append(0, power[falling[: self.keep]].cumsum())
            + np.append(0, power[rising[: self.keep]].cumsum())[::-1]
            for power in (values, values**2)
        )
        highest = int(ranking(self.keep * squares - total**2, np.arange(self.keep + 1))[0])
        low = rising[: self.keep - highest]
        high = falling[~np.isin(falling, low)][:highest]
        return sorted([*low.tolist(), *high.tolist()])


FILTERS = by_name(Pods)
