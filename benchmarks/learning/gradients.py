"""Why an allocation learns faster or slower: how well one batch estimates the gradient.

Run it with `python -m benchmarks.learning.gradients`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.learning.policy import Policy
from benchmarks.learning.report import markdown
from benchmarks.learning.setups import uniform
from benchmarks.learning.tiny import starting_policy
from benchmarks.learning.training import Setup, TrainingRun

_BATCHES = 96
_SETUPS: dict[str, dict[str, Any]] = {
    "GRPO, groups of 8": {"strategy": uniform(8)},
    "VIGOR": {"strategy": {"name": "vigor"}},
    "VIGOR, random cuts": {"strategy": {"name": "vigor", "score": "random"}},
    "VIGOR, groups of 2 to 6": {
        "strategy": {"name": "vigor", "rounds": 3, "growth": 1},
        "prompts": 146,
    },
}
"""Each has 512 rollouts in a batch."""


class GradientQuality(NamedTuple):
    prompts: float
    """Prompts with a gradient in a batch."""
    distinct: float
    """The share of a batch's rollouts that differ from the others of their prompt."""
    noise: float
    """The variance of a batch's gradient, over the squared length of the mean gradient."""


def gradient_quality(policy: Policy, setup: Setup, batches: int) -> GradientQuality:
    """Over `batches` batches at the policy's present weights."""
    run, gradients, counts = TrainingRun(policy, setup, seed=0), [], []
    for step in range(1, batches + 1):
        groups = run.generate(step)
        rollouts = [answer for group in groups for answer in group.rollouts]
        counts.append((sum(any(g.advantages) for g in groups), len(set(rollouts)) / len(rollouts)))
        if batch := run.mini_batch(groups):
            objective = batch.forward() @ (batch.advantages * batch.weights)
            parts = torch.autograd.grad(objective, list(policy.parameters()))
            gradients.append(torch.cat([part.flatten() for part in parts]))
    stacked = torch.stack(gradients)
    variance = float(stacked.var(0).sum())
    # The sample mean's own variance would make every gradient look longer.
    signal = float(stacked.mean(0).square().sum()) - variance / len(stacked)
    prompts, distinct = np.mean(counts, 0).tolist()
    return GradientQuality(prompts, distinct, variance / signal)


def main() -> None:
    torch.set_num_threads(1)
    for regime in ("mixed", "split"):
        rows = []
        for name, settings in _SETUPS.items():
            setup = Setup.model_validate({"lr": 0, **settings})
            prompts, distinct, noise = gradient_quality(starting_policy(regime), setup, _BATCHES)
            rows.append([name, f"{prompts:.0f}", f"{distinct:.0%}", f"{noise:.1f}"])
        print(markdown([regime, "prompts with a gradient", "distinct", "noise"], rows), end="\n\n")


if __name__ == "__main__":
    main()
