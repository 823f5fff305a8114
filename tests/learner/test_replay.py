"""Replayed updates against the slow, obvious computation of each loss."""

import copy
import tracemalloc

import pytest
import torch

from tests.support.learning import (
    assert_same,
    build_learner,
    changed,
    logprobs_of,
    make_group,
    plain_gradient,
    random_groups,
    shift_logprobs,
    train,
    weights_of,
)
from vigor_core.advantages import ADVANTAGES
from vigor_proto import Method, VigorError

# The learner subtracts this share of each gradient, which moves the ratios well past their clips.
RATE = 0.3
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
ENGINE_ERROR = 0.1


def clipped(ratio, advantage, low=0.2, high=0.2, dual=3.0):
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
    return loss.clamp(max=-advantage * dual) if advantage < 0 else loss


TOKEN_LOSSES = {
    "clipped": lambda now, old, a: clipped((now - old).exp(), a),
    "gspo": lambda now, old, a: clipped((now - old).mean().exp(), a, 3e-4, 4e-4, 1e9).expand_as(
        now
    ),
    "cispo": lambda now, old, a: -(now - old).exp().detach().clamp(max=1.1) * a * now,
}


def replay(learner, step=1):
    before = weights_of(learner)
    stats = learner.replay(step)
    return stats, {name: (before[name] - after) / RATE for name, after in learner.weights()}


def moved(model, learner):
    copied = copy.deepcopy(model)
    copied.load_state_dict(weights_of(learner), strict=False)
    return copied


@pytest.mark.parametrize("advantage", ["grpo", "likelihood"])
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_a_replayed_update_is_the_loss_against_the_first_logprobs(
    tiny_model, model, groups, name, advantage
):
    for group in groups:
        scores = ADVANTAGES[advantage]().scores([rollout.reward for rollout in group.rollouts])
        for rollout, score in zip(group.rollouts, scores, strict=True):
            rollout.advantage = score
    shift_logprobs(groups, -ENGINE_ERROR)
    learner = build_learner(
        tiny_model,
        loss={"name": name, "weighting": "prompt", "cispo_cap": 1.1, "correction": "truncated"}
        | {"kl": 0.1},
        optimizer={"lr": RATE * 1e8},
        trainer={"micro_batch_tokens": 40},
        replay={"updates": 1},
        advantage=Method(name=advantage),
    )
    assert train(learner, groups)[0].clip_fraction == 0

    def token_loss(now, rollout, group):
        first = logprobs_of(model, group.prompt_token_ids, rollout.token_ids).detach()
        policy = TOKEN_LOSSES[name](now, first, rollout.advantage)
        if advantage == "likelihood":
            policy = -rollout.advantage * now
        kl = (first - now).exp() - (first - now) - 1
        return torch.tensor(ENGINE_ERROR).exp() * policy + 0.1 * kl

    _, expected = plain_gradient(moved(model, learner), groups, token_loss=token_loss)
    stats, fall = replay(learner)
    assert_same(fall, expected, tolerance=1e-3)
    assert (stats.updates, stats.age, stats.batches) == (1, 0, 1)
    assert (stats.clip_fraction > 0) == (advantage == "grpo")


@pytest.mark.parametrize("correction", ["truncated", "decoupled"])
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_each_token_is_corrected_for_the_version_that_sampled_it(
    tiny_model, model, groups, name, correction
):
    older = copy.deepcopy(model)
    older.lm_head.weight.data *= 5
    for group in groups:
        for place, rollout in enumerate(group.rollouts):
            cut = len(rollout.token_ids) // 2
            stale = logprobs_of(older, group.prompt_token_ids, rollout.token_ids).tolist()[:cut]
            spans = [(cut, 0), (len(rollout.token_ids) - cut, 1)]
            group.rollouts[place] = changed(
                rollout,
                logprobs=stale + rollout.logprobs[cut:],
                spans=[{"tokens": tokens, "policy_version": version} for tokens, version in spans],
            )
    loss = {"name": name, "weighting": "prompt", "cispo_cap": 1.1, "correction": correction}
    if name == "gspo":  # Its own clips are so narrow that the replayed update would be empty.
        loss |= {"clip_low": 0.2, "clip_high": 0.5}
    learner = build_learner(
        tiny_model,
        loss=loss | {"truncated_cap": 1.3, "decoupled_bound": 1.3},
        optimizer={"lr": RATE * 1e8},
        trainer={"max_logprob_gap": 10},
        replay={"updates": 1},
    )

    def token_loss(now, rollout, group):
        first = logprobs_of(model, group.prompt_token_ids, rollout.token_ids).detach()
        weight = (first - torch.tensor(rollout.logprobs)).exp()
        weight = weight.clamp(max=1.3) if correction == "truncated" else weight * (weight <= 1.3)
        if name == "gspo":  # The rollout's ratio, with each token's own gradient.
            ratio = ((now - first).mean().detach() + now - now.detach()).exp()
            return weight * clipped(ratio, rollout.advantage, 0.2, 0.5, 1e9)
        return weight * TOKEN_LOSSES[name](now, first, rollout.advantage)

    stats, fall = train(learner, groups)
    assert stats.logprob_gap_max > 0.3
    fresh = {tensor: values / RATE for tensor, values in fall.items()}
    assert_same(fresh, plain_gradient(model, groups, token_loss=token_loss)[1], tolerance=1e-3)
    _, expected = plain_gradient(moved(model, learner), groups, token_loss=token_loss)
    assert_same(replay(learner)[1], expected, tolerance=1e-3)


