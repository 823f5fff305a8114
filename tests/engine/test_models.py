"""Every kind of model gives, through the engine, the logprobs of its own plain forward pass."""

import pytest
import torch

from tests.support.engine_parts import generate, load_runner, plain_logprobs, prompts_sharing_starts
from tests.support.tiny_models import save_tiny_model
from vigor_engine.packed_runner import PackedRunner
from vigor_engine.plain_runner import PlainRunner

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG_ROPE = {
    "original_max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 16,
        "long_factor": [4.0] * 16,
    },
}
HALF_SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": ("llama", {}, PackedRunner),
    "tied llama": ("llama", {"tie_word_embeddings": True}, PackedRunner),
    "qwen2, half sliding": ("qwen2", {"use_sliding_window": True, **HALF_SLIDING}, PackedRunner),
    "qwen3": ("qwen3", {"head_dim": 16}, PackedRunner),
    "qwen3 with experts": ("qwen3_moe", EXPERTS, PackedRunner),
    "phi": ("phi", {}, PackedRunner),
    "phi3 with LongRoPE": ("phi3", LONG_ROPE, PackedRunner),
    "gpt2": ("gpt2", {"tie_word_embeddings": True}, PackedRunner),
    "mistral, all sliding": ("mistral", {"sliding_window": 7}, PackedRunner),
    "gemma3": ("gemma3_text", {"head_dim": 16, **HALF_SLIDING}, PackedRunner),
    "gemma2, capped attention": ("gemma2", {"head_dim": 16, **HALF_SLIDING}, PlainRunner),
    "bloom, biased attention": ("bloom", {}, PlainRunner),
    "lfm2, with convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, PlainRunner),
    "mamba, no attention": ("mamba", {}, PlainRunner),
}


@pytest.mark.parametrize(("model_type", "shape", "kind"), MODELS.values(), ids=MODELS)
def test_logprobs_are_the_models_own(tmp_path, model_type, shape, kind):
    # Large weights, so that attending to a wrong token shows.
    save_tiny_model(tmp_path, model_type, initializer_range=0.15, **shape)
    runner = load_runner(tmp_path)
    assert type(runner) is kind
    samples = generate(runner, prompts_sharing_starts(), max_tokens=9, temperature=0.7)
    for sample, expected in zip(samples, plain_logprobs(tmp_path, samples, 0.7), strict=True):
        assert [draw.logprob for draw in sample.draws] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("shape", [{"sliding_window": None}, {"sliding_window": 7}])
def test_the_kernel_of_gpus_and_half_precision_agrees(tmp_path, shape):
    save_tiny_model(tmp_path, "mistral", initializer_range=0.1, **shape)
    runner = load_runner(tmp_path, dtype="float16")
    assert type(runner) is PackedRunner
    samples = generate(runner, prompts_sharing_starts(), max_tokens=9)
    for sample, expected in zip(samples, plain_logprobs(tmp_path, samples), strict=True):
        assert [draw.logprob for draw in sample.draws] == pytest.approx(expected, abs=0.02)


def test_longrope_is_packed_only_below_its_switch(tmp_path):
    save_tiny_model(tmp_path, "phi3", **LONG_ROPE)
    assert load_runner(tmp_path).context_length == 512
    assert type(load_runner(tmp_path, context_length=1024)) is PlainRunner


def test_scoring_a_prompt_gives_the_logits_that_generation_used(tiny_model):
    runner = load_runner(tiny_model)
    (sample,) = generate(runner, [[5, 6, 7]], max_tokens=6)
    with torch.inference_mode():
        logprobs = runner.logits(sample.tokens)[2:-1].log_softmax(-1)
    scored = [float(row[token]) for row, token in zip(logprobs, sample.completion, strict=True)]
    assert scored == pytest.approx([draw.logprob for draw in sample.draws], abs=1e-5)
