"""What a step reports, and when those figures stop the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from vigor_proto import VigorError
from vigor_trainer.config.learning import TrainerConfig
from vigor_trainer.learner.objective import Tokens, kl_estimates


@dataclass(frozen=True)
class StepStats:
    """A figure is None where the step had nothing to measure it on."""

    lr: float
    loss: float | None
    """The mean over mini-batches, as is `grad_norm`."""
    grad_norm: float | None
    """Before clipping."""
    logprob_gap: float | None
    """The mean distance between the engine's logprobs and the trainer's before this step."""
    logprob_gap_max: float | None
    kl: float | None
    """From the starting model, for each token, if there is a KL penalty."""
    trained_tokens: int
    """Completion tokens whose loss was computed."""
    forward_tokens: int
    """Tokens that went through the model for them, prompts included."""


@dataclass
class Tally:
    """One rank's sums over a step."""

    gap_sum: float = 0.0
    gap_max: float = 0.0
    gap_tokens: int = 0
    kl_sum: float = 0.0
    trained_tokens: int = 0
    forward_tokens: int = 0

    def count_gaps(self, gaps: Tensor) -> None:
        self.gap_sum += float(gaps.abs().sum())
        self.gap_max = max(self.gap_max, float(gaps.abs().max()))
        self.gap_tokens += len(gaps)

    def count_pass(self, tokens: Tokens, forward_tokens: int) -> None:
        self.trained_tokens += len(tokens.logprobs)
        self.forward_tokens += forward_tokens
        if tokens.engine_logprobs is not None:
            self.count_gaps(tokens.old_logprobs - tokens.engine_logprobs)
        if tokens.reference_logprobs is not None:
            estimates = kl_estimates(tokens.logprobs.detach(), tokens.reference_logprobs)
            self.kl_sum += float(estimates.sum())


def summarize(
    tallies: Sequence[Tally], updates: Sequence[tuple[float, float]], lr: float, has_kl: bool
) -> StepStats:
    """Takes each rank's tally, and each update's loss and gradient norm."""
    gap = _mean_gap(tallies)
    trained = sum(tally.trained_tokens for tally in tallies)
    return StepStats(
        lr=lr,
        loss=fmean(loss for loss, _ in updates) if updates else None,
        grad_norm=fmean(norm for _, norm in updates) if updates else None,
        logprob_gap=gap,
        logprob_gap_max=None if gap is None else max(tally.gap_max for tally in tallies),
        kl=sum(tally.kl_sum for tally in tallies) / trained if has_kl and trained else None,
        trained_tokens=trained,
        forward_tokens=sum(tally.forward_tokens for tally in tallies),
    )


def require_sane(loss: float, tallies: Sequence[Tally], config: TrainerConfig) -> None:
    """Called before each update, so that a wild one never reaches the weights."""
    if (gap := _mean_gap(tallies)) is not None and not gap <= config.max_logprob_gap:
        raise VigorError(
            f"the engine's and the trainer's logprobs differ by {gap:.3g} on average, over "
            f"trainer.max_logprob_gap ({config.max_logprob_gap:g}); the engines may hold other "
            "weights, or report logprobs without the sampling temperature"
        )
    if not abs(loss) <= config.max_loss:
        raise VigorError(
            f"the loss is {loss:.3g}, outside trainer.max_loss ({config.max_loss:g}), so this "
            "update was not applied; check the scale of the rewards, or lower optimizer.lr"
        )


def _mean_gap(tallies: Sequence[Tally]) -> float | None:
    compared = sum(tally.gap_tokens for tally in tallies)
    return sum(tally.gap_sum for tally in tallies) / compared if compared else None
