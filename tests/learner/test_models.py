"""Whatever the architecture, the learner agrees with the model's own forward pass."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaForCausalLM

from tests.support.learning import (
    assert_same,
    build_learner,
    load,
    logprobs_of,
    make_group,
    plain_gradient,
    random_groups,
    train,
)
from tests.support.tiny_models import save_tiny_model
from vigor_trainer.learner.scorer import TREE_MODELS

WINDOW = {"sliding_window": 5}
MIXED_LAYERS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
LONG_ROPE = {
    "original_max_position_embeddings": 14,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 16,
        "long_factor": [4.0] * 16,
    },
}
TREES = [
    ("cohere", {"logit_scale": 3.0, "tie_word_embeddings": True}),
    ("gemma", {"head_dim": 32}),
    ("gemma3_text", MIXED_LAYERS | {"head_dim": 32, "final_logit_softcapping": 0.3}),
    ("glm4", {"head_dim": 32}),
    ("gpt_neox", {}),
    ("granite", {"logits_scaling": 0.25, "attention_multiplier": 2.0}),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    ("llama", {"num_attention_heads": 8, "num_key_value_heads": 2}),
    ("mistral", WINDOW),
    ("mixtral", WINDOW | EXPERTS | {"num_local_experts": 4}),
    ("olmo2", {}),
    ("olmo3", MIXED_LAYERS),
    ("phi", {}),
    ("phi3", WINDOW | {"tie_word_embeddings": True}),
    ("phi3", LONG_ROPE),
    ("qwen2", MIXED_LAYERS | {"use_sliding_window": True, "tie_word_embeddings": True}),
    ("qwen3", MIXED_LAYERS | {"use_sliding_window": True, "head_dim": 16}),
    ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}),
    ("smollm3", MIXED_LAYERS | {"use_sliding_window": True, "no_rope_layer_interval": 2}),
]
OTHERS = [
    ("bloom", {}),
    ("gemma2", MIXED_LAYERS | {"head_dim": 32, "attn_logit_softcapping": 0.01}),
    ("gpt2", {"tie_word_embeddings": True}),
    ("gpt_oss", MIXED_LAYERS | EXPERTS | {"num_local_experts": 4}),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ("mamba", {"state_size": 4}),
    ("qwen3_5_text", DELTA_NET | {"layer_types": ["linear_attention", "full_attention"]}),
]


def check(folder, groups=None):
    model = load(folder)
    groups = groups or random_groups(model, sizes=(3, 2, 2))
    stats, fall = train(build_learner(folder), groups)
    assert stats.logprob_gap_max < 2e-5
    assert_same(fall, plain_gradient(model, groups)[1], tolerance=1e-3)
    mixed = [(g, r) for g in groups for r in g.rollouts if r.advantage]
    return stats.forward_tokens / sum(len(g.prompt_token_ids + r.token_ids) - 1 for g, r in mixed)


def test_every_model_that_shares_prefixes_is_tested():
    assert {model_type for model_type, _ in TREES} == TREE_MODELS


@pytest.mark.parametrize(("model_type", "settings"), TREES)
def test_models_that_share_prefixes(tmp_path, model_type, settings):
    assert check(save_tiny_model(tmp_path, model_type, **settings)) < 0.9


@pytest.mark.parametrize(("model_type", "settings"), OTHERS)
def test_other_models_get_a_row_for_each_rollout(tmp_path, model_type, settings):
    assert check(save_tiny_model(tmp_path, model_type, **settings)) >= 1


def test_a_window_shorter_than_a_long_rollout(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=200)
    completions = [[3, *range(3, 259)], [4, *range(258, 3, -1)]]
    check(folder, [make_group(load(folder), [5, 6, 7], completions, [1.0, 0.0])])


def test_a_model_that_changes_its_logits_in_an_unknown_way(tiny_model, monkeypatch):
    own_forward = LlamaForCausalLM.forward

    def forward(self, *args, **kwargs):
        output = own_forward(self, *args, **kwargs)
        output.logits = output.logits + output.logits.sin()
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)
    check(tiny_model)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}),
    ],
)
def test_the_exported_model_is_the_trained_one(tmp_path, model_type, settings, lora):
    folder = save_tiny_model(tmp_path / "start", model_type, **settings)
    learner = build_learner(folder, trainer={"lora": lora})
    tokens = list(range(5, 15))
    before = learner.logprobs(tokens)
    train(learner, random_groups(load(folder), sizes=(2, 2)))
    learner.export(tmp_path / "trained")
    exported = load(tmp_path / "trained")
    found = logprobs_of(exported, tokens[:1], tokens[1:]).tolist()
    assert found == pytest.approx(learner.logprobs(tokens), abs=1e-4)
    assert found != pytest.approx(before, abs=1e-2)
    assert exported.dtype == torch.float32
