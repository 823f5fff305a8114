"""What the loop keeps of a step's groups once the learner has had them: no tokens."""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from vigor_proto import Group, Rollout, Span
from vigor_trainer.learner.samples import sampled_logprobs


class StepResults:
    def __init__(self, prompt_ids: Sequence[str]) -> None:
        self._places = {prompt_id: place for place, prompt_id in enumerate(prompt_ids)}
        self._groups: dict[int, Group] = {}
        self.lengths: dict[str, list[int]] = {}
        """By prompt: the sampled tokens of each of its rollouts, apart from an audit's."""
        self._first_round_logprobs: dict[int, tuple[float, int]] = {}
        """By place: the sum over the sampled tokens of the group's first round, and their count."""

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, group: Group) -> None:
        place = self._places[group.prompt_id]
        self._groups[place] = _without_tokens(group)
        self.lengths[group.prompt_id] = [r.sampled_length for r in group.rollouts if not r.audit]
        self._first_round_logprobs[place] = _first_round_logprobs(group)

    @property
    def entropy(self) -> float | None:
        """Minus the mean logprob of the sampled tokens, which estimates the policy's entropy.

        Only first rounds count, since later rounds favour some prompts.
        """
        sums = self._first_round_logprobs.values()
        tokens = sum(count for _, count in sums)
        entropy = -math.fsum(total for total, _ in sums) / tokens if tokens else math.nan
        return entropy if math.isfinite(entropy) else None

    @property
    def groups(self) -> list[Group]:
        """In the request's order, with their tokens, logprobs and text emptied."""
        return [self._groups[place] for place in sorted(self._groups)]


def _first_round_logprobs(group: Group) -> tuple[float, int]:
    total, count = 0.0, 0
    for rollout in group.rollouts:
        if not rollout.audit and rollout.round == group.rollouts[0].round:
            logprobs = sampled_logprobs(rollout)
            total, count = total + float(logprobs.sum(dtype=np.float64)), count + len(logprobs)
    return total, count


def _emptied(rollout: Rollout) -> Rollout:
    spans = [Span(array("i"), array("f"), span.policy_version) for span in rollout.spans]
    # Built anew, since a copy would keep any lists of tokens that have been read.
    return Rollout(**dict(rollout) | {"spans": spans, "text": "", "detail": None})


def _without_tokens(group: Group) -> Group:
    rollouts = [_emptied(rollout) for rollout in group.rollouts]
    return group.model_copy(update={"prompt_token_ids": [], "rollouts": rollouts})
