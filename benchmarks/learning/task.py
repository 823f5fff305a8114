"""Two-digit sums, and the starting models that give the benchmark its regimes."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.learning.model import DIGITS, PROMPT_TOKENS, Policy, answer_logprobs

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


REGIMES = {
    "mixed": Regime(1.0, until=0.25),
    "split": Regime(0.02, until=0.6),
    "open": Regime(1.0, until=0.25),
}
"""In `open` only the tens digit is graded, and the model is taught to vary the other two: a prompt
has a hundred likely correct answers, as a real one has many wordings."""


def rewards_of(regime: str, answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Both hold each row's tokens read as one number."""
    right: np.ndarray = (
        answers // 10 % 10 == truth // 10 % 10 if regime == "open" else answers == truth
    )
    return right.astype(float)


def score(regime: str, policy: Policy, problems: np.ndarray = HELD_OUT) -> float:
    rates = tens_pass_rates if regime == "open" else pass_rates
    return float(rates(policy, problems).mean())


def tens_pass_rates(policy: Policy, problems: np.ndarray) -> np.ndarray:
    """The exact chance of the right tens digit, after any units digit."""
    rows = torch.from_numpy(SUMS[problems].repeat(DIGITS, axis=0))
    rows[:, PROMPT_TOKENS] = torch.arange(len(rows)) % DIGITS
    with torch.inference_mode():
        distributions: torch.Tensor = policy(rows[:, : PROMPT_TOKENS + 1], wanted=2)
    logprobs = distributions.gather(2, rows[:, PROMPT_TOKENS:-1, None])[..., 0]
    return logprobs.sum(1).exp().view(-1, DIGITS).sum(1).numpy()


def pass_rates(policy: Policy, problems: np.ndarray) -> np.ndarray:
    """The exact chance of sampling each right answer, so evaluation adds no noise."""
    with torch.inference_mode():
        logprobs, _ = answer_logprobs(policy, torch.from_numpy(SUMS[problems]))
    return logprobs.sum(1).exp().numpy()


def starting_model(regime: str) -> Policy:
    policy = Policy()
    policy.load_state_dict(_taught(regime))
    return policy


@cache
def _taught(regime: str) -> dict[str, torch.Tensor]:
    path = _CACHE / f"{regime}.pt"
    if path.exists():
        return dict(torch.load(path))
    torch.manual_seed(0)
    policy, random = Policy(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    weights = np.where(_CARRIES[_LESSONS], REGIMES[regime].carry_weight, 1)
    while score(regime, policy, _LESSONS[:500]) < REGIMES[regime].until:
        for lesson in random.choice(_LESSONS, (10, 128), p=weights / weights.sum()):
            rows = SUMS[lesson]
            if regime == "open":
                rows[:, [-3, -1]] = random.integers(DIGITS, size=(len(rows), 2))
            optimizer.zero_grad()
            (-answer_logprobs(policy, torch.from_numpy(rows))[0].mean()).backward()
            optimizer.step()
    _CACHE.mkdir(parents=True, exist_ok=True)
    torch.save(policy.state_dict(), path)
    return policy.state_dict()
