"""Two real FSDP ranks over gloo against one process. Run as a module, this file is a rank."""

import dataclasses
import sys
from pathlib import Path

import pytest
import torch

from tests.support.episodes import random_episodes
from tests.support.learning import (
    ONE_RANK,
    assert_same,
    build_learner,
    load,
    make_group,
    random_groups,
    train,
    weights_of,
)
from tests.support.ranks import run_ranks
from tests.support.tiny_models import save_tiny_model
from tools.gpu_check.families import save_family
from vigor_proto import Method, VigorError
from vigor_trainer.config.learning import LearningConfig, TrainerConfig
from vigor_trainer.learner.loading import load_model
from vigor_trainer.learner.ranks import join_ranks

GENTLE = {"optimizer": {"lr": 2e6}}
ADAM = {"optimizer": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-4, "max_grad_norm": 0.1}}
# So small that no token changes its experts between the two steps.
FAINT = {"optimizer": {"lr": 1e4}}
BFLOAT16 = {"precision": "bfloat16", "activation_checkpointing": True}
CASES = {
    "skewed": ("llama", {"trainer": {"micro_batch_tokens": 40}, **GENTLE}),
    "one rank has no rows": ("llama", {"loss": {"weighting": "token"}, **GENTLE}),
    "clipped mini-batches": ("llama", {"mini_batch_prompts": 2, **ADAM}),
    "tied, with KL and RL-ZVP": (
        "qwen2",
        {
            "loss": {"kl": 0.1},
            "advantage": Method(name="rl_zvp"),
            "trainer": {"activation_checkpointing": True},
            **GENTLE,
        },
    ),
    "LoRA with KL": ("qwen2", {"loss": {"kl": 0.1}, "trainer": {"lora": {"rank": 3}}, **GENTLE}),
    "replay": ("llama", {"replay": {"updates": 2}, "trainer": {"micro_batch_tokens": 40}, **ADAM}),
    "replay with LoRA and mini-batches": (
        "qwen2",
        {"replay": {"updates": 3}, "mini_batch_prompts": 2, "trainer": {"lora": {}}, **ADAM},
    ),
    "episodes with GSPO, RL-ZVP and replay": (
        "llama",
        {
            "loss": {"name": "gspo", "clip_low": 0.9, "clip_high": 9},
            "advantage": Method(name="rl_zvp"),
            "replay": {"updates": 2},
            "mini_batch_prompts": 2,
            **ADAM,
        },
    ),
    "recurrent": ("mamba", {"optimizer": {"lr": 1e6}}),
    "bfloat16": ("qwen2", {"trainer": {"precision": "bfloat16"}, **GENTLE}),
    "bfloat16 LoRA": ("qwen2", {"trainer": {"precision": "bfloat16", "lora": {}}, **GENTLE}),
    "bfloat16 with a float32 router": ("glm4-moe", {"trainer": BFLOAT16, **FAINT}),
    "LoRA on experts": ("glm4-moe", {"trainer": {"lora": {"rank": 3}}, **GENTLE}),
    "bfloat16 LoRA on experts": ("glm4-moe", {"trainer": BFLOAT16 | {"lora": {}}, **FAINT}),
    "multimodal": ("gemma3-vlm", {"optimizer": {"lr": 1e6}}),
}


def two_steps(name, root, ranks, **trainer):
    model_type, settings = CASES[name]
    # The second step repeats the first one's rollouts, which are stale by then.
    trainer |= {"max_logprob_gap": 10, **settings.get("trainer", {})}
    model = load(root / model_type)
    groups = random_groups(model, sizes=(2, 5, 3, 2), longest=4 if name == "recurrent" else 20)
    if name == "one rank has no rows":
        groups = [make_group(model, [4, 5], [[6, 7], [6, 7], [6, 7]], [1.0, 0.0, 0.0])]
        groups[0].rollouts[0].advantage = 3.0
    if name.startswith("episodes"):
        # One rank has each episode in one pass, while two share out its rows.
        groups = random_episodes(model, "dropped")
        trainer["micro_batch_tokens"] = 1024 if ranks.size == 1 else 12
    learner = build_learner(root / model_type, ranks, **settings | {"trainer": trainer})
    results = [train(learner, groups)]
    if "replay" in settings:
        before, stats = weights_of(learner), learner.replay(1)
        results.append((stats, {key: before[key] - after for key, after in learner.weights()}))
    learner.logprobs([3, 4, 5])
    learner.release()
    results.append(train(learner, groups, step=2))
    return [(figures(stats), fall) for stats, fall in results]


