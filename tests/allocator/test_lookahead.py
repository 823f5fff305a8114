"""Look-ahead, the order of arrival and takeovers may change a batch's timing, and nothing else."""

import math
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_batch import ScriptedPool, numbered_batch, run_scripted
from vigor_allocator.settings import Settings
from vigor_core.lookahead import hedged_sizes, hurried_sizes
from vigor_proto.rollout import Trajectory

STRATEGIES = [
    {"name": "vigor"},
    {"name": "vigor", "audit": 2},
    {"name": "vigor", "rounds": 3, "budget": 100},
    {"name": "uniform", "rollouts": 3},
    {"name": "reinforce_ada"},
    {"name": "dapo", "rollouts": 4},
    {"name": "xrpo"},
]
REWARDS = {
    "binary": lambda rng, rate: float(rng.random() < rate),
    "graded": lambda rng, rate: rng.gauss(rate, rate),
    "sometimes none": lambda rng, rate: None if rng.random() < 0.03 else float(rng.random() < rate),
}


def pass_rate(prompt):
    return random.Random(prompt[0]).betavariate(0.5, 0.5)


def seeded_engine(reward, timing, **kwargs):
    """What a slot holds follows from its seed. How long it takes follows from `timing`."""
    clock = random.Random(timing)

    def draw(prompt, seed):
        rng = random.Random(seed)
        return clock.lognormvariate(0, 1), rng.randint(1, 5), reward(rng, pass_rate(prompt))

    return ScriptedPool(draw, **kwargs)


def without_error_text(groups):
    return {name: {**group, "error": bool(group["error"])} for name, group in groups.items()}


@settings(max_examples=60)
@given(
    strategy=st.sampled_from(STRATEGIES),
    reward=st.sampled_from(sorted(REWARDS)),
    prompts=st.integers(3, 20) | st.just(48),
    seed=st.integers(0, 999),
    places=st.sampled_from([3, 30, 1000]),
    deaths=st.lists(st.floats(0.1, 8), max_size=3),
    is_pinned=st.booleans(),
)
def test_groups_are_identical_for_any_order_of_arrival(
    strategy, reward, prompts, seed, places, deaths, is_pinned
):
    batch = numbered_batch(prompts, strategy=strategy, seed=seed, pin_policy=is_pinned)
    plain = run_scripted(batch, seeded_engine(REWARDS[reward], "plain"), lookahead=False)
    pool = seeded_engine(REWARDS[reward], seed, places=places)
    eager = run_scripted(batch, pool, owners_die_after=deaths)
    assert without_error_text(eager.groups) == without_error_text(plain.groups)
    assert eager.summary["rollouts"] == plain.summary["rollouts"]
    assert plain.summary["discarded_rollouts"] == 0


@pytest.mark.parametrize("reward", ["binary", "graded"])
def test_it_saves_time_for_little_work_and_counts_what_it_wasted(reward):
    batch = numbered_batch(64)
    plain = run_scripted(batch, seeded_engine(REWARDS[reward], 0), lookahead=False)
    eager = run_scripted(batch, pool := seeded_engine(REWARDS[reward], 0))
    assert eager.seconds < 0.85 * plain.seconds
    assert len(pool.started) == 512 + eager.summary["discarded_rollouts"] < 512 * 1.2


@pytest.mark.parametrize(
    ("share", "sizes"), [(0, [30, 2, 2]), (0.2, [30, 6, 2]), (0.5, [30, 6, 14])]
)
def test_the_likeliest_doubtful_slots_start_first_and_only_within_their_share(share, sizes):
    guesses = np.array([[30, 6, 2], [30, 2, 14], [30, 6, 2], [30, 6, 2], [30, 6, 2]])
    assert hedged_sizes(guesses, share).tolist() == sizes


@pytest.mark.parametrize(
    ("started", "share", "sizes"),
    [
        ([2, 2, 2], 0.1, [2, 2, 2]),
        ([2, 2, 2], 0.3, [2, 6, 2]),
        ([2, 2, 2], 0.5, [6, 6, 2]),
        ([2, 2, 14], 0.5, [2, 2, 14]),
    ],
)
def test_a_hurry_goes_to_long_prompts_first_and_counts_what_it_has_wasted(started, share, sizes):
    guesses, lengths = np.array([[2, 2, 2], [6, 6, 2]]), np.array([10.0, 20.0, 10.0])
    assert hurried_sizes(guesses, np.array(started), lengths, share).tolist() == sizes


def test_an_engine_that_ignores_seeds_gets_no_tilt_towards_short_rollouts():
    rng, lengths = random.Random(0), []

    def draw(prompt, _):
        length = rng.lognormvariate(math.log(20), 0.8)
        return length, math.ceil(length), float(rng.random() < pass_rate(prompt))

    for step in range(24):
        pool = ScriptedPool(draw, places=100)
        groups = run_scripted(numbered_batch(32, step=step), pool).groups.values()
        lengths += [len(r["token_ids"]) for g in groups for r in g["rollouts"] if r["round"] > 1]
        # The cause of any tilt: a slow rollout is given up, and its slot is drawn again.
        assert len(set(pool.started)) == len(pool.started)

    expected = 20 * math.exp(0.8**2 / 2) + 0.5
    standard_error = statistics.stdev(lengths) / math.sqrt(len(lengths))
    assert abs(statistics.fmean(lengths) - expected) < 3 * standard_error < 0.045 * expected


def test_a_takeover_generates_no_journalled_rollout_again():
    pool = ScriptedPool(lambda prompt, seed: (1 if prompt[0] else 10, 1, 1.0))
    batch = numbered_batch(8, strategy={"name": "uniform", "rollouts": 2})
    run_scripted(batch, pool, owners_die_after=[5])
    assert [prompt for prompt, _ in pool.started[16:]] == [(0,), (0,)]


def test_a_pruned_group_leaves_before_the_batch_ends():
    groups = run_scripted(numbered_batch(16), seeded_engine(REWARDS["binary"], 0)).groups
    sizes = [len(group["rollouts"]) for group in groups.values()]
    assert sizes == [2] * 8 + [6] * 4 + [14] * 2 + [30] * 2


@pytest.mark.parametrize(
    ("variable", "value", "is_on"),
    [("NO_LOOKAHEAD", "1", False), ("NO_LOOKAHEAD", "false", True), ("LOOKAHEAD", "0", False)],
)
def test_both_spellings_of_the_flag_have_a_variable(monkeypatch, variable, value, is_on):
    monkeypatch.setenv(f"VIGOR_{variable}", value)
    assert Settings().lookahead is is_on
    assert Settings(lookahead=True).lookahead


def test_a_rollout_of_several_spans_passes_through_a_takeover_to_the_stream():
    class TwoTurns(ScriptedPool):
        async def generate(self, *arguments, **_):
            reply = await super().generate(*arguments)
            [first] = reply.spans
            spans = [first, replace(first, policy_version=None), replace(first, policy_version=1)]
            return Trajectory(spans=spans, text=reply.text, finish_reason="stop")

    pool = TwoTurns(lambda prompt, seed: (1 if prompt[0] else 10, 2, 1.0))
    batch = numbered_batch(2, strategy={"name": "uniform", "rollouts": 1})
    for group in run_scripted(batch, pool, owners_die_after=[5]).groups.values():
        [rollout] = group["rollouts"]
        assert rollout["loss_mask"] == [1, 1, 0, 0, 1, 1]
        assert (rollout["policy_version"], rollout["newest_policy_version"]) == (0, 1)
