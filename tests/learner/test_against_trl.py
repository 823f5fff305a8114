"""One update of TRL's `GRPOTrainer` and one of ours, on the same rollouts."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.support.learning import assert_same, build_learner, load, random_groups, train
from vigor_core.advantages import DrGrpo, Grpo

ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-4, "max_grad_norm": 0.1}


def update_by_trl(folder, groups, output_dir, **settings):
    rows = [(group, rollout) for group in groups for rollout in group.rollouts]
    config = GRPOConfig(
        output_dir,
        use_cpu=True,
        bf16=False,
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=len(rows) // 2,
        gradient_accumulation_steps=2,
        max_completion_length=12,
        temperature=0.7,
        pad_to_multiple_of=None,
        learning_rate=ADAM["lr"],
        adam_epsilon=ADAM["eps"],
        max_grad_norm=ADAM["max_grad_norm"],
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    trainer = GRPOTrainer(
        str(folder),
        lambda **_: [rollout.reward for _, rollout in rows],
        config,
        Dataset.from_dict({"prompt": ["unused"] * len(groups)}),
        rollout_func=lambda *_: {
            "prompt_ids": [group.prompt_token_ids for group, _ in rows],
            "completion_ids": [rollout.token_ids for _, rollout in rows],
            "logprobs": [rollout.logprobs for _, rollout in rows],
        },
    )
    trainer.train()
    start = load(folder).state_dict()
    fall = {name: start[name] - value for name, value in trainer.model.state_dict().items()}
    return trainer.state.log_history[0]["grad_norm"], fall


@pytest.mark.parametrize(
    ("theirs", "ours", "advantage"),
    [
        ({"loss_type": "grpo"}, {}, Grpo(ddof=1)),
        ({"loss_type": "dapo"}, {"weighting": "token"}, Grpo(ddof=1)),
        ({"loss_type": "cispo", "epsilon_high": 5.0}, {"name": "cispo"}, Grpo(ddof=1)),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            {"name": "gspo"},
            Grpo(ddof=1),
        ),
        ({"loss_type": "dr_grpo", "scale_rewards": "none"}, {"fixed_length": 12}, DrGrpo()),
    ],
)
def test_one_update_agrees(tiny_model, model, tmp_path, monkeypatch, theirs, ours, advantage):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    groups = random_groups(model, sizes=(4, 4, 4, 4), temperature=0.7)
    for group in groups:
        scores = advantage.scores([rollout.reward for rollout in group.rollouts])
        for rollout, score in zip(group.rollouts, scores, strict=True):
            rollout.advantage = score
    stats, fall = train(build_learner(tiny_model, loss=ours, optimizer=ADAM), groups)
    norm, expected = update_by_trl(tiny_model, groups, tmp_path, **theirs)
    # TRL adds 1e-4 to the standard deviation, where we add 1e-6.
    assert stats.grad_norm == pytest.approx(norm, rel=5e-4)
    assert_same(fall, expected, tolerance=1e-3)
