"""From a group to the rollouts that can move the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from vigor_core.advantages import is_mixed
from vigor_proto import Group, Rollout, VigorError
from vigor_trainer.config.learning import LossConfig
from vigor_trainer.learner.objective import group_weights


@dataclass(frozen=True)
class Sample:
    token_ids: tuple[int, ...]
    """The prompt, then the completion."""
    prompt_length: int
    trained: Sequence[int]
    """The places in `token_ids` of the tokens in the loss."""
    engine_logprobs: Sequence[float] = ()
    """One for each of those."""
    temperature: float = 1.0
    advantage: float = 0.0
    zvp_scale: float = 0.0
    weight: float = 0.0


@dataclass(frozen=True)
class WeighedGroup:
    samples: list[Sample]
    """Every rollout in the loss, those of zero advantage included."""
    divisor: int


@dataclass(frozen=True)
class Zvp:
    alpha: float
    success_threshold: float


def weigh(group: Group, temperature: float, loss: LossConfig, zvp: Zvp | None) -> WeighedGroup:
    rollouts = [r for r in group.rollouts if r.train] if group.outcome == "kept" else []
    places = [_trained_places(group, rollout) for rollout in rollouts]
    weights, divisor = group_weights([len(trained) for trained in places], loss)
    zvp_scale = _zvp_scale(group, zvp) if zvp and rollouts else 0.0
    start = len(group.prompt_token_ids)
    samples = [
        Sample(
            token_ids=(*group.prompt_token_ids, *rollout.token_ids[: trained[-1] + 1]),
            prompt_length=start,
            trained=[start + place for place in trained],
            engine_logprobs=[rollout.logprobs[place] for place in trained],
            # Engines report a greedy rollout's logprobs at temperature 1.
            temperature=temperature or 1.0,
            advantage=rollout.advantage,
            zvp_scale=zvp_scale,
            weight=weight,
        )
        for rollout, trained, weight in zip(rollouts, places, weights, strict=True)
        if trained
    ]
    return WeighedGroup(samples, divisor)


def with_gradient(groups: Sequence[WeighedGroup], loss: LossConfig) -> list[Sample]:
    samples = (sample for group in groups for sample in group.samples)
    return [sample for sample in samples if sample.advantage or sample.zvp_scale or loss.kl]


def _trained_places(group: Group, rollout: Rollout) -> list[int]:
    mask = [1] * len(rollout.token_ids) if rollout.loss_mask is None else rollout.loss_mask
    where = f"rollout {rollout.index} of the prompt {group.prompt_id!r}"
    if not len(rollout.token_ids) == len(rollout.logprobs) == len(mask):
        raise VigorError(
            f"{where} has {len(rollout.token_ids)} tokens, {len(rollout.logprobs)} logprobs "
            f"and a loss mask of {len(mask)}"
        )
    if not group.prompt_token_ids:
        raise VigorError(f"{where} follows no prompt tokens")
    return [place for place, counts in enumerate(mask) if counts]


def _zvp_scale(group: Group, zvp: Zvp) -> float:
    rollouts = [rollout for rollout in group.rollouts if not rollout.audit]
    rewards = [rollout.reward for rollout in rollouts]
    # A flat group has advantages of its own where it borrowed a correct response.
    if len(rewards) < 2 or is_mixed(rewards) or any(r.advantage for r in rollouts):
        return 0.0
    return zvp.alpha if min(rewards) >= zvp.success_threshold else -zvp.alpha
