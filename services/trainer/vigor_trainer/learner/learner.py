"""One model in training. Every rank makes the same calls, with the same arguments."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from vigor_core import split_mini_batches
from vigor_core.advantages import ADVANTAGES, Grpo, RlZvp
from vigor_core.settings import build
from vigor_proto import Group, Method, VigorError
from vigor_trainer.config.learning import LearningConfig
from vigor_trainer.export.adapter import Adapter
from vigor_trainer.export.model_folder import export_model
from vigor_trainer.export.weights import exported_weights, served_weights
from vigor_trainer.learner import lora
from vigor_trainer.learner.checkpoint import load_state, save_state
from vigor_trainer.learner.loading import load_model
from vigor_trainer.learner.objective import TokenTensors, token_losses
from vigor_trainer.learner.optimizer import Optimizer, learning_rate
from vigor_trainer.learner.packing import Pass, shared_tokens
from vigor_trainer.learner.passes import by_sample, stored_logprobs, token_tensors
from vigor_trainer.learner.placement import memory_explained, place, whole
from vigor_trainer.learner.precision import compute_dtype
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.learner.replay import PastBatches
from vigor_trainer.learner.samples import (
    DUMMY_SAMPLE,
    Logprobs,
    TrainingSample,
    WeighedGroup,
    has_gradient,
    weigh,
)
from vigor_trainer.learner.scorer import Scorer
from vigor_trainer.learner.split_episodes import SplitEpisodes, measure_split_episodes
from vigor_trainer.learner.stats import (
    RankSums,
    ReplayStats,
    StepStats,
    check_before_update,
    summarize,
    take_peak_memory_gb,
)
from vigor_trainer.learner.token_limits import TokenLimits

T = TypeVar("T")

_MICRO_BATCH_TOKENS = {"cuda": 16_384, "cpu": 1024}
# Queued groups are trained on once they fill this share of a pass on every rank. It is below 1
# because packing is never perfect, and an overflow would cost a second, nearly empty pass.
_FILL_TARGET = 0.9
_MAX_SKIPS_IN_A_ROW = 3


class _StepAbandoned(Exception):
    """A request to stop came before the step's first update."""


