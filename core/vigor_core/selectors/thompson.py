"""Thompson sampling on each prompt's pass rate."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from vigor_core.priors import Visits, add_decayed
from vigor_core.selectors.selector import Pool, Selector
from vigor_core.settings import Share


class Thompson(Selector):
    """Draws a pass rate for each candidate from its posterior, and takes those nearest a half."""

    name: ClassVar[str] = "thompson"

    candidates: int = Field(4, ge=1, le=1024)
    """Candidates for each place in the batch."""
    decay: Share = 0.7
    """What a visit leaves of the earlier ones' evidence."""

    def select(self, pool: Pool, count: int) -> list[str]:
        ids = pool.stream.take(self.candidates * count)
        wins, losses = np.array([pool.records.get(key, (0, 0)) for key in ids]).T
        q = pool.random().beta(0.5 + wins, 0.5 + losses)
        return pool.best(ids, q * (1 - q), count)

    def observe(self, pool: Pool, visits: Visits) -> None:
        add_decayed(pool.records, visits, self.decay)
