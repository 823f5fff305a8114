"""Each shortcut saves the work that it claims to, and leaves the gradient as it was."""

import pytest
import torch

from tests.support.learning import (
    assert_same,
    build_learner,
    changed,
    distributions,
    load,
    logprobs_of,
    make_group,
    plain_gradient,
    random_groups,
    surrogate,
    train,
    weights_of,
)
from vigor_proto import Method
from vigor_trainer.learner import head


def check(folder, model, groups, weighting="prompt", token_loss=surrogate, **settings):
    settings["loss"] = {"weighting": weighting, **settings.get("loss", {})}
    stats, fall = train(build_learner(folder, **settings), groups)
    loss, gradient = plain_gradient(model, groups, weighting, token_loss)
    assert_same(fall, gradient)
    assert stats.loss == pytest.approx(loss, abs=1e-5)
    norm = torch.cat([tensor.flatten() for tensor in gradient.values()]).norm()
    assert stats.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    return stats


@pytest.mark.parametrize("weighting", ["prompt", "rollout", "token"])
@pytest.mark.parametrize("budget", [1, 30, 1000])
def test_the_gradient_does_not_depend_on_the_packing(tiny_model, model, groups, weighting, budget):
    stats = check(tiny_model, model, groups, weighting, trainer={"micro_batch_tokens": budget})
    assert stats.logprob_gap_max < 1e-5


def test_a_prompt_and_identical_rollouts_go_through_once(tiny_model, model):
    completions = [[3, 4, 5]] * 20 + [[3, 4, 6]] * 5 + [[3, 9, 9, 9]] * 4 + [[3]]
    group = make_group(model, list(range(10, 110)), completions, [1.0] * 19 + [0.0] * 11)
    stats = check(tiny_model, model, [group])
    assert (stats.forward_tokens, stats.trained_tokens) == (100 + len([3, 4, 9, 9]), 92)


@pytest.mark.parametrize(("prompt", "completion"), [(40, 300), (300, 270), (300, 90)])
def test_rollouts_longer_than_an_attention_block(tiny_model, model, prompt, completion):
    tokens = torch.randint(3, 259, [5, 400], generator=torch.Generator().manual_seed(0)).tolist()
    completions = [row[: completion - i] for i, row in enumerate(tokens[1:])]
    groups = [
        make_group(model, tokens[0][:prompt], completions, [1.0, 0.0, 0.0, 0.5]),
        make_group(model, tokens[0][:9], [[3, 4], [5]], [1.0, 0.0]),
    ]
    stats = check(tiny_model, model, groups, trainer={"micro_batch_tokens": 4096})
    assert stats.forward_tokens <= prompt + 4 * completion


def test_a_long_prompt_with_short_rollouts(tiny_model, model):
    completions = [[3 + i] * 40 for i in range(10)]
    group = make_group(model, list(range(3, 253)) * 2, completions, [1.0, 0.0] * 5)
    assert check(tiny_model, model, [group]).forward_tokens == 500 + 10 * 39


def test_flat_groups_cost_nothing_but_count_in_the_divisor(tiny_model, model, groups):
    with_flat, without = check(tiny_model, model, groups), check(tiny_model, model, groups[:-1])
    assert with_flat.forward_tokens == without.forward_tokens
    assert with_flat.grad_norm == pytest.approx(without.grad_norm * 3 / 4)


def test_groups_are_trained_on_while_others_are_awaited(tiny_model, groups):
    learner = build_learner(tiny_model, trainer={"micro_batch_tokens": 30})
    for group in groups[:2]:
        learner.add(group, 1.0)
    assert learner.model.lm_head.weight.grad.any()
    learner.discard()
    fresh = build_learner(tiny_model, trainer={"micro_batch_tokens": 30})
    assert train(learner, groups)[0] == train(fresh, groups)[0]
    torch.testing.assert_close(weights_of(learner), weights_of(fresh), rtol=0, atol=0)


def test_a_released_learner_waits_until_the_step_ends(tiny_model, model, groups):
    learner = build_learner(tiny_model, trainer={"micro_batch_tokens": 30})
    learner.release()
    for group in groups:
        learner.add(group, 1.0)
    assert learner.model.lm_head.weight.grad is None
    assert_same(train(learner, [])[1], plain_gradient(model, groups)[1])


def test_the_vocabulary_in_slices(tiny_model, model, groups, monkeypatch):
    monkeypatch.setitem(head._SLICE_LOGITS, "cpu", 1)
    groups[0] = make_group(model, [5, 6], [[255, 256, 3], [258, 0]], [1.0, 0.0])
    check(tiny_model, model, groups)


def test_activation_checkpointing_runs_each_layer_again(tiny_model, model, groups):
    check(tiny_model, model, groups, trainer={"activation_checkpointing": True})
    learner = build_learner(tiny_model, trainer={"activation_checkpointing": True})
    calls = []
    learner.model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    train(learner, groups)
    assert len(calls) == 2


def test_each_group_has_its_own_temperature(tiny_model, model):
    groups = [*random_groups(model, temperature=0.6), *random_groups(model, temperature=1.2)]
    assert check(tiny_model, model, groups).logprob_gap_max < 1e-5


