"""An episode has one advantage and one weight, however many rows it makes."""

import pytest

from tests.support.episodes import group_of, make_episode, random_episodes
from tests.support.learning import (
    assert_same,
    build_learner,
    changed,
    plain_gradient,
    train,
    weights_of,
)
from vigor_proto import Method

GSPO = {"name": "gspo", "clip_low": 0.9, "clip_high": 9}
ZVP = Method(name="rl_zvp")
# At 24 tokens, the rows of most episodes are in different passes.
BUDGETS = pytest.mark.parametrize("budget", [24, 1024])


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
    return random_episodes(model, rows=1)


@pytest.fixture(scope="module")
def in_three_rows(model):
    return random_episodes(model, rows=3)


@BUDGETS
@pytest.mark.parametrize("weighting", ["token", "rollout", "prompt"])
def test_three_rows_give_the_gradient_of_one(
    tiny_model, model, in_one_row, in_three_rows, weighting, budget
):
    _, expected = plain_gradient(model, list(map(as_masked_completions, in_one_row)), weighting)
    settings = {"loss": {"weighting": weighting}, "trainer": {"micro_batch_tokens": budget}}
    for groups in (in_one_row, in_three_rows):
        assert_same(train(build_learner(tiny_model, **settings), groups)[1], expected)


@BUDGETS
@pytest.mark.parametrize(
    "settings",
    [
        {"loss": GSPO, "mini_batch_prompts": 1},
        {"loss": {"name": "gspo", "clip_low": 0.01, "clip_high": 0.01}, "mini_batch_prompts": 2},
        {"loss": {"fixed_length": 9, "kl": 0.1}, "mini_batch_prompts": 3},
        {"advantage": ZVP},
        {"loss": GSPO, "advantage": ZVP, "replay": {"updates": 2}},
        {"loss": GSPO, "advantage": Method(name="likelihood"), "replay": {"updates": 2}},
    ],
)
def test_figures_over_a_rollout_are_over_the_whole_episode(
    tiny_model, in_one_row, in_three_rows, settings, budget, tmp_path
):
    def fall(groups, folder):
        settings_ = settings | {"optimizer": {"lr": 1e7}, "trainer": {"micro_batch_tokens": budget}}
        learner = build_learner(tiny_model, **settings_)
        before, (stats, _) = weights_of(learner), train(learner, groups)
        if "replay" in settings:
            learner.save(folder)
            (learner := build_learner(tiny_model, **settings_)).load(folder)
            assert learner.replay(1).updates == 2
        return stats, {name: before[name] - after for name, after in learner.weights()}

    (one, expected), (three, found) = (
        fall(in_one_row, tmp_path / "1"),
        fall(in_three_rows, tmp_path / "3"),
    )
    assert_same(found, expected)
    assert (three.trained_tokens, three.clip_fraction) == (one.trained_tokens, one.clip_fraction)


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
