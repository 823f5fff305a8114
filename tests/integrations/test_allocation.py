"""What the verl, slime and SkyRL adapters do without their stacks. `tests/stacks` has those."""

import asyncio
import random
from argparse import Namespace
from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.support.allocators import allocator
from tests.support.simulated_engine import SimulatedEngine
from tests.support.stacks import assert_own_baselines
from vigor_client import AsyncClient
from vigor_integrations import slime
from vigor_integrations._allocation import Allocator
from vigor_integrations._support import require_version
from vigor_proto import VigorError

PROMPTS = 32


def reward_of(prompt, number):
    rate = random.Random(prompt).betavariate(0.5, 0.5)
    return float(random.Random(f"{prompt} {number}").random() < rate)


class Stack:
    """Its rollouts end in an order that `timing` sets, with no clock."""

    def __init__(self, timing=0, reward=reward_of):
        self.started, self.running, self.overlaps = [], set(), False
        self._draw, self._reward = random.Random(timing), reward

    async def roll_out(self, prompt, number):
        self.started.append((prompt, number))
        self.overlaps |= number >= 2 and any(earlier < 2 for _, earlier in self.running)
        self.running.add((prompt, number))
        try:
            for _ in range(int(self._draw.expovariate(1 / 20))):
                await asyncio.sleep(0)
        finally:
            self.running.remove((prompt, number))
        return (prompt, number), self._reward(prompt, number), {"acc": reward_of(prompt, number)}


async def test_shaping_changes_no_allocation_where_the_stack_says_what_is_correct():
    def shaped():
        return Stack(reward=lambda prompt, number: random.Random(prompt * 99 + number).random())

    plain = await Allocator({}, 8).run(1, PROMPTS, Stack().roll_out)
    told = await Allocator({"correct_key": "acc"}, 8).run(1, PROMPTS, shaped().roll_out)
    untold = await Allocator({}, 8).run(1, PROMPTS, shaped().roll_out)
    assert told.groups == plain.groups != untold.groups
    with pytest.raises(VigorError, match="no number under 'passed'"):
        await Allocator({"correct_key": "passed"}, 8).run(1, PROMPTS, shaped().roll_out)


@pytest.mark.parametrize("name", ["vigor", "xrpo"])
async def test_groups_equal_the_allocators_whatever_the_timing(name):
    batch = {
        "step": 3,
        "strategy": {"name": name, "budget": PROMPTS * 8},
        "prompts": [
            {"id": str(place), "token_ids": [1, 2], "task": {"type": "external"}}
            for place in range(PROMPTS)
        ],
    }
    async with (
        SimulatedEngine() as engine,
        allocator(engine=[engine.url], vocab_size=50_000) as api,
        AsyncClient(str(api.base_url)) as client,
    ):
        served = await client.run(
            batch, lambda asked: [reward_of(int(r.prompt_id), r.index) for r in asked]
        )
    expected = [[(p, r.index) for r in group.rollouts] for p, group in enumerate(served.groups)]
    for timing in range(4):
        options = {"strategy": {"name": name}, "lookahead": timing > 0}
        allocated = await Allocator(options, 8).run(3, PROMPTS, Stack(timing).roll_out)
        assert allocated.groups == expected


async def test_look_ahead_overlaps_rounds_and_leaves_nothing_running():
    unused = 0
    for timing in range(8):
        stack = Stack(timing)
        allocated = await Allocator({}, 8).run(timing, PROMPTS, stack.roll_out)
        assert stack.overlaps and not stack.running
        kept = [rollout for group in allocated.groups for rollout in group]
        assert sorted(kept + allocated.unused) == sorted(stack.started)
        unused += allocated.metrics["vigor/unused_rollouts"]
    assert 0 < unused < 8 * len(kept) / 10


async def test_without_look_ahead_nothing_is_wasted():
    stack = Stack()
    allocated = await Allocator({"lookahead": False}, 5).run(0, PROMPTS, stack.roll_out)
    assert (len(stack.started), allocated.unused, stack.overlaps) == (PROMPTS * 5, [], False)