@pytest.mark.parametrize("weighting", ["prompt", "rollout", "token"])
def test_what_is_outside_the_loss_changes_nothing(tiny_model, model, groups, weighting):
    groups[0] = make_group(model, [5, 6], [[3, 4, 5, 6], [7, 8]], [1.0, 0.0])
    groups[0].rollouts[0] = changed(groups[0].rollouts[0], loss_mask=[1, 0, 1, 0])
    expected = plain_gradient(model, groups, weighting)[1]
    rollout = groups[1].rollouts[0]
    groups[1].rollouts += [
        changed(rollout, loss_mask=[0] * rollout.length),
        changed(rollout, token_ids=[], logprobs=[]),
        rollout.model_copy(update={"train": False}),
    ]
    groups.append(groups[1].model_copy(update={"outcome": "dropped"}))
    groups.append(groups[1].model_copy(update={"outcome": "error", "rollouts": []}))
    assert_same(
        train(build_learner(tiny_model, loss={"weighting": weighting}), groups)[1], expected
    )


def test_ragged_groups_keep_their_own_baselines(tiny_model, model):
    # 52 rollouts, which would also cut evenly into four groups of 13.
    groups = random_groups(model, sizes=(30, 14, 6, 2), longest=3)
    groups[0] = make_group(model, [4], [[3 + i] for i in range(30)], [1.0] * 29 + [0.0])
    assert groups[0].rollouts[-1].advantage == pytest.approx(-5.3851, abs=1e-4)
    check(tiny_model, model, groups)


@pytest.mark.parametrize("rewards", [[1.0], [0.35] * 30])
def test_a_lone_rollout_and_equal_rewards_move_nothing(tiny_model, model, rewards):
    group = make_group(model, [4], [[3 + i] for i in range(len(rewards))], rewards)
    group.rollouts[0].spans[0].logprobs[0] -= 0.25
    stats, fall = train(build_learner(tiny_model), [group])
    assert (stats.grad_norm, stats.forward_tokens) == (0, 0)
    assert stats.logprob_gap == pytest.approx(0.25, abs=1e-5)
    assert not any(tensor.any() for tensor in fall.values())


def test_rl_zvp_trains_on_flat_groups(tiny_model, model, groups, monkeypatch):
    monkeypatch.setitem(head._SLICE_LOGITS, "cpu", 1)
    groups.append(make_group(model, [4], [[5, 6, 7], [8, 9]], [0.4, 0.4], temperature=0.05))
    groups.append(make_group(model, [5], [[5, 6]], [1.0]))

    def token_loss(logprobs, rollout, group):
        if rollout.advantage or len(group.rollouts) == 1:
            return surrogate(logprobs, rollout, group)
        sequence = (group.prompt_token_ids, rollout.token_ids, group.metadata["temperature"])
        logits = distributions(model, *sequence).detach()
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        advantage = 0.2 * entropy if rollout.correct else -0.2 * (entropy.max() - entropy)
        return -advantage * (logprobs - logprobs.detach()).exp()

    zvp = {"advantage": Method(name="rl_zvp", alpha=0.2)}
    check(tiny_model, model, groups, token_loss=token_loss, **zvp)


def test_kl_pulls_every_rollout_towards_the_starting_model(tiny_model, model, groups):
    learner = build_learner(tiny_model, loss={"kl": 0.5}, optimizer={"lr": 2e7})
    assert train(learner, groups)[0].kl == 0
    moved = load(tiny_model)
    moved.load_state_dict(weights_of(learner))

    def token_loss(logprobs, rollout, group):
        gap = logprobs_of(model, group.prompt_token_ids, rollout.token_ids).detach() - logprobs
        return surrogate(logprobs, rollout, group) + 0.5 * (gap.exp() - gap - 1)

    stats, fall = train(learner, groups, step=2)
    gradient = plain_gradient(moved, groups, token_loss=token_loss)[1]
    assert_same(fall, {name: 0.2 * tensor for name, tensor in gradient.items()})
    assert stats.kl > 1e-3


def test_a_correction_weighs_tokens_by_the_engines_logprobs(tiny_model, model, groups):
    for rollout in groups[1].rollouts:
        rollout.spans[0].logprobs[0] -= 1.0
    groups[0].rollouts[0].spans[0].logprobs[0] += 0.5

    def token_loss(logprobs, rollout, group):
        weight = (logprobs.detach() - torch.tensor(rollout.logprobs)).exp().clamp(max=2)
        return weight * surrogate(logprobs, rollout, group)

    stats = check(tiny_model, model, groups, token_loss=token_loss, trainer={"max_staleness": 1})
    assert stats.logprob_gap_max == pytest.approx(1.0, abs=1e-5)


def test_mini_batches_are_clipped_against_the_weights_before_the_step(tiny_model, model, groups):
    def token_loss(logprobs, rollout, group):
        ratio = (logprobs - torch.tensor(rollout.logprobs)).exp()
        clipped.append((ratio - 1).abs().max() > 0.05)
        advantage = rollout.advantage
        return -torch.min(ratio * advantage, ratio.clamp(0.95, 1.05) * advantage)

    clipped, plain = [], load(tiny_model)
    settings = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-4}
    adam = torch.optim.AdamW(plain.parameters(), weight_decay=0, **settings)
    for batch in ([groups[1], groups[3]], [groups[2], groups[0]]):
        gradient = plain_gradient(plain, batch, token_loss=token_loss)[1]
        for name, weight in plain.named_parameters():
            weight.grad = gradient[name]
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
        adam.step()
    learner = build_learner(
        tiny_model,
        loss={"clip_low": 0.05, "clip_high": 0.05},
        optimizer=settings | {"max_grad_norm": 0.1},
        trainer={"micro_batch_tokens": 30},
        mini_batch_prompts=2,
    )
    stats, fall = train(learner, groups)
    assert any(clipped)
    assert stats.logprob_gap_max < 1e-5
    start = model.state_dict()
    assert_same(fall, {name: start[name] - value for name, value in plain.state_dict().items()})
