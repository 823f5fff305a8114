"""One run: the project's selectors, strategies, advantages, loss and replay around a policy."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from benchmarks.learning.policy import Answer, Forward, Policy
from vigor_core import (
    Curriculum,
    Recipe,
    ReplayBuffer,
    ScoredGroup,
    Visit,
    Wanted,
    allocate,
    replays_with_ratio,
    split_mini_batches,
)
from vigor_proto import Method
from vigor_proto.batches import Allocation
from vigor_trainer.config.learning import LossConfig
from vigor_trainer.learner.objective import TokenTensors, group_weights, token_losses

_WARMUP_UPDATES = 10


class Setup(Allocation):
    """The settings of a run's config that decide how it learns."""

    prompts: int = 64
    mini_batch_prompts: int | None = None
    selector: Method | None = None
    loss: LossConfig = Field(default_factory=LossConfig)
    lr: float
    warmup_steps: int | None = None
    """The default is as many steps as make `_WARMUP_UPDATES` updates."""
    replay_updates: int = 0
    replay_batches: int = 32
    max_staleness: int = 0

    def recipe(self) -> Recipe:
        return Recipe.of(self, self.prompts, selector=self.selector)


class Spent(NamedTuple):
    rollouts: int = 0
    """Generated, whether trained on or not."""
    tokens: int = 0
    """Generated."""
    updates: int = 0
    seconds: float = 0.0
    """Of CPU time, without evaluation."""


@dataclass
class MiniBatch:
    """The rollouts of one update that have a gradient. Each tensor has an entry for each token."""

    forward: Forward
    rollout: Tensor
    advantages: Tensor
    weights: Tensor
    replays_with_ratio: Tensor
    old_logprobs: Tensor | None = None
    engine_logprobs: Tensor | None = None


class TrainingRun:
    def __init__(self, policy: Policy, setup: Setup, seed: int) -> None:
        self._policy, self._setup, self._recipe = policy, setup, setup.recipe()
        self._parameters = list(policy.parameters())
        self._optimizer = torch.optim.Adam(self._parameters, setup.lr, fused=True)
        self._random = np.random.default_rng(seed)
        self._curriculum = Curriculum(self._recipe, list(map(str, policy.problems)), seed=seed)
        self._allocation = Allocation.model_validate(
            {"seed": seed, **self._recipe.rules.resolved()}
        )
        self._buffer: ReplayBuffer[Iterator[MiniBatch]] = ReplayBuffer(
            setup.replay_updates, setup.replay_batches, seed=seed
        )
        self._updates = 0

    def steps(self) -> Iterator[Spent]:
        """Trains without end, and yields the totals after each step."""
        spent, setup = Spent(), self._setup
        warmup_steps = setup.warmup_steps or math.ceil(_WARMUP_UPDATES / (1 + setup.replay_updates))
        began = time.process_time()
        ahead = deque(self._fresh_batch(step) for step in range(1, 1 + setup.max_staleness))
        for step in count(1):
            ahead.append(self._fresh_batch(step + setup.max_staleness))
            lengths, mini_batches = ahead.popleft()
            self._optimizer.param_groups[0]["lr"] = setup.lr * min(1, step / warmup_steps)
            self._learn(step, mini_batches)
            spent = Spent(
                spent.rollouts + len(lengths),
                spent.tokens + sum(lengths),
                self._updates,
                spent.seconds + time.process_time() - began,
            )
            yield spent
            began = time.process_time()

    def _fresh_batch(self, step: int) -> tuple[list[int], list[MiniBatch]]:
        """The length of each generated rollout, and what there is to train on."""
        groups = self.generate(step)
        kept = [group for group in groups if group.outcome == "kept"]
        sizes = [sum(group.train) for group in kept]
        parts = split_mini_batches(sizes, self._setup.mini_batch_prompts or self._setup.prompts)
        built = (self.mini_batch([kept[index] for index in part]) for part in parts)
        mini_batches = [batch for batch in built if batch]
        if self._setup.max_staleness:
            for batch in mini_batches:
                batch.engine_logprobs = _current_logprobs(batch)
        return [len(answer.tokens) for group in groups for answer in group.rollouts], mini_batches

    def generate(self, step: int) -> list[ScoredGroup[Answer]]:
        self._allocation.step = step
        priors = {choice.id: choice.prior for choice in self._curriculum.select(step)}
        groups = allocate(list(priors), self._sample, self._allocation, priors)
        self._curriculum.observe(step, [Visit(g.prompt_id, g.outcome, g.rewards) for g in groups])
        return groups

    def _sample(self, wanted: list[Wanted]) -> list[tuple[Answer, float]]:
        answers = self._policy.sample([int(slot.prompt_id) for slot in wanted], self._random)
        return [(answer, self._policy.reward(answer)) for answer in answers]

    def _learn(self, step: int, mini_batches: list[MiniBatch]) -> None:
        for batch in mini_batches[1:]:
            batch.old_logprobs = _current_logprobs(batch)
        for batch in mini_batches:
            self._update(batch, replayed=False)
        if mini_batches:
            self._buffer.add(step, cycle(mini_batches))
        for kept in self._buffer.draw(step):
            self._update(next(kept.batch), replayed=True)

    def mini_batch(self, groups: Sequence[ScoredGroup[Answer]]) -> MiniBatch | None:
        method = self._recipe.rules.advantage
        answers, columns, divisor = [], [], 0
        for group in groups:
            trained = [index for index, train in enumerate(group.train) if train]
            lengths = [len(group.rollouts[index].tokens) for index in trained]
            weights, part = group_weights(lengths, self._setup.loss)
            divisor += part
            for index, weight in zip(trained, weights, strict=True):
                if advantage := group.advantages[index]:
                    answers.append(group.rollouts[index])
                    columns.append((advantage, weight, replays_with_ratio(method, advantage)))
        if not answers:
            return None
        rollout = torch.repeat_interleave(torch.tensor([len(answer.tokens) for answer in answers]))
        advantages, shares, with_ratio = torch.tensor(np.array(columns)).float()[rollout].T
        forward = self._policy.prepare(answers)
        return MiniBatch(forward, rollout, advantages, shares / divisor, with_ratio.bool())

    def _update(self, batch: MiniBatch, replayed: bool) -> None:
        logprobs = batch.forward()
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
        advantages, old, engine = batch.advantages, batch.old_logprobs, batch.engine_logprobs
        has_ratio = batch.replays_with_ratio if replayed else None
        tokens = TokenTensors(logprobs, advantages, batch.rollout, old, engine, has_ratio=has_ratio)
        losses = token_losses(tokens, self._setup.loss.resolved(engines_differ=engine is not None))
        self._optimizer.zero_grad()
        (losses @ batch.weights).backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
        self._optimizer.step()
        self._updates += 1


@torch.no_grad()
def _current_logprobs(batch: MiniBatch) -> Tensor:
    return batch.forward()
