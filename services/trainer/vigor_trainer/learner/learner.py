"""One model in training. Every rank makes the same calls, with the same arguments."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vigor_core import deal
from vigor_core.advantages import RlZvp
from vigor_proto import Group, Method, VigorError
from vigor_trainer.config.learning import LearningConfig
from vigor_trainer.learner.lora import adapters_off, merged_weights
from vigor_trainer.learner.objective import Tokens, token_losses, zvp_advantages
from vigor_trainer.learner.optimizer import Optimizer, learning_rate
from vigor_trainer.learner.packing import Pass, shared_tokens
from vigor_trainer.learner.placement import build_scorer, compute_dtype, memory_explained, whole
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.learner.samples import (
    Sample,
    WeighedGroup,
    Zvp,
    weigh,
    with_gradient,
)
from vigor_trainer.learner.scorer import Scorer
from vigor_trainer.learner.stats import StepStats, Tally, require_sane, summarize
from vigor_trainer.publish.folder import write_model

_MICRO_BATCH_TOKENS = {"cuda": 16_384, "cpu": 1024}
# Waiting groups are trained on at this share of the ranks' room, since packing is never perfect.
_FULL = 0.9
# FSDP needs every rank in every pass, so a rank with no rows trains on this, at no weight.
_FILLER = Sample(token_ids=(0, 0), prompt_length=1, trained=[1], engine_logprobs=[0.0])


class Learner:
    _witness: Sample | None
    """Any rollout of this step, on which to compare logprobs if none is trained on."""

    @memory_explained()
    def __init__(
        self,
        config: LearningConfig,
        ranks: Ranks,
        *,
        seed: int = 0,
        mini_batch_prompts: int | None = None,
        advantage: Method | None = None,
        success_threshold: float = 1.0,
    ) -> None:
        """With no `mini_batch_prompts` a step is one update, and training starts during `add`."""
        self._config, self._ranks = config, ranks
        self._mini_batch_prompts = mini_batch_prompts
        self._released = False
        self._budget = config.trainer.micro_batch_tokens or _MICRO_BATCH_TOKENS[ranks.device.type]
        self._zvp = None
        if advantage and advantage.name == RlZvp.name:
            self._zvp = Zvp(RlZvp.model_validate(advantage.model_extra).alpha, success_threshold)
        self.dtype = compute_dtype(config.trainer, ranks.device)
        self._policy = build_scorer(config, ranks, seed)
        self.model: PreTrainedModel = self._policy.model
        """For its config and its tensors' names. Their values come from `weights`."""
        self._reference = self._policy
        if config.loss.kl and not config.trainer.lora:
            self._reference = build_scorer(config, ranks, seed, frozen=True)
        self._optimizer = Optimizer(self.model, config.optimizer, ranks)
        self._begin_step()

    @memory_explained()
    def add(self, group: Group, temperature: float) -> None:
        """The step's result depends on the order of these calls, and never on their timing."""
        weighed = weigh(group, temperature, self._config.loss, self._zvp)
        if not weighed.samples:
            return
        self._check_vocabulary(group.prompt_id, weighed.samples)
        self._witness = self._witness or weighed.samples[0]
        if self._mini_batch_prompts is None:
            tokens = shared_tokens(with_gradient([weighed], self._config.loss))
            room = _FULL * self._budget * self._ranks.size
            if self._waiting_tokens + tokens > room and not self._released:
                self._train_waiting()
            self._waiting_tokens += tokens
        self._waiting.append(weighed)

    def discard(self) -> None:
        """Forgets the groups added since the last `finish`."""
        self._optimizer.zero()
        self._begin_step()

    @memory_explained()
    def finish(self, step: int, progress: float = 0.0) -> StepStats:
        """Updates the weights from the groups added. With none, nothing changes.

        Steps count from 1, and `progress` is the share of the run that came before this one.
        """
        self._reclaim()
        lr = learning_rate(self._config.optimizer, step, progress)
        has_gradient = self._has_trained or with_gradient(self._waiting, self._config.loss)
        if self._witness and not has_gradient:
            # A stale engine must show even in a step with nothing to learn.
            self._measure_gap(self._witness)
        if self._mini_batch_prompts is None:
            self._train_waiting()
            updates = [self._update(lr)] if self._divisor else []
        else:
            updates = self._train_mini_batches(self._mini_batch_prompts, lr)
        tallies = self._ranks.gather(self._tally)
        self._begin_step()
        return summarize(tallies, updates, lr, has_kl=self._config.loss.kl > 0)

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """Of each token after the first, at temperature 1."""
        self._reclaim()
        sample = Sample(tuple(token_ids), prompt_length=1, trained=range(1, len(token_ids)))
        return _score(self._policy, [sample]).tolist()

    def weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by their names in transformers, with LoRA merged and tied copies left out.

        Every rank must read to the end. A tensor may be the live weight, which `finish` changes.
        """
        for name, tensor in merged_weights(self.model, lambda t: whole(t, self._ranks.device)):
            yield name, tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def save(self, folder: Path) -> None:
        """Weights and optimizer. The learner draws no random numbers, so that is all its state."""
        self._optimizer.save(folder)

    def load(self, folder: Path) -> None:
        """Takes a checkpoint from any number of ranks."""
        self._optimizer.load(folder)

    def export(self, folder: Path) -> None:
        """Writes the model as `from_pretrained` reads it, in the precision that it ran in."""
        failure = None
        tensors = self.weights(self.dtype)
        if self._ranks.rank == 0:
            try:
                write_model(folder, self.model, tensors)
            except OSError as error:
                failure = f"cannot write the model to {folder}: {error}"
        for _ in tensors:
            pass
        if failure := self._ranks.broadcast(failure):
            raise VigorError(failure)

    def release(self) -> None:
        """Leaves the GPU to an engine. Groups then wait in `add`, and are trained in `finish`."""
        self._released = True
        self._move_to(torch.device("cpu"))
        torch.cuda.empty_cache()

    def _reclaim(self) -> None:
        if self._released:
            self._released = False
            self._move_to(self._ranks.device)

    def _move_to(self, device: torch.device) -> None:
        if not self._config.trainer.offload:
            self._policy.to(device)
            self._reference.to(device)
            self._optimizer.move_to(device)

    def _begin_step(self) -> None:
        self._waiting: list[WeighedGroup] = []
        self._waiting_tokens = 0
        self._witness = None
        self._has_trained = False
        self._loss_sum = 0.0
        self._divisor = 0
        self._tally = Tally()

    def _check_vocabulary(self, prompt_id: str, samples: list[Sample]) -> None:
        size = self.model.get_input_embeddings().weight.shape[0]
        if (highest := max(max(sample.token_ids) for sample in samples)) >= size:
            raise VigorError(
                f"the prompt {prompt_id!r} came back with the token {highest}, but the model has "
                f"only {size}; do the engines serve {self._config.model.name}?"
            )

    def _my_passes(self, groups: Sequence[WeighedGroup]) -> list[Pass]:
        samples = with_gradient(groups, self._config.loss)
        passes = self._policy.pack(samples, self._budget, self._ranks.size)
        return passes[self._ranks.rank :: self._ranks.size]

    def _train_waiting(self) -> None:
        for samples in self._my_passes(self._waiting):
            self._train_pass(samples)
        self._divisor += sum(group.divisor for group in self._waiting)
        self._waiting, self._waiting_tokens = [], 0

    def _train_mini_batches(self, size: int, lr: float) -> list[tuple[float, float]]:
        dealt = deal([len(group.samples) for group in self._waiting], size)
        batches = [[self._waiting[place] for place in places] for places in dealt]
        plans = [self._my_passes(batch) for batch in batches]
        # The first mini-batch meets the old weights anyway.
        old_logprobs = [
            [_score(self._policy, samples) if number else None for samples in passes]
            for number, passes in enumerate(plans)
        ]
        updates = []
        for batch, passes, olds in zip(batches, plans, old_logprobs, strict=True):
            for samples, old in zip(passes, olds, strict=True):
                self._train_pass(samples, old)
            self._divisor = sum(group.divisor for group in batch)
            updates.append(self._update(lr))
        return updates

    def _train_pass(self, samples: Pass, old_logprobs: Tensor | None = None) -> None:
        """Adds to the gradient of the loss times its divisor, which may not be known yet."""
        rows = samples or [_FILLER]
        reference = self._reference_logprobs(rows) if self._config.loss.kl else None
        scores = self._policy(iter(rows), with_entropy=self._zvp is not None)
        floats = scores.logprobs.new_tensor
        lengths = torch.tensor([len(row.trained) for row in rows], device=self._ranks.device)
        rollout = torch.repeat_interleave(lengths)
        advantages = floats([row.advantage for row in rows])[rollout]
        if self._zvp:
            scales = floats([row.zvp_scale for row in rows])[rollout]
            advantages = advantages + zvp_advantages(scores.entropies, rollout, scales)
        tokens = Tokens(
            logprobs=scores.logprobs,
            advantages=advantages,
            rollout=rollout,
            old_logprobs=scores.logprobs.detach() if old_logprobs is None else old_logprobs,
            engine_logprobs=floats([value for row in rows for value in row.engine_logprobs]),
            reference_logprobs=reference,
        )
        weights = floats([row.weight for row in rows])[rollout]
        loss = (weights * token_losses(tokens, self._config.loss)).sum()
        loss.backward()
        self._has_trained = True
        self._loss_sum += loss.item()
        if samples:
            self._tally.count_pass(tokens, scores.forward_tokens)

    def _reference_logprobs(self, samples: Pass) -> Tensor:
        with adapters_off(self._reference):
            return _score(self._reference, samples)

    def _measure_gap(self, sample: Sample) -> None:
        logprobs = _score(self._policy, [sample])
        self._tally.count_gaps(logprobs - logprobs.new_tensor(sample.engine_logprobs))

    def _update(self, lr: float) -> tuple[float, float]:
        loss_sums, tallies = zip(*self._ranks.gather((self._loss_sum, self._tally)), strict=True)
        loss, self._loss_sum = sum(loss_sums) / self._divisor, 0.0
        require_sane(loss, tallies, self._config.trainer)
        return loss, self._optimizer.update(self._divisor, lr)


@torch.no_grad()
def _score(scorer: Scorer, samples: Pass) -> Tensor:
    logprobs: Tensor = scorer(iter(samples or [_FILLER])).logprobs
    return logprobs