async def test_the_logged_reward_is_the_first_rounds():
    stack = Stack(reward=lambda prompt, number: float(prompt < 4 and number != 0))
    metrics = (await Allocator({}, 8).run(0, 8, stack.roll_out)).metrics
    assert (metrics["vigor/reward"], metrics["vigor/mixed_groups"]) == (0.25, 0.5)


async def test_a_failed_prompt_gives_its_budget_to_the_others():
    stack = Stack(reward=lambda *slot: None if slot == (3, 1) else reward_of(*slot))
    allocated = await Allocator({}, 8).run(0, PROMPTS, stack.roll_out)
    assert [place for place, group in enumerate(allocated.groups) if not group] == [3]
    assert sum(map(len, allocated.groups)) == PROMPTS * 8
    assert {(3, 0), (3, 1)} <= set(allocated.unused)


async def test_every_prompt_may_fail():
    allocated = await Allocator({}, 8).run(0, 4, Stack(reward=lambda *_: None).roll_out)
    assert allocated.groups == [[]] * 4


@pytest.mark.parametrize(
    ("reward", "error"),
    [(lambda prompt, _: 1 / prompt, ZeroDivisionError), (lambda *_: float("nan"), VigorError)],
)
async def test_a_broken_reward_ends_the_step(reward, error):
    stack = Stack(reward=reward)
    with pytest.raises(error):
        await Allocator({}, 8).run(0, PROMPTS, stack.roll_out)
    assert not stack.running


@pytest.mark.parametrize(
    ("options", "mean_size", "cause"),
    [
        ({"stratgy": {}}, 8, "vigor.stratgy"),
        ({"strategy": {"name": "vigour"}}, 8, "unknown strategy"),
        ({"strategy": {"name": "dapo"}}, 8, "fixed number of rows"),
        ({"strategy": {"name": "knapsack"}}, 8, "history"),
        ({"strategy": {"budget": 64}}, 8, "no budget"),
        ({"strategy": {"audit": 2}}, 8, "no audit"),
        ({"strategy": {"name": "uniform"}}, 1, "2 rollouts"),
        ({}, 1, "2 rollouts"),
    ],
)
def test_options_are_refused(options, mean_size, cause):
    with pytest.raises(VigorError, match=cause):
        Allocator(options, mean_size).require_supported("test", 8, [])


@pytest.mark.parametrize("found", ["0.10.0", "0.91", "1.0.9"])
def test_another_minor_version_is_refused(monkeypatch, found):
    monkeypatch.setattr(metadata, "version", lambda _: found)
    with pytest.raises(VigorError, match=f"supports verl 0.9, and found {found}"):
        require_version("verl", "0.9")


def test_slimes_advantages_follow_the_groups_in_any_order():
    groups = [index for index, size in enumerate([2, 30, 6, 2, 14, 2, 6, 2]) for _ in range(size)]
    random.Random(0).shuffle(groups)
    given = [float(row % 3 == 0) for row in range(len(groups))]
    samples = [
        SimpleNamespace(group_index=index, get_reward_value=lambda _, reward=reward: reward)
        for index, reward in zip(groups, given, strict=True)
    ]
    args = Namespace(
        advantage_estimator="grpo", rewards_normalization=True, grpo_std_normalization=True
    )
    rewards, advantages = slime.group_advantages(args, samples)
    assert rewards == given
    assert_own_baselines(groups, rewards, advantages)


def test_slimes_refusal_names_every_flag():
    flags = {
        "custom_reward_post_process_path": None,
        "custom_convert_samples_to_train_data_path": "mine.convert",
        "dynamic_sampling_filter_path": "mine.filter",
        "over_sampling_batch_size": 16,
        **dict.fromkeys(("group_rm", "partial_rollout", "log_passrate"), True),
    }
    args = Namespace(n_samples_per_prompt=8, rollout_batch_size=8, **flags)
    with pytest.raises(VigorError) as refusal:
        slime.generate_rollout(args, 0, None)
    assert all(f"--{name.replace('_', '-')} must" in str(refusal.value) for name in flags)
