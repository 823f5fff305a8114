"""Runs a set-up in a world, through the same selectors and strategies as training does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vigor_core.advantages import RlZvp, is_mixed
from vigor_core.arrays import Floats, Ints
from vigor_core.curriculum import Choice, Curriculum, Visit
from vigor_core.planner import Planner
from vigor_core.recipe import Recipe
from vigor_core.simulation.world import World


class StepCost(NamedTuple):
    """What a step takes and gives."""

    rollouts: float
    tokens: float
    mixed_groups: float
    """Among the groups that are trained on."""
    trained_tokens: float
    """In rollouts that have a gradient."""
    serial_tokens: float
    """Decoded one after another if each round waits for its longest rollout."""
    longest_rollout: float


def mean_cost(recipe: Recipe, world: World, steps: int, seed: int) -> StepCost:
    curriculum = Curriculum(recipe, world.recording.ids, seed=seed)
    random = np.random.default_rng(seed)
    done = []
    for step in range(steps):
        batch = _SimulatedBatch(recipe, curriculum.select(step), seed, step)
        visits = batch.run(world, (step + 0.5) / steps, random)
        done.append(batch.cost(visits))
        curriculum.observe(step, visits)
    return StepCost(*np.mean(done, axis=0).tolist())


class _SimulatedBatch:
    def __init__(self, recipe: Recipe, choices: Sequence[Choice], seed: int, step: int) -> None:
        self._rules = recipe.rules
        self._ids = [choice.id for choice in choices]
        priors = [choice.prior for choice in choices]
        self._planner = Planner(self._rules, self._ids, priors, seed=seed, step=step)
        self._sizes: list[int] = []
        self._tokens = np.zeros(len(choices))
        self._finished_at = np.zeros(len(choices))
        self._longest = 0.0

    def run(self, world: World, progress: float, random: np.random.Generator) -> list[Visit]:
        numbers = np.array([world.recording.numbers[prompt_id] for prompt_id in self._ids])

        rewards: list[list[float]] = [[] for _ in self._ids]

        def draw_round(owners: Ints, _: Ints) -> Floats:
            drawn = world.rollouts(numbers[owners], progress, random)
            self._spend(owners, drawn.lengths)
            for owner, reward in zip(owners.tolist(), drawn.rewards.tolist(), strict=True):
                rewards[owner].append(reward)
            return drawn.correctness

        ends = self._planner.simulate(draw_round)
        self._sizes = [end.rollouts for end in ends]
        return [
            Visit(prompt_id, end.outcome, own[: len(end.correctness)], end.correctness)
            for prompt_id, end, own in zip(self._ids, ends, rewards, strict=True)
        ]

    def _spend(self, owners: Ints, lengths: Floats) -> None:
        if not self._rules.strategy.independent:
            self._finished_at[:] = self._finished_at.max()
        np.maximum.at(self._finished_at, owners, self._finished_at[owners] + lengths)
        np.add.at(self._tokens, owners, lengths)
        self._longest = max(self._longest, lengths.max(initial=0))

    def cost(self, visits: Sequence[Visit]) -> StepCost:
        rules, mixed, trained_tokens = self._rules, 0, 0.0
        shaped = isinstance(rules.advantage, RlZvp)
        for prompt, visit in enumerate(visits):
            if visit.outcome != "kept":
                continue
            mixed += (varies := is_mixed(visit.rewards))
            if varies or rules.advantage.flat_groups_teach:
                advantages, train = rules.finish(visit.rewards, visit.correctness)
                trained = sum(train) if shaped else len(advantages) - advantages.count(0)
                trained_tokens += self._tokens[prompt] * trained / self._sizes[prompt]
        rollouts = sum(len(visit.rewards) for visit in visits)
        serial = self._finished_at.max()
        return StepCost(rollouts, self._tokens.sum(), mixed, trained_tokens, serial, self._longest)