def test_each_update_takes_one_mini_batch_with_the_logprobs_from_before_its_step(tiny_model, model):
    groups = random_groups(model, sizes=(3, 3, 2))[:2]
    settings = {"optimizer": {"lr": RATE * 1e8}, "trainer": {"max_logprob_gap": 10}}
    learner = build_learner(tiny_model, replay={"updates": 1}, mini_batch_prompts=1, **settings)
    train(learner, groups)

    def token_loss(now, rollout, group):
        return TOKEN_LOSSES["clipped"](now, torch.tensor(rollout.logprobs), rollout.advantage)

    for step, group in ((2, groups[0]), (3, groups[1])):
        _, expected = plain_gradient(moved(model, learner), [group], token_loss=token_loss)
        stats, fall = replay(learner, step)
        assert_same(fall, expected, tolerance=1e-3)
        assert stats.age == step - 1


def test_flat_and_discarded_batches_are_not_kept(tiny_model, groups):
    learner = build_learner(tiny_model, replay={})
    learner.add(groups[0], 1.0)
    learner.discard()
    train(learner, groups[-1:])
    stats, fall = replay(learner)
    assert (stats.updates, stats.batches, stats.loss, stats.age) == (0, 0, None, None)
    assert not any(tensor.any() for tensor in fall.values())


def test_the_memory_limit_holds_and_counts_what_is_really_used(tiny_model, model):
    learner = build_learner(tiny_model, optimizer={"lr": 0}, replay={"updates": 1, "max_gb": 2e-4})
    groups = random_groups(model, sizes=(16, 16, 2), longest=60)
    train(learner, groups)
    one_batch = learner.replay(1).memory_gb
    tracemalloc.start()
    for step in range(2, 12):
        train(learner, groups, step)
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/learner/*")])
    tracemalloc.stop()
    stats = learner.replay(11)
    assert 1 < stats.batches == int(2e-4 / one_batch) < 10
    assert sum(trace.size for trace in kept.traces) < stats.memory_gb * 1e9 <= 2e5


@pytest.fixture
def saved(tiny_model, model, tmp_path):
    """A learner with masks, temperatures and mini-batches in its buffer, and two checkpoints."""

    def build():
        return build_learner(
            tiny_model,
            optimizer=ADAM,
            replay={"updates": 6, "batches": 2},
            advantage=Method(name="rl_zvp"),
            mini_batch_prompts=2,
        )

    learner = build()
    masked = make_group(model, [4, 5], [[6, 7, 8, 9], [6, 9]], [1.0, 0.0])
    masked.rollouts[0] = changed(masked.rollouts[0], loss_mask=[1, 0, 1, 0])
    for step in (1, 2, 3):
        train(learner, [masked, *random_groups(model, seed=step, temperature=0.7)], step)
        if step > 1:
            learner.save(tmp_path / str(step), previous=tmp_path / str(step - 1))
    return learner, build


def test_a_checkpoint_replays_the_same_and_writes_only_new_batches(saved, tmp_path):
    learner, build = saved
    links = {file.name: file.stat().st_nlink for file in (tmp_path / "3/replay").glob("*.npz")}
    assert links == {"step-000002.npz": 2, "step-000003.npz": 1}
    resumed = build()
    resumed.load(tmp_path / "3")
    assert resumed.replay(3) == learner.replay(3)
    assert all(tensor.equal(weights_of(learner)[name]) for name, tensor in resumed.weights())


@pytest.mark.parametrize("damage", ["missing", "empty", "cut short", "flipped"])
def test_a_damaged_batch_is_named(saved, tmp_path, damage):
    file = tmp_path / "3/replay/step-000003.npz"
    data = file.read_bytes()
    at = data.index(b"old_logprobs.npy") + 200
    flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    file.unlink()
    if damage != "missing":
        file.write_bytes({"empty": b"", "cut short": data[:500], "flipped": flipped}[damage])
    with pytest.raises(VigorError, match=r"step-000003\.npz is missing or damaged"):
        saved[1]().load(tmp_path / "3")
