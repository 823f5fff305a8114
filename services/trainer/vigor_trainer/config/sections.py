"""The sections that steer the loop itself."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from vigor_proto import limits
from vigor_proto.base import Strict

RUN_LENGTHS = ("steps", "epochs", "rollouts")


class RunConfig(Strict):
    """`[run]`: where the run is kept, and how long it lasts. With no length, it lasts one epoch."""

    dir: Path = Path("runs/default")
    """The run folder. Default: `runs/` and the config file's name."""
    steps: int | None = Field(None, ge=1, le=10**9)
    """Stop after this many steps. Raise it to extend a finished run."""
    epochs: float | None = Field(None, gt=0, le=10**6)
    """Stop after `epochs` x training rows / `batch.prompts` steps, rounded up."""
    rollouts: int | None = Field(None, ge=1)
    """Stop at the step that brings the generated rollouts to this many."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the order of the data, every rollout's sampling and LoRA's initial weights."""
    wait_s: float = Field(30, gt=0, le=limits.MAX_DEADLINE_S)
    """How long to wait at the start for services that are given by URL."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        given = [name for name in RUN_LENGTHS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each say when to stop; keep one")
        if not given:
            self.epochs = 1.0
        return self


class BatchConfig(Strict):
    """`[batch]`: the prompts of one step, and how their rewards are read."""

    prompts: int = Field(16, ge=1, le=limits.MAX_PROMPTS)
    """Prompts that a step trains on. Strategies that filter are offered more."""
    mini_batch_prompts: int | None = Field(None, ge=1)
    """Prompts in one update. Default: all of them, which lets training overlap generation."""
    success_threshold: float = 1.0
    """A rollout is correct if its part `correct`, or else its reward, reaches this."""
    truncated_reward: float | None = None
    """If set, the reward of a rollout that was cut off at `sampling.max_tokens`."""
    mask_truncated: bool = False
    """Keep rollouts that were cut off out of the loss. Their rewards still count in the group."""
    max_error_share: float = Field(0.5, ge=0, le=1)
    """Stop if more than this share of a batch's prompts, and more than one, cannot be served."""
    deadline_s: float = Field(6 * 3600, gt=0, le=limits.MAX_DEADLINE_S)
    """Seconds for which a batch's failures are retried, before the run stops."""

    @model_validator(mode="after")
    def _holds_a_mini_batch(self) -> Self:
        if (self.mini_batch_prompts or 0) > self.prompts:
            raise ValueError(
                f"mini_batch_prompts ({self.mini_batch_prompts}) exceeds prompts ({self.prompts})"
            )
        return self


class EvalConfig(Strict):
    """`[eval]`: how the sets of `data.eval` are scored. The first and last steps always are."""

    every: int | None = Field(None, ge=1)
    """Also evaluate every so many steps."""
    every_rollouts: int | None = Field(None, ge=1)
    """Also evaluate each time that so many more rollouts have been generated."""
    samples: int = Field(1, ge=1, le=limits.MAX_ROLLOUTS_PER_PROMPT)
    """The k of mean@k and pass@k: completions for each prompt."""
    temperature: float | None = Field(None, ge=0, le=10)
    """Default: `sampling.temperature`. 0 is greedy."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Default: `sampling.top_p`."""
    max_tokens: int | None = Field(None, ge=1, le=limits.MAX_SEQUENCE_TOKENS)
    """Default: `sampling.max_tokens`."""
    max_prompts: int | None = Field(None, ge=1)
    """Score only the first so many rows of each set."""

    @model_validator(mode="after")
    def _has_distinct_samples(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("at temperature 0 all samples are the same; set samples = 1")
        return self


class CheckpointConfig(Strict):
    """`[checkpoint]`: when to save. The last step is saved too, even if the run is stopped."""

    every: int = Field(10, ge=1)
    """Steps between checkpoints."""
    every_s: float = Field(900, gt=0)
    """Also save any step that ends this many seconds or more after the last checkpoint."""
    keep: int = Field(2, ge=1)
    """How many to keep. An old one is removed only once a newer one is whole."""


class LoggingConfig(Strict):
    """`[logging]`: where metrics go, beside `metrics.jsonl`."""

    samples: int = Field(4, ge=0, le=1024)
    """Groups to keep from each step, with all their rollouts, in `samples.jsonl` and the report."""
    tensorboard: bool = False
    """Write events to `tensorboard/` in the run folder. Needs the extra `tensorboard`."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project. Needs the extra `wandb`."""
    metrics_port: int | None = Field(None, ge=1, le=65535)
    """Serve Prometheus metrics on this port, from rank 0."""
    metrics_host: str = "127.0.0.1"
    """The address that `metrics_port` binds."""
