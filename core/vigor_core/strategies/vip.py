"""VIP (arXiv 2602.01601).

It is written from a third party's description of the paper, and solved greedily, which is exact.
The trainer predicts a prompt from its own visits only. Sharing between similar prompts needs
embeddings, which only a caller of the library can give.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from vigor_core.arrays import Floats
from vigor_core.priors import Priors, Visits
from vigor_core.settings import Rollouts, refusal
from vigor_core.strategies.greedy import spend_greedily
from vigor_core.strategy import Budgeted, Cost, Round
from vigor_core.tally import Tally
from vigor_proto.batches import Prior
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT

_PASS_RATES = (0.01, 0.99)
_NOISE = 1e-4
_BANDWIDTH_SAMPLE = 1024


class Vip(Budgeted):
    """Sizes the groups to minimise the gradient's variance, from predicted pass rates."""

    name: ClassVar[str] = "vip"

    rollouts: Rollouts = 8
    """The mean for a prompt. A `budget` replaces it."""
    min_rollouts: int = Field(3, ge=3, le=MAX_ROLLOUTS_PER_PROMPT)
    """The fewest for a prompt."""
    max_rollouts: Rollouts = 32
    """The most for a prompt."""
    estimator: Literal["rloo", "dr_grpo"] = "rloo"
    """The advantage whose variance is minimised."""

    def next_round(self, batch: Tally) -> Round:
        order = batch.ranked()
        rates = np.where(batch.prior_rollouts > 0, batch.prior_mean.clip(*_PASS_RATES), 0.5)
        spare = self.total(len(batch), self.rollouts) - len(batch) * self.min_rollouts
        sizes = spend_greedily(
            spare, rates[order], self._gain, least=self.min_rollouts, most=self.max_rollouts
        )
        return Round(batch.give(order, sizes), last=True)

    def cost(self, prompts: int) -> Cost:
        self.require_budget_for(prompts, self.min_rollouts)
        total = self.total(prompts, self.rollouts)
        if total > prompts * self.max_rollouts:
            cause = f"{prompts} prompts of max_rollouts={self.max_rollouts} cannot take {total}"
            raise refusal("strategy.budget", cause)
        return Cost(total, self.max_rollouts)

    def priors(self) -> Priors:
        return LatentMeans()

    def _gain(self, p: float, n: int) -> float:
        return p * (1 - p) * (self._variance(n) - self._variance(n + 1))

    def _variance(self, n: int) -> float:
        return 1 / (n - 1) if self.estimator == "rloo" else (n - 1) / n**2

    @model_validator(mode="after")
    def _mean_is_within_bounds(self) -> Self:
        if self.budget is None and not self.min_rollouts <= self.rollouts <= self.max_rollouts:
            raise ValueError("rollouts must lie between min_rollouts and max_rollouts")
        return self


class LatentMeans(Priors):
    """VIP's Gaussian process on the logit of each pass rate.

    With `embeddings`, a visit also moves similar prompts. Without, prompts are independent.
    """

    def __init__(self, embeddings: Mapping[str, Sequence[float]] | None = None) -> None:
        super().__init__()
        self._rows = {prompt_id: row for row, prompt_id in enumerate(embeddings or {})}
        self._points = np.array(list((embeddings or {}).values()), np.float64)
        if len(self._rows) > 1:
            sample = self._points[:: 1 + len(self._points) // _BANDWIDTH_SAMPLE]
            squares = _squared_distances(sample, sample)[np.triu_indices(len(sample), 1)]
            self._bandwidth = max(float(np.median(np.sqrt(squares))), 1e-12)

    def observe(self, visits: Visits) -> None:
        rates = np.array([np.mean(correct) for correct in visits.values()]).clip(*_PASS_RATES)
        surprise = np.log(rates / (1 - rates)) - [self.records.get(key, 0.0) for key in visits]
        if len(self._rows) > 1:
            seen = [self._rows[prompt_id] for prompt_id in visits]
            squares = _squared_distances(self._points, self._points[seen])
            kernel = np.exp(-squares / (2 * self._bandwidth**2))
            weights = np.linalg.solve(kernel[seen] + _NOISE * np.eye(len(seen)), surprise)
            moves = zip(self._rows, (kernel @ weights).tolist(), strict=True)
        else:
            moves = zip(visits, (surprise / (1 + _NOISE)).tolist(), strict=True)
        for prompt_id, move in moves:
            self.records[prompt_id] = self.records.get(prompt_id, 0.0) + move

    def prior(self, prompt_id: str) -> Prior | None:
        if prompt_id not in self.records:
            return None
        return Prior(mean_reward=(1 + np.tanh(self.records[prompt_id] / 2)) / 2, rollouts=1)


def _squared_distances(a: Floats, b: Floats) -> Floats:
    squares: Floats = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
    return squares.clip(0)
