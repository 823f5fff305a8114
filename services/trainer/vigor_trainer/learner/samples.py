"""From a group to the rollouts that can move the weights, at 8 bytes a token."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vigor_core.advantages import RlZvp, is_mixed
from vigor_proto import Group, Rollout, VigorError
from vigor_proto.rollout import MaskedSequence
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


def shared_length(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    """The tokens with which both begin."""
    differs = np.flatnonzero(one[: len(other)] != other[: len(one)])
    return int(differs[0]) if len(differs) else min(len(one), len(other))


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """A row of tokens: a rollout, or one branch of an episode."""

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
    episode: object | None = None
    """One object for all the rows of an episode that has several."""

    @classmethod
    def of_sequence(cls, token_ids: Sequence[int]) -> Self:
        """Scores every token after the first, at no weight."""
        logprobs = np.zeros(len(token_ids) - 1, np.float32)
        return cls(encode_tokens(token_ids[:1]), encode_tokens(token_ids[1:]), None, logprobs)

    def __len__(self) -> int:
        return (len(self.prompt) + len(self.completion)) // TOKEN_BYTES

    @property
    def rollout(self) -> object:
        """The same for the rows of one rollout, and for no others."""
        return self.episode or self

    def trained(self) -> Indices:
        """The places of the tokens in the loss, counted from the prompt's start."""
        places = np.arange(len(self.prompt) // TOKEN_BYTES, len(self))
        return places if self.loss_mask is None else places[self.loss_mask]


# FSDP needs every rank in every pass, so a rank with no rows takes this, at no weight.
DUMMY_SAMPLE = TrainingSample.of_sequence([0, 0])


@dataclass(frozen=True)
class WeighedGroup:
    samples: list[TrainingSample]
    """The rows that have a gradient."""
    rollouts: int
    """In the loss, those of zero advantage included."""
    divisor: int


def weigh(
    group: Group, temperature: float, loss: LossConfig, zvp: RlZvp | None
) -> tuple[list[TrainingSample], int]:
    """The rows of every rollout in the loss, and the group's part of the loss's divisor."""
    rollouts = [r for r in group.rollouts if r.train] if group.outcome == "kept" else []
    weights, divisor = group_weights([rollout.sampled_length for rollout in rollouts], loss)
    zvp_scale = _zvp_scale(group, zvp) if zvp and rollouts else 0.0
    prompts: dict[bytes, bytes] = {}
    samples = []
    for rollout, weight in zip(rollouts, weights, strict=True):
        rows = _rows(group, rollout, prompts)
        episode = object() if len(rows) > 1 else None
        samples += [
            replace(
                row,
                # Engines report a greedy rollout's logprobs at temperature 1.
                temperature=temperature or 1.0,
                advantage=rollout.advantage,
                zvp_scale=zvp_scale,
                weight=weight,
                episode=episode,
            )
            for row in rows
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


def _rows(group: Group, rollout: Rollout, prompts: dict[bytes, bytes]) -> list[TrainingSample]:
    """One for each sequence with a token in the loss. Equal prompts become one, in `prompts`."""
    rows, sequences = [], rollout.sequences(group.prompt_token_ids)
    starts = _prompt_lengths(rollout, sequences) if rollout.turns else [len(group.prompt_token_ids)]
    for sequence, start in zip(sequences, starts, strict=True):
        if not start:
            raise VigorError(
                f"rollout {rollout.index} of the prompt {group.prompt_id!r} follows no prompt "
                "tokens"
            )
        mask = np.frombuffer(sequence.loss_mask, np.bool_)
        if len(trained := np.flatnonzero(mask)):
            prompt, own = sequence.token_ids[:start].tobytes(), slice(start, trained[-1] + 1)
            row = TrainingSample(
                prompts.setdefault(prompt, prompt),
                sequence.token_ids[own].tobytes(),
                loss_mask=None if mask[own].all() else mask[own].copy(),
                engine_logprobs=np.asarray(sequence.logprobs, np.float32)[trained],
            )
            rows.append(row)
    return rows


def _prompt_lengths(episode: Rollout, branches: list[MaskedSequence]) -> list[int]:
    """Where to cut each branch. Any cut before its first sampled token gives the same loss.

    Packing shares tokens only among rows of one prompt. So the prompt is the first turn's context,
    or what it has in common with the branches before it, if that is most of theirs. The second is
    the case where an agent rewrites the end of its history at each turn.
    """
    openings: list[int] = []
    for turn in episode.turns:
        openings.append(turn.context_tokens if turn.parent is None else openings[turn.parent])
    parents = {turn.parent for turn in episode.turns}
    lengths = [length for place, length in enumerate(openings) if place not in parents]
    tokens, first = [np.frombuffer(branch.token_ids, np.int32) for branch in branches], 0
    for place in range(1, len(branches)):
        shared = shared_length(tokens[first][: lengths[first]], tokens[place][: lengths[place]])
        if 2 * shared > lengths[first]:
            lengths[first : place + 1] = [shared] * (place + 1 - first)
        else:
            first = place
    return lengths


def _zvp_scale(group: Group, zvp: RlZvp) -> float:
    rollouts = [rollout for rollout in group.rollouts if not rollout.audit]
    rewards = [rollout.reward for rollout in rollouts]
    # A flat group has advantages of its own where it borrowed a correct response.
    if len(rewards) < 2 or is_mixed(rewards) or any(r.advantage for r in rollouts):
        return 0.0
    return zvp.alpha if all(rollout.correct for rollout in rollouts) else -zvp.alpha
