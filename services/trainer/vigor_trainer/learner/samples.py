"""From a group to the rollouts that can move the weights, at 8 bytes a token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vigor_core.advantages import RlZvp, is_mixed
from vigor_proto import Group, Rollout, VigorError
from vigor_trainer.config.learning import LossConfig
from vigor_trainer.learner.objective import group_weights

Indices = NDArray[np.int64]
Logprobs = NDArray[np.float32]
TOKEN_BYTES = 4
_NO_LOGPROBS = np.zeros(0, np.float32)


def encode_tokens(token_ids: Sequence[int]) -> bytes:
    """Bytes are as small as an array, and can also be sorted and used as keys."""
    return np.asarray(token_ids, np.int32).tobytes()


def decode_tokens(tokens: bytes) -> NDArray[np.int32]:
    return np.frombuffer(tokens, np.int32)


@dataclass(frozen=True, eq=False)
class TrainingSample:
    prompt: bytes
    """From `encode_tokens`. The samples of a group share one object."""
    completion: bytes
    """Up to its last token in the loss."""
    loss_mask: NDArray[np.bool_] | None = None
    """Over the completion. None means every token."""
    engine_logprobs: Logprobs = field(default_factory=lambda: _NO_LOGPROBS)
    """One for each token in the loss."""
    temperature: float = 1.0
    advantage: float = 0.0
    zvp_scale: float = 0.0
    weight: float = 0.0
    old_logprobs: Logprobs = field(default_factory=lambda: _NO_LOGPROBS)
    """Only for replay: the trainer's logprobs before the step that first trained on the sample."""
    has_ratio: bool = True
    """Only for replay: what `vigor_core.replays_with_ratio` says of the sample."""

    @classmethod
    def of_sequence(cls, token_ids: Sequence[int]) -> Self:
        """Scores every token after the first, at no weight."""
        logprobs = np.zeros(len(token_ids) - 1, np.float32)
        return cls(encode_tokens(token_ids[:1]), encode_tokens(token_ids[1:]), None, logprobs)

    def __len__(self) -> int:
        return (len(self.prompt) + len(self.completion)) // TOKEN_BYTES

    def trained(self) -> Indices:
        """The places of the tokens in the loss, counted from the prompt's start."""
        places = np.arange(len(self.prompt) // TOKEN_BYTES, len(self))
        return places if self.loss_mask is None else places[self.loss_mask]


@dataclass(frozen=True)
class WeighedGroup:
    samples: list[TrainingSample]
    """The rollouts that have a gradient."""
    rollouts: int
    """In the loss, those of zero advantage included."""
    divisor: int


def weigh(
    group: Group, temperature: float, loss: LossConfig, zvp: RlZvp | None
) -> tuple[list[TrainingSample], int]:
    """Every rollout in the loss, and the group's part of the loss's divisor."""
    rollouts = [r for r in group.rollouts if r.train] if group.outcome == "kept" else []
    places = [_trained_places(group, rollout) for rollout in rollouts]
    weights, divisor = group_weights([len(trained) for trained in places], loss)
    zvp_scale = _zvp_scale(group, zvp) if zvp and rollouts else 0.0
    prompt = encode_tokens(group.prompt_token_ids)
    samples = [
        TrainingSample(
            prompt,
            b"".join(span.token_ids for span in rollout.spans)[: TOKEN_BYTES * (trained[-1] + 1)],
            loss_mask=None if len(trained) == trained[-1] + 1 else np.bincount(trained) > 0,
            engine_logprobs=sampled_logprobs(rollout),
            # Engines report a greedy rollout's logprobs at temperature 1.
            temperature=temperature or 1.0,
            advantage=rollout.advantage,
            zvp_scale=zvp_scale,
            weight=weight,
        )
        for rollout, trained, weight in zip(rollouts, places, weights, strict=True)
        if len(trained)
    ]
    if not all(np.isfinite(sample.engine_logprobs).all() for sample in samples):
        raise VigorError(
            f"an engine gave the prompt {group.prompt_id!r} a logprob that is not a finite number"
        )
    return samples, divisor


def has_gradient(sample: TrainingSample, loss: LossConfig) -> bool:
    return bool(sample.advantage or sample.zvp_scale or loss.kl)


def sampled_logprobs(rollout: Rollout) -> Logprobs:
    sampled = [span.logprobs for span in rollout.spans if span.is_sampled]
    return np.concatenate(sampled, dtype=np.float32)


def _trained_places(group: Group, rollout: Rollout) -> Indices:
    if not group.prompt_token_ids:
        raise VigorError(
            f"rollout {rollout.index} of the prompt {group.prompt_id!r} follows no prompt tokens"
        )
    lengths = [len(span.token_ids) for span in rollout.spans]
    return np.flatnonzero(np.repeat([span.is_sampled for span in rollout.spans], lengths))


def _zvp_scale(group: Group, zvp: RlZvp) -> float:
    rollouts = [rollout for rollout in group.rollouts if not rollout.audit]
    rewards = [rollout.reward for rollout in rollouts]
    # A flat group has advantages of its own where it borrowed a correct response.
    if len(rewards) < 2 or is_mixed(rewards) or any(r.advantage for r in rollouts):
        return 0.0
    return zvp.alpha if all(rollout.correct for rollout in rollouts) else -zvp.alpha