class Learner:
    _gap_sample: TrainingSample | None
    """A rollout of this step, for the logprob-gap check in a step where none has a gradient."""

    @memory_explained()
    def __init__(
        self,
        config: LearningConfig,
        ranks: Ranks,
        *,
        seed: int = 0,
        mini_batch_prompts: int | None = None,
        advantage: Method | None = None,
        always_shard: bool = False,
    ) -> None:
        """With no `mini_batch_prompts` a step is one update, and training starts during `add`."""
        self._config, self._ranks = config, ranks
        self._mini_batch_prompts = mini_batch_prompts
        self._released = False
        self._skips_in_a_row = 0
        self._whole = functools.partial(whole, device=ranks.device)
        self._budget = config.trainer.micro_batch_tokens or _MICRO_BATCH_TOKENS[ranks.device.type]
        method = build("advantage", advantage, ADVANTAGES) if advantage else Grpo()
        self._zvp = method if isinstance(method, RlZvp) else None
        self._past = None
        if config.replay and config.replay.updates:
            self._past = PastBatches(config.replay, method, seed, ranks)
        self.should_stop: Callable[[], bool] = lambda: False
        """Polled on rank 0 between the passes of `finish`, until the step's first update."""
        self.dtype = compute_dtype(config.trainer, ranks.device)
        # On a GPU the engines compute in 16 bits, whatever the trainer does.
        in_16_bits = self.dtype != torch.float32 or ranks.device.type == "cuda"
        self._loss = config.loss.resolved(engines_differ=in_16_bits)
        # One rank has nothing to shard, and FSDP would copy every weight and gradient in each pass.
        shard = ranks.size > 1 or config.trainer.offload or always_shard
        model, self._precision = load_model(config, ranks, self.dtype, seed)
        self.model: PreTrainedModel = model
        """Use it for the config and tensor names. Its tensors may be shards: see `weights`."""
        self._policy = self._reference = place(model, self._precision, config.trainer, ranks, shard)
        if config.loss.kl and (config.model.adapter or not config.trainer.lora):
            start = load_model(config, ranks, self.dtype, seed)[0].requires_grad_(False)
            self._reference = place(start, self._precision, config.trainer, ranks, shard)
        self._limits = TokenLimits.of(model, config.model.name)
        self.warnings = self._policy.kernels.warnings
        self._optimizer = Optimizer(self.model, config.optimizer, ranks)
        self._reset_step()

    def add(self, group: Group, temperature: float) -> None:
        """The step's result depends on the order of these calls, and never on their timing."""
        self.add_weighed(*self.weigh(group, temperature))

    def weigh(self, group: Group, temperature: float) -> tuple[WeighedGroup, TrainingSample | None]:
        """The first half of `add`. Rank 0 runs it alone, and sends the others its result."""
        samples, divisor = weigh(group, temperature, self._loss, self._zvp)
        self._limits.check(group.prompt_id, samples)
        trained = [sample for sample in samples if has_gradient(sample, self._loss)]
        gap_sample = samples[0] if samples and self._gap_sample is None else None
        return WeighedGroup(trained, len({s.rollout for s in samples}), divisor), gap_sample

    @memory_explained()
    def add_weighed(self, group: WeighedGroup, gap_sample: TrainingSample | None) -> None:
        if not group.rollouts:
            return
        self._gap_sample = self._gap_sample or gap_sample
        if self._mini_batch_prompts is None:
            tokens = shared_tokens(group.samples)
            room = _FILL_TARGET * self._budget * self._ranks.size
            if self._waiting_tokens + tokens > room and not self._released:
                self._train_waiting(may_stop=False)
            self._waiting_tokens += tokens
        self._waiting.append(group)
        if self._past:
            self._added.append(group)

    def discard(self) -> None:
        """Forgets the groups added since the last `finish`."""
        self._optimizer.zero()
        self._reset_step()

    @memory_explained()
    def finish(self, step: int, progress: float = 0.0) -> StepStats | None:
        """Updates the weights from the groups added. With none, nothing changes.

        Steps count from 1, and `progress` is the share of the run that came before this one.
        Returns None, with the weights untouched and the groups discarded, on `should_stop`.
        """
        self._return_to_gpu()
        lr = learning_rate(self._config.optimizer, step, progress)
        trains = self._has_trained or any(group.samples for group in self._waiting)
        if self._gap_sample and not trains:
            # A stale engine must show even in a step with nothing to learn.
            self._measure_gap(self._gap_sample)
        try:
            if self._mini_batch_prompts is None:
                self._train_waiting(may_stop=True)
                updates = [self._update(lr)] if self._divisor else []
            else:
                updates = self._train_mini_batches(self._mini_batches(self._waiting), lr)
        except _StepAbandoned:
            self.discard()
            return None
        if self._past:
            self._past.keep(step, self._mini_batches(self._added), self._old_logprobs)
        self._sums.peak_memory_gb = take_peak_memory_gb(self._ranks.device)
        return self._summarize(updates, lr)

    @memory_explained()
    def replay(self, step: int, progress: float = 0.0) -> ReplayStats:
        """Makes the step's further updates on past batches. Call it after `finish`."""
        assert self._past, "replay is off"
        self._return_to_gpu()
        lr = learning_rate(self._config.optimizer, step, progress)
        drawn, updates = self._past.draw(step), []
        for _, mini_batch in drawn:
            passes = self._pack(mini_batch.samples)
            olds = [stored_logprobs(one, self._ranks.device) for one in self._mine(passes)]
            for samples, old, split in self._prepared(passes, olds, may_stop=False):
                self._train_pass(samples, old, split)
            self._divisor = mini_batch.divisor
            updates.append(self._update(lr))
        ages, buffer = [age for age, _ in drawn], self._past.buffer
        return ReplayStats.of(self._summarize(updates, lr), ages, len(buffer.kept), buffer.size)

    @memory_explained()
    def try_largest_pass(self, longest: int) -> tuple[int, float]:
        """Runs the largest pass that rollouts of up to `longest` tokens can make, and drops it.

        Returns its tokens, and the peak memory in GB on the fullest rank.
        """
        self._return_to_gpu()
        rows = max(1, self._budget // longest)
        tokens = np.random.default_rng(0).integers(self._limits.vocab_size, size=(rows, longest))
        take_peak_memory_gb(self._ranks.device)
        self._train_pass([TrainingSample.of_sequence(row) for row in tokens.tolist()], None, {})
        self.discard()
        return tokens.size, max(self._ranks.gather(take_peak_memory_gb(self._ranks.device)))

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The logprob of each token after the first, at temperature 1."""
        self._return_to_gpu()
        return _score(self._policy, [TrainingSample.of_sequence(token_ids)]).tolist()

    def apply(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(model, *arguments)`, with this rank's shards on their device."""
        self._return_to_gpu()
        return function(self.model, *arguments)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The policy: whole tensors by their names in transformers, unrounded, with LoRA merged.

        Every rank must read to the end. A tensor may be the live weight, which `finish` changes.
        """
        return lora.merged_weights(self.model, self._whole)

    def served_weights(self) -> Iterator[tuple[str, Tensor]]:
        """As `weights`, for the engines: in the passes' precision, and without the adapters."""
        return served_weights(self.model, self._precision, self._whole)

    def adapter(self) -> Adapter:
        return lora.adapter_of(self.model, self._whole)

    def save(self, folder: Path, previous: Path | None = None) -> None:
        """Weights, optimizer and past batches. `previous` is the run's latest checkpoint."""
        save_state(self._optimizer.state(), self.dtype, folder, alone=self._ranks.size == 1)
        if self._past and self._ranks.rank == 0:
            self._past.save(folder, previous)

    def load(self, folder: Path) -> None:
        """Loads a checkpoint, whatever the number of ranks that wrote it."""
        # Release 0.1.0 put no adapters on experts. New ones start at zero, so its runs can resume.
        optional = lora.expert_adapter_names(self.model)
        load_state(self._optimizer.state(), folder, self._ranks.size == 1, optional)
        if self._past:
            self._past.load(folder)

    def export(self, folder: Path) -> None:
        """Writes the model as `from_pretrained` reads it."""
        failure = None
        tensors = exported_weights(self.model, self._precision, self._whole)
        if self._ranks.rank == 0:
            try:
                export_model(folder, self.model, tensors)
            except VigorError as error:
                failure = error
        for _ in tensors:
            pass
        if failure := self._ranks.broadcast(failure):
            raise failure

    def release(self) -> None:
        """Frees the GPU for a colocated engine. Until `finish`, `add` only queues its groups."""
        if not (self._released or self._config.trainer.offload):
            self._optimizer.leave_gpu()
            self._move_to(torch.device("cpu"))
        self._released = True
        torch.cuda.empty_cache()
        # A barrier: every GPU must be free before rank 0 wakes the engines.
        self._ranks.gather(None)

    def _return_to_gpu(self) -> None:
        if self._released and not self._config.trainer.offload:
            self._move_to(self._ranks.device)
            self._optimizer.return_to_gpu()
        self._released = False

    def _move_to(self, device: torch.device) -> None:
        self._policy.to(device)
        self._reference.to(device)

    def _reset_step(self) -> None:
        self._waiting: list[WeighedGroup] = []
        self._waiting_tokens = 0
        self._gap_sample = None
        self._has_trained = False
        self._loss_sum = 0.0
        self._divisor = 0
        self._sums = RankSums()
        # These two are filled only for replay.
        self._added: list[WeighedGroup] = []
        self._old_logprobs: dict[TrainingSample, Logprobs] = {}

    def _summarize(self, updates: list[tuple[float, float]], lr: float) -> StepStats:
        sums = self._ranks.gather(self._sums)
        self._reset_step()
        return summarize(sums, updates, lr, has_kl=self._loss.kl > 0)

    def _mini_batches(self, groups: list[WeighedGroup]) -> list[list[WeighedGroup]]:
        if self._mini_batch_prompts is None:
            return [groups]
        split = split_mini_batches([group.rollouts for group in groups], self._mini_batch_prompts)
        return [[groups[place] for place in places] for places in split]

    def _pack(self, samples: Sequence[TrainingSample]) -> list[Pass]:
        return self._policy.pack(samples, self._budget, self._ranks.size)

    def _mine(self, passes: list[Pass]) -> list[Pass]:
        return passes[self._ranks.rank :: self._ranks.size]

    def _prepared(
        self, passes: list[Pass], old_logprobs: list[Tensor] | None, may_stop: bool
    ) -> Iterator[tuple[Pass, Tensor | None, SplitEpisodes]]:
        """The arguments of `_train_pass`, for this rank's share of the passes."""
        split = measure_split_episodes(self._policy, self._ranks, self._loss, passes, old_logprobs)
        for number, samples in enumerate(self._until_stopped(self._mine(passes), may_stop)):
            yield samples, old_logprobs[number] if old_logprobs else None, split

    def _until_stopped(self, passes: list[Pass], may_stop: bool = True) -> Iterator[Pass]:
        for samples in passes:
            if may_stop and self._ranks.broadcast(self.should_stop()):
                raise _StepAbandoned
            yield samples

    def _train_waiting(self, may_stop: bool) -> None:
        for prepared in self._prepared(self._pack(_samples(self._waiting)), None, may_stop):
            self._fresh_pass(*prepared)
        self._divisor += sum(group.divisor for group in self._waiting)
        self._waiting, self._waiting_tokens = [], 0

    def _train_mini_batches(
        self, batches: list[list[WeighedGroup]], lr: float
    ) -> list[tuple[float, float]]:
        plans = [self._pack(_samples(batch)) for batch in batches]
        # The first mini-batch needs no scoring pass: it is trained on before any weight changes.
        old_logprobs = [
            [_score(self._policy, one) for one in self._until_stopped(self._mine(passes))]
            if number
            else None
            for number, passes in enumerate(plans)
        ]
        updates: list[tuple[float, float]] = []
        for batch, passes, olds in zip(batches, plans, old_logprobs, strict=True):
            for prepared in self._prepared(passes, olds, may_stop=not updates):
                self._fresh_pass(*prepared)
            self._divisor = sum(group.divisor for group in batch)
            updates.append(self._update(lr))
        return updates

    def _fresh_pass(self, samples: Pass, old_logprobs: Tensor | None, split: SplitEpisodes) -> None:
        tokens = self._train_pass(samples, old_logprobs, split)
        if not samples:
            return
        assert tokens.engine_logprobs is not None
        self._sums.count_gaps(tokens.old_logprobs - tokens.engine_logprobs)
        if self._past:
            self._old_logprobs |= by_sample(samples, tokens.old_logprobs)

    def _train_pass(
        self, samples: Pass, old_logprobs: Tensor | None, split: SplitEpisodes
    ) -> TokenTensors:
        """Accumulates the gradient of the summed loss. `_update` divides it, once all is in."""
        rows = samples or [DUMMY_SAMPLE]
        reference = self._reference_logprobs(rows) if self._loss.kl else None
        with_entropy = any(row.zvp_scale for row in rows)
        scored = self._policy(iter(rows), with_entropy=with_entropy)
        tokens, weights = token_tensors(rows, scored, old_logprobs, reference, split)
        loss = (weights * token_losses(tokens, self._loss)).sum()
        loss.backward()
        self._has_trained = True
        self._loss_sum += loss.item()
        if samples:
            self._sums.count_pass(tokens, self._loss, scored.forward_tokens)
        return tokens

    def _reference_logprobs(self, samples: Pass) -> Tensor:
        if self._reference is not self._policy:
            return _score(self._reference, samples)
        with lora.adapters_off(self._policy):
            return _score(self._policy, samples)

    def _measure_gap(self, sample: TrainingSample) -> None:
        logprobs = _score(self._policy, [sample])
        self._sums.count_gaps(logprobs - logprobs.new_tensor(sample.engine_logprobs))

    def _update(self, lr: float) -> tuple[float, float]:
        loss_sums, sums = zip(*self._ranks.gather((self._loss_sum, self._sums)), strict=True)
        loss, self._loss_sum = sum(loss_sums) / self._divisor, 0.0
        check_before_update(loss, sums, self._config.trainer)
        norm = self._optimizer.update(self._divisor, lr)
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise VigorError(
                f"the gradient's norm was not finite in {_MAX_SKIPS_IN_A_ROW} updates in a row, "
                "and none was applied; lower optimizer.lr, or check the rewards and the weights"
            )
        return loss, norm


def _samples(groups: Sequence[WeighedGroup]) -> list[TrainingSample]:
    return [sample for group in groups for sample in group.samples]


@torch.no_grad()
def _score(scorer: Scorer, samples: Pass) -> Tensor:
    logprobs: Tensor = scorer(iter(samples or [DUMMY_SAMPLE])).logprobs
    return logprobs
