"""AdamW over sharded or whole weights, its schedule, and its checkpoints."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from vigor_proto import VigorError
from vigor_trainer.config.learning import OptimizerConfig
from vigor_trainer.learner.placement import local
from vigor_trainer.learner.ranks import Ranks


def learning_rate(config: OptimizerConfig, step: int, progress: float) -> float:
    """Steps count from 1, and `progress` is the share of the run that came before this one."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    # The fall starts where warm-up ended, which follows from the run's pace so far.
    warm = progress * config.warmup_steps / max(1, step - 1)
    done = (progress - warm) / (1 - warm) if progress < 1 else 1.0
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    floor = config.final_lr_fraction
    return config.lr * (floor + (1 - floor) * left[config.schedule])


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimizerConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices = [weight for weight in self._weights.values() if weight.ndim > 1]
        others = [weight for weight in self._weights.values() if weight.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        self._adam = torch.optim.AdamW(
            groups,
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )
        # Made now, so that a checkpoint has somewhere to load, and a step whose rollouts were all
        # skipped is the step with a zero gradient that it would have been.
        for weight in self._weights.values():
            weight.grad = torch.zeros_like(weight)
            self._adam.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def update(self, divisor: int, lr: float) -> float:
        """Applies the accumulated gradient over `divisor`, and returns its norm before clipping."""
        gradients = self._gradients()
        squares = float(torch.stack([g.view(-1) @ g.view(-1) for g in gradients]).double().sum())
        # FSDP averages over the ranks, where the loss is their sum.
        scale = self._ranks.size / divisor
        norm = scale * math.sqrt(sum(self._ranks.gather(squares)))
        if not math.isfinite(norm):
            self.zero()
            raise VigorError(
                f"the gradient's norm is {norm}, so this update was not applied; "
                "lower optimizer.lr, or check the rewards and the model's weights"
            )
        if limit := self._config.max_grad_norm:
            scale *= min(1.0, limit / (norm + 1e-6))
        torch._foreach_mul_(gradients, scale)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self.zero()
        return norm

    def zero(self) -> None:
        torch._foreach_zero_(self._gradients())

    def move_to(self, device: torch.device) -> None:
        for state in self._adam.state.values():
            state.update({key: tensor.to(device) for key, tensor in state.items()})

    def save(self, folder: Path) -> None:
        with _explained(f"cannot write the checkpoint {folder}"):
            dcp.save(self._state(), checkpoint_id=folder, no_dist=self._ranks.size == 1)  # type: ignore[attr-defined]

    def load(self, folder: Path) -> None:
        with _explained(f"cannot load the checkpoint {folder}"):
            dcp.load(self._state(), checkpoint_id=folder, no_dist=self._ranks.size == 1)  # type: ignore[attr-defined]

    def _gradients(self) -> list[Tensor]:
        return [local(w.grad) for w in self._weights.values() if w.grad is not None]

    def _state(self) -> dict[str, dict[str, Tensor]]:
        """Only what training changes: under LoRA, the adapters. Settings come from the config."""
        return {
            name: {"value": weight.detach(), **self._adam.state[weight]}
            for name, weight in self._weights.items()
        }


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):
            raise cause from None
        # torch reports a full disk as a wrong file position, with the true cause behind it.
        reason = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise VigorError(f"{what}: {reason}") from error
