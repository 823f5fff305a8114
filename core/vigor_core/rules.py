"""A request's strategy, filter and advantage: validated, and checked against each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vigor_core.advantages import ADVANTAGES, Advantage, DrGrpo, Grpo, McGrpo, RlZvp
from vigor_core.arrays import bounded
from vigor_core.filters import FILTERS, Pods
from vigor_core.registry import STRATEGIES
from vigor_core.settings import build, refusal
from vigor_core.strategy import Budgeted, Cost, Strategy
from vigor_proto.base import Method
from vigor_proto.batches import Allocation
from vigor_proto.limits import MAX_ROLLOUTS_PER_BATCH, MAX_ROLLOUTS_PER_PROMPT


@dataclass(frozen=True)
class Rules:
    strategy: Strategy
    advantage: Advantage
    filter: Pods | None = None
    success_threshold: float = 1.0

    @classmethod
    def of(cls, allocation: Allocation) -> Self:
        """Raises `SettingsError`, which names the field at fault."""
        strategy = build("strategy", allocation.strategy, STRATEGIES)
        advantage = build("advantage", allocation.advantage, ADVANTAGES)
        # The default advantage gives way to the one that such a strategy is defined with.
        if strategy.subsamples and advantage == Grpo():
            advantage = DrGrpo()
        chosen = build("filter", allocation.filter, FILTERS) if allocation.filter else None
        return cls(strategy, advantage, chosen, allocation.success_threshold)

    def __post_init__(self) -> None:
        strategy, advantage = self.strategy, self.advantage
        if strategy.subsamples and self.filter:
            raise refusal("filter", f"{strategy.name} already chooses the rollouts to train on")
        if strategy.subsamples and not isinstance(advantage, DrGrpo):
            cause = f"{strategy.name} centres on all its rollouts, without scaling; use dr_grpo"
            raise refusal("advantage", cause)
        if strategy.drops_flat_groups and isinstance(advantage, RlZvp):
            cause = f"rl_zvp learns from flat groups, which {strategy.name} drops"
            raise refusal("advantage", cause)
        thinning = self.filter or (advantage if isinstance(advantage, McGrpo) else None)
        if isinstance(strategy, Budgeted) and strategy.budget and thinning:
            cause = f"cannot be exact, since {thinning.name} leaves rollouts out of training"
            raise refusal("strategy.budget", cause)

    def resolved(self) -> dict[str, Method | None]:
        """`strategy`, `advantage` and `filter`, with every default filled in."""
        return {
            "strategy": self.strategy.as_method(),
            "advantage": self.advantage.as_method(),
            "filter": self.filter.as_method() if self.filter else None,
        }

    def cost(self, prompts: int) -> Cost:
        """The most that a batch can ask for. Raises `SettingsError` if that is past a limit."""
        if prompts < 1:
            raise refusal("prompts", "a batch needs at least one prompt")
        cost = self.strategy.cost(prompts)
        if cost.largest_group > MAX_ROLLOUTS_PER_PROMPT:
            raise refusal(
                "strategy",
                f"a prompt could get {cost.largest_group} rollouts; "
                f"the limit is {MAX_ROLLOUTS_PER_PROMPT}",
            )
        if cost.rollouts > MAX_ROLLOUTS_PER_BATCH:
            raise refusal(
                "strategy",
                f"{prompts} prompts could need {cost.rollouts} rollouts; the limit is "
                f"{MAX_ROLLOUTS_PER_BATCH}, so send fewer prompts",
            )
        return cost

    def finish(
        self, rewards: Sequence[float], correctness: Sequence[float] | None = None
    ) -> tuple[list[float], list[bool]]:
        """A kept group's advantages, and which of its rollouts to train on."""
        correctness = rewards if correctness is None else correctness
        values, solved = bounded(np.array([rewards, correctness], np.float64)).tolist()
        compared = self.filter.chosen(values, solved) if self.filter else range(len(values))
        sample = [values[index] for index in compared]
        left_out = self.advantage.left_out(sample)
        wanted = self.strategy.subsample(np.array(correctness) >= self.success_threshold).tolist()
        advantages, train = [0.0] * len(values), [False] * len(values)
        scores = self.advantage.scores_of_shaped(sample, [solved[index] for index in compared])
        for place, score in enumerate(scores):
            index = compared[place]
            if wanted[index] and place != left_out:
                advantages[index], train[index] = score, True
        return advantages, train
