"""Shaping changes the advantages, and nothing that counts correct rollouts."""

import random

import numpy as np
import pytest

from vigor_core import Curriculum, Recipe, Rules, Visit, allocate, plan
from vigor_core.selectors import SELECTORS
from vigor_core.simulation.recording import Observation, Recording
from vigor_core.simulation.runs import mean_cost
from vigor_core.simulation.world import worlds
from vigor_core.strategies import BUILT_IN
from vigor_proto import Method, PlanRequest, Reward
from vigor_proto.batches import Allocation

IDS = [f"p{n}" for n in range(24)]


def sampler(shaping):
    def reward(wanted):
        rng = random.Random(wanted.seed)
        right = rng.random() < IDS.index(wanted.prompt_id) / len(IDS)
        return {"correct": right, "style": shaping * rng.uniform(-2, 2)}

    return lambda wanted: [(None, reward(each)) for each in wanted]


def selections(shaping, **methods):
    selector = Method(name=methods.pop("selector", "shuffle"))
    allocation = Allocation(**{key: Method(name=name) for key, name in methods.items()})
    recipe = Recipe.of(allocation, 4, selector=selector, temperature=Method(name="erpo"))
    curriculum, seen = Curriculum(recipe, IDS), []
    for step in range(8):
        chosen = curriculum.select(step)
        ids, priors = [c.id for c in chosen], {c.id: c.prior for c in chosen}
        settings = Allocation(step=step, **recipe.rules.resolved())
        groups = allocate(ids, sampler(shaping), settings, priors)
        visits = [Visit(g.prompt_id, g.outcome, g.rewards, g.correctness) for g in groups]
        curriculum.observe(step, visits)
        seen.append((chosen, [(g.outcome, g.correctness, g.train) for g in groups]))
    return seen


@pytest.mark.parametrize(
    "methods",
    [*({"strategy": s} for s in BUILT_IN), *({"selector": s} for s in SELECTORS)],
    ids=str,
)
def test_shaping_misleads_no_strategy_or_selector(methods):
    assert selections(1, **methods) == selections(0, **methods)


def finish(rewards, correctness, **methods):
    return Rules.of(Allocation(**methods)).finish(rewards, correctness)


def test_likelihood_imitates_only_successes_and_shaping_ranks_them():
    likelihood = Method(name="likelihood")
    advantages, _ = finish([0.5, -0.5, -1.5, 0.0], [0, 1, 1, 0], advantage=likelihood)
    assert advantages == pytest.approx([0, 4 / (1 + np.exp(-1)), 4 / (1 + np.exp(1)), 0])
    assert finish([0.2, 0.9], [0, 0], advantage=likelihood)[0] == [0, 0]
    assert finish([1e9, 1], [1, 1], advantage=likelihood)[0] == [2, 0]


def test_pods_keeps_a_success_that_shaping_puts_in_the_middle():
    pods = Method(name="pods", keep=2)
    assert finish([-3, 0.5, 3, 0], [0, 1, 0, 0], filter=pods)[1] == [True, True, False, False]
    assert finish([-3, 0.5, 3, 0], [0, 0, 0, 0], filter=pods)[1] == [True, False, True, False]


def test_reuse_borrows_a_success_whose_reward_is_below_the_threshold():
    curriculum = Curriculum(Recipe.of(Allocation(), 1, reuse=Method(name="ar3po")), ["a"])
    curriculum.observe(1, [Visit("a", "kept", [0.8, 0.1], [1, 0])])
    assert curriculum.finish(2, Visit("a", "kept", [0.8, 0.1], [1, 0])) is None
    advantages, train = curriculum.finish(2, Visit("a", "kept", [0.1, 1.5], [0, 0]))
    assert (advantages, train) == (pytest.approx([-1, 0], abs=1e-4), [True, False])


@pytest.mark.parametrize("threshold", [-1, 0, 1, 5])
def test_a_plan_goes_by_the_flags(threshold):
    prompts = [
        {"id": "solved", "rewards": [-9, -8], "correct": [True, False]},
        {"id": "unsolved", "rewards": [8, 9], "correct": [False, False]},
    ]
    strategy = {"name": "ar3po", "rollouts": 2}
    request = PlanRequest(prompts=prompts, strategy=strategy, success_threshold=threshold)
    assert [wanted.id for wanted in plan(request).next] == ["unsolved"]


def test_a_flag_outranks_a_part_that_disagrees():
    assert Reward(reward=1, correct=False, rewards={"correct": 1}).parts(1) == {"correct": 0}
    assert Reward(reward=1, correct=False, rewards={"correct": 0.5}).parts(1) == {"correct": 0.5}


def test_a_simulation_allocates_by_correctness_and_counts_gradients_by_reward():
    rng = random.Random(0)
    seen = [Observation(p, 0, [rng.random() for _ in range(16)], [5] * 16, [1] * 16) for p in IDS]
    world = next(worlds(Recording(seen, 1.0), np.random.default_rng(0)))
    recipe = Recipe.of(Allocation(strategy=Method(name="ar3po", rollouts=4)), 8)
    cost = mean_cost(recipe, world, steps=3, seed=0)
    assert cost.rollouts == 8 * 4
    assert cost.mixed_groups > 7
