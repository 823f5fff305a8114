"""An episode has one advantage and one weight, however many rows it makes."""

import pytest

from tests.support.episodes import group_of, make_episode, random_episodes
from tests.support.learning import (
    assert_same,
    build_learner,
    changed,
    load,
    plain_gradient,
    train,
    weights_of,
)
from tests.support.tiny_models import save_tiny_model
from vigor_proto import Method

GSPO = {"name": "gspo", "clip_low": 0.9, "clip_high": 9}
ZVP = Method(name="rl_zvp")


def as_masked_completions(group):
    """Episodes of one row, in the form that `plain_gradient` takes."""
    start = group.rollouts[0].turns[0].context_tokens
    flat = ("token_ids", "logprobs", "loss_mask")
    rollouts = [
        changed(r, turns=[], **{name: getattr(r, name)[start:] for name in flat})
        for r in group.rollouts
    ]
    prompt = group.rollouts[0].token_ids[:start]
    return group.model_copy(update={"prompt_token_ids": prompt, "rollouts": rollouts})


@pytest.fixture(scope="module")
def in_one_row(model):
    return random_episodes(model, "appended")


@pytest.fixture(scope="module")
def in_three_rows(model):
    return random_episodes(model, "repeated")


@pytest.mark.parametrize("budget", [24, 1024])
@pytest.mark.parametrize("weighting", ["token", "rollout", "prompt"])
def test_three_rows_give_the_gradient_of_one(
    tiny_model, model, in_one_row, in_three_rows, weighting, budget
):
    _, expected = plain_gradient(model, list(map(as_masked_completions, in_one_row)), weighting)
    settings = {"loss": {"weighting": weighting}, "trainer": {"micro_batch_tokens": budget}}
    for groups in (in_one_row, in_three_rows):
        assert_same(train(build_learner(tiny_model, **settings), groups)[1], expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": GSPO, "mini_batch_prompts": 1},
        {"loss": {"name": "gspo", "clip_low": 0.01, "clip_high": 0.01}, "mini_batch_prompts": 2},
        {"loss": {"fixed_length": 9, "kl": 0.1}, "mini_batch_prompts": 3},
        {"loss": GSPO, "advantage": ZVP, "replay": {"updates": 2}},
        {"loss": GSPO, "advantage": Method(name="likelihood"), "replay": {"updates": 2}},
    ],
)
def test_figures_over_a_rollout_are_over_the_whole_episode(
    tiny_model, model, in_one_row, in_three_rows, settings, tmp_path_factory
):
    def outcome(groups, budget):
        given = settings | {"optimizer": {"lr": 1e7}, "trainer": {"micro_batch_tokens": budget}}
        learner = build_learner(tiny_model, **given)
        before, (stats, _) = weights_of(learner), train(learner, groups)
        if "replay" in settings:
            learner.save(folder := tmp_path_factory.mktemp("run") / "checkpoint")
            (learner := build_learner(tiny_model, **given)).load(folder)
            assert learner.replay(1).updates == 2
        fall = {name: before[name] - after for name, after in learner.weights()}
        return fall, (stats.trained_tokens, stats.clip_fraction)

    unrelated_rows = random_episodes(model, "dropped")
    for found, expected in (
        (outcome(in_three_rows, 1024), outcome(in_one_row, 1024)),
        # At 12 tokens, an episode's rows are in different passes.
        (outcome(unrelated_rows, 12), outcome(unrelated_rows, 1024)),
    ):
        assert_same(found[0], expected[0])
        assert found[1] == expected[1]


def test_rl_zvp_goes_by_the_highest_entropy_of_the_whole_episode(tmp_path):
    # With the usual small weights, every token has nearly the same entropy.
    folder = save_tiny_model(tmp_path, initializer_range=0.3)
    all_wrong = random_episodes(load(folder), "dropped")[-1:]
    split, whole = (
        train(build_learner(folder, advantage=ZVP, trainer={"micro_batch_tokens": n}), all_wrong)[1]
        for n in (12, 1024)
    )
    assert_same(split, whole)


def test_a_history_that_is_rewritten_at_its_end_goes_through_the_model_once(tiny_model, model):
    turns = [(None, [*range(3, 43 + 10 * number), 200], [7, 8]) for number in range(5)]
    episode = make_episode(model, turns, reward=1.0, advantage=1.0)
    learner = build_learner(tiny_model, trainer={"micro_batch_tokens": 100})
    stats, _ = train(learner, [group_of([episode])])
    assert stats.logprob_gap_max < 1e-4
    assert stats.forward_tokens == 80 + 2 * len(turns)


@pytest.mark.parametrize(("budget", "passes"), [(50, 1), (60, 1), (110, 1), (100, 2)])
def test_branches_share_their_history_within_the_budget(tiny_model, model, budget, passes):
    history = [(None, [3] * 10, [4] * 5), (0, [5] * 75, [6] * 5)]
    branches = [(1, [10 + number], [7, 8]) for number in range(4 if passes == 1 else 2)]
    episode = make_episode(model, history + branches, reward=1.0, advantage=1.0)
    learner = build_learner(tiny_model, trainer={"micro_batch_tokens": budget})
    stats, _ = train(learner, [group_of([episode])])
    assert stats.logprob_gap_max < 1e-4
    assert stats.trained_tokens == 10 + 2 * len(branches)
    # A branch's last token is not fed to the model.
    assert stats.forward_tokens == 95 * passes + 2 * len(branches)