def figures(stats):
    """Apart from `forward_tokens`: ranks that share a group each compute its prompt."""
    every = dataclasses.asdict(stats).items()
    left_out = ("forward_tokens", "peak_memory_gb")
    return {key: value for key, value in every if value is not None and key not in left_out}


def resume(root, ranks, load_from=None, save_to=None):
    learner = build_learner(root / "qwen2", ranks, **ADAM)
    if load_from:
        learner.load(root / load_from)
    fall = train(learner, random_groups(load(root / "qwen2")))[1]
    if save_to:
        learner.save(root / save_to)
        learner.export(root / f"{save_to} model")
    return fall


def values_held_after_loading(root, ranks):
    config = LearningConfig(model={"name": str(root / "glm4-moe")}, trainer={"lora": {}})
    model, _ = load_model(config, ranks, torch.float32, seed=0)
    return ranks.gather(sum(p.numel() for p in model.parameters() if not p.is_meta))


def refusals(root, ranks):
    learner = build_learner(root / "llama", ranks)
    blocked = root / "llama" / "config.json" / "below a file"
    errors = []
    for call in (learner.export, learner.save, learner.load):
        with pytest.raises(VigorError) as error:
            call(blocked)
        errors.append(str(error.value))
    with pytest.raises(VigorError, match="cannot load the model"):
        build_learner(root / "absent", ranks)
    return ranks.gather(errors)


def act_as_a_rank(root):
    with join_ranks(TrainerConfig(device="cpu")) as ranks:
        results = {name: two_steps(name, root, ranks) for name in CASES}
        results["offload"] = two_steps("skewed", root, ranks, offload=True)
        results["resumed"] = resume(root, ranks, load_from="by one", save_to="by two")
        results["values held"] = values_held_after_loading(root, ranks)
        results["refusals"] = refusals(root, ranks)
        if ranks.rank == 0:
            torch.save(results, root / "results.pt")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    save_tiny_model(root / "llama")
    save_tiny_model(root / "qwen2", "qwen2", tie_word_embeddings=True)
    save_tiny_model(root / "mamba", "mamba", state_size=4)
    for family in ("glm4-moe", "gemma3-vlm"):
        save_family(family, root / family)
    resume(root, ONE_RANK, save_to="by one")
    return root


@pytest.fixture(scope="module")
def by_two(root):
    run_ranks([sys.executable, "-m", "tests.learner.test_ranks", root], size=2)
    return torch.load(root / "results.pt")


@pytest.mark.parametrize("name", [*CASES, "offload"])
def test_two_ranks_agree_with_one(root, by_two, name):
    tolerance = 0.06 if "bfloat16" in name else 2e-4
    by_one = two_steps("skewed" if name == "offload" else name, root, ONE_RANK)
    for (stats, fall), (expected_stats, expected) in zip(by_two[name], by_one, strict=True):
        assert_same(fall, expected, tolerance)
        assert stats == pytest.approx(expected_stats, rel=tolerance, abs=tolerance / 10)


def test_a_checkpoint_moves_between_one_rank_and_two(root, by_two):
    assert_same(by_two["resumed"], resume(root, ONE_RANK, "by one", save_to="twice by one"))
    assert_same(resume(root, ONE_RANK, "by two"), resume(root, ONE_RANK, "twice by one"))


def test_two_ranks_export_the_whole_model(root, by_two):
    learner = build_learner(root / "qwen2")
    learner.load(root / "by two")
    exported = dict(load(root / "by two model").named_parameters())
    torch.testing.assert_close(exported, weights_of(learner), rtol=0, atol=0)


def test_only_one_rank_reads_the_model(by_two):
    first, second = by_two["values held"]
    assert first > 0 == second


def test_a_disk_fault_stops_every_rank_with_its_cause(by_two):
    first, second = by_two["refusals"]
    assert first == second
    assert all("Not a directory" in error for error in first)


if __name__ == "__main__":
    act_as_a_rank(Path(sys.argv[1]))
