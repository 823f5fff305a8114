"""What an audit of pruned prompts found."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from vigor_core.advantages import is_mixed
from vigor_proto.stream import Group


class Audit(NamedTuple):
    prompts: int
    mixed: int
    """Audited prompts whose further rollouts were mixed: the cuts passed over a gradient."""
    correct_by_round: dict[int, dict[int, int]]
    """For each round after which prompts were pruned: how many had each count of correct."""


def audit_of(groups: Iterable[Group]) -> Audit:
    prompts = mixed = 0
    histograms: dict[int, Counter[int]] = defaultdict(Counter)
    for group in groups:
        if audited := [rollout for rollout in group.rollouts if rollout.audit]:
            prompts += 1
            mixed += is_mixed([rollout.correctness for rollout in audited])
            pruned_after = max(rollout.round for rollout in group.rollouts if not rollout.audit)
            histograms[pruned_after][sum(rollout.correct for rollout in audited)] += 1
    by_round = {number: dict(sorted(histograms[number].items())) for number in sorted(histograms)}
    return Audit(prompts, mixed, by_round)
