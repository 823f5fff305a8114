"""Two-digit sums, and the two starting models that give the benchmark its regimes."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.learning.model import Policy, answer_logprobs

_a, _b = np.divmod(np.arange(10_000), 100)
_sum = _a + _b
SUMS = np.stack([_a // 10, _a % 10, _b // 10, _b % 10, _sum % 10, _sum // 10 % 10, _sum // 100], 1)
"""Every problem as tokens: four digits, then the answer's three, units first."""

HELD_OUT, PROMPTS, _LESSONS = np.split(np.random.default_rng(0).permutation(10_000), [1000, 3048])
_CARRIES = _a % 10 + _b % 10 >= 10
_CACHE = Path(".cache/learning")


class Regime(NamedTuple):
    """How the starting model is taught, by supervised steps on sums that RL never sees."""

    carry_weight: float
    """How often a sum with a carry is shown, against one without."""
    until: float
    """The score at which teaching stops."""


REGIMES = {"mixed": Regime(1.0, until=0.25), "split": Regime(0.02, until=0.6)}


def pass_rates(policy: Policy, problems: np.ndarray) -> np.ndarray:
    """The exact chance of sampling each right answer, so evaluation adds no noise."""
    with torch.inference_mode():
        logprobs, _ = answer_logprobs(policy, torch.from_numpy(SUMS[problems]))
    return logprobs.sum(1).exp().numpy()


def starting_model(regime: str) -> Policy:
    policy = Policy()
    policy.load_state_dict(_taught(REGIMES[regime]))
    return policy


@cache
def _taught(regime: Regime) -> dict[str, torch.Tensor]:
    path = _CACHE / f"{regime.carry_weight}-{regime.until}.pt"
    if path.exists():
        return dict(torch.load(path))
    torch.manual_seed(0)
    policy, random = Policy(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    weights = np.where(_CARRIES[_LESSONS], regime.carry_weight, 1)
    while pass_rates(policy, _LESSONS[:500]).mean() < regime.until:
        for lesson in random.choice(_LESSONS, (10, 128), p=weights / weights.sum()):
            optimizer.zero_grad()
            (-answer_logprobs(policy, torch.from_numpy(SUMS[lesson]))[0].mean()).backward()
            optimizer.step()
    _CACHE.mkdir(parents=True, exist_ok=True)
    torch.save(policy.state_dict(), path)
    return policy.state_dict()
