"""Token losses and their weights, as pure functions.

Every tensor is flat: one entry for each trained token, rollout after rollout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vigor_trainer.config.learning import LossConfig

_MAX_EXPONENT = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class TokenTensors:
    logprobs: Tensor
    """Under the current weights. The only tensor with a gradient."""
    advantages: Tensor
    rollout: Tensor
    """Which rollout each token belongs to, counted from 0."""
    old_logprobs: Tensor
    """Before the first update of the step in which the rollout was fresh."""
    engine_logprobs: Tensor | None = None
    """Recorded at generation. The corrections need them."""
    reference_logprobs: Tensor | None = None
    """Under the starting model. The KL penalty needs them."""
    has_ratio: Tensor | None = None
    """Where false, the ratio is 1 whatever `old_logprobs` says. None means true everywhere."""
    rollout_log_ratios: Tensor | None = None
    """The mean log ratio of a rollout that has tokens elsewhere too, and NaN for the others."""


def token_losses(tokens: TokenTensors, loss: LossConfig) -> Tensor:
    losses = _policy_losses(tokens, loss)
    if loss.correction in ("truncated", "decoupled"):
        if tokens.engine_logprobs is None:
            raise ValueError(f"the {loss.correction} correction needs the engine's logprobs")
        losses = losses * _correction(_ratio(tokens.old_logprobs - tokens.engine_logprobs), loss)
    if loss.kl:
        if tokens.reference_logprobs is None:
            raise ValueError("the KL penalty needs the starting model's logprobs")
        losses = losses + loss.kl * kl_estimates(tokens.logprobs, tokens.reference_logprobs)
    return losses


def kl_estimates(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator, which is never negative."""
    gap = (reference_logprobs - logprobs).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
    return (gap.expm1() - gap).clamp(max=_MAX_KL)


def zvp_advantages(
    entropies: Tensor, rollout: Tensor, scales: Tensor, known_highest: Tensor | None = None
) -> Tensor:
    """RL-ZVP. A token's scale is +alpha in an all-correct group, -alpha in an all-wrong one."""
    highest = _over_rollout(entropies, rollout, "amax", known_highest)
    return scales * torch.where(scales > 0, entropies, highest - entropies)


def group_weights(lengths: Sequence[int], loss: LossConfig) -> tuple[list[float], int]:
    """The weight of a token in each of a group's rollouts, and the group's part of the divisor.

    A mini-batch's loss is the weighted sum of its token losses over the sum of these parts. The
    divisor is kept separate so that a group can be trained on before the others have arrived.
    """
    rollouts = sum(length > 0 for length in lengths)
    if loss.weighting == "token":
        return [1.0] * len(lengths), sum(lengths)
    sharing, part = (rollouts, min(rollouts, 1)) if loss.weighting == "prompt" else (1, rollouts)
    return [1 / (sharing * (loss.fixed_length or n)) if n else 0.0 for n in lengths], part


@torch.no_grad()
def count_clipped(tokens: TokenTensors, loss: LossConfig) -> int:
    """The tokens with an advantage whose ratio the loss clips or caps."""
    ratio = _policy_ratio(tokens, loss)
    return int(
        ((_bounded(ratio, tokens.advantages, loss) != ratio) & (tokens.advantages != 0)).sum()
    )


def _policy_losses(tokens: TokenTensors, loss: LossConfig) -> Tensor:
    ratio = _bounded(_policy_ratio(tokens, loss), tokens.advantages, loss)
    if loss.name == "cispo":
        return -ratio.detach() * tokens.advantages * tokens.logprobs
    return -tokens.advantages * ratio


def _policy_ratio(tokens: TokenTensors, loss: LossConfig) -> Tensor:
    old_logprobs = tokens.old_logprobs
    if tokens.has_ratio is not None:
        old_logprobs = torch.where(tokens.has_ratio, old_logprobs, tokens.logprobs.detach())
    log_ratio = tokens.logprobs - old_logprobs
    if loss.name == "gspo":
        # The rollout's ratio as the value, and the token's own gradient: tokens of one rollout
        # can differ in advantage and correction. Where they do not, this is plain GSPO.
        mean = _over_rollout(log_ratio.detach(), tokens.rollout, "mean", tokens.rollout_log_ratios)
        log_ratio = mean + (log_ratio - log_ratio.detach())
    return _ratio(log_ratio)


def _bounded(ratio: Tensor, advantages: Tensor, loss: LossConfig) -> Tensor:
    if loss.name == "cispo":
        return ratio.clamp(max=loss.cispo_cap)
    floored = ratio.clamp(1 - loss.clip_low, loss.dual_clip if loss.name == "clipped" else None)
    return torch.where(advantages < 0, floored, ratio.clamp(max=1 + loss.clip_high))


def _correction(ratio: Tensor, loss: LossConfig) -> Tensor:
    if loss.correction == "truncated":
        return ratio.clamp(max=loss.truncated_cap)
    return ratio * (ratio <= loss.decoupled_bound)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()


def _over_rollout(values: Tensor, rollout: Tensor, reduce: str, known: Tensor | None) -> Tensor:
    """Gives each token the mean or the maximum of its rollout, or `known` where that is not NaN."""
    reduced = values.new_zeros(int(rollout.max()) + 1)
    found = reduced.scatter_reduce(0, rollout, values, reduce, include_self=False)[rollout]
    return found if known is None else torch.where(known.isnan(), found, known)
