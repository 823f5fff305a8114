"""Models and settings that would train on a wrong gradient, refused before any service starts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vigor_proto import Engine, VigorError
from vigor_trainer.config import Config

Shape = dict[str, Any]
"""A model's `config.json`."""
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def check_trainable(config: Config) -> None:
    """Reads only `config.json`, which `check_model` has found. Importing transformers is slow."""
    if config.sampling.top_p < 1:
        raise VigorError(
            "sampling.top_p below 1 draws rollouts from another distribution than the one that is "
            "trained, which biases the gradient; set it to 1, and lower sampling.temperature for "
            "more focused rollouts (eval.top_p may stay)"
        )
    name, shape = config.model.name, _shape(config.model.name)
    if shape.get("quantization_config"):
        raise VigorError(f"the model {name!r} is quantized; train its unquantized version")
    if shape.get("is_encoder_decoder"):
        raise VigorError(f"the model {name!r} has an encoder; model.name must be a causal model")
    if config.starts_engines:
        text = shape.get("text_config") or shape
        context = config.engine.context_length or model_context(name)
        _check_context(shape, context, "set engine.context_length =")
        lora, has_experts = config.trainer.lora, any(map(text.get, _EXPERT_COUNTS))
        is_default = lora and not (lora.targets or config.model.adapter)
        if config.engine.kind == "sglang" and has_experts and is_default:
            raise VigorError(
                "SGLang cannot load an adapter on a mixture's experts; use engine.kind = "
                '"vllm", or set trainer.lora.targets = ["q_proj", "k_proj", "v_proj", "o_proj"]'
            )


def check_engines(config: Config, engines: Sequence[Engine]) -> None:
    shape = _shape(config.model.name)
    for engine in engines:
        _check_context(shape, engine.context_length, f"start {engine.url} with a context of")


def model_context(name: str) -> int | None:
    shape = _shape(name)
    return (shape.get("text_config") or shape).get("max_position_embeddings")


def long_rope_switch(shape: Shape) -> int | None:
    """The length past which a LongRoPE model changes the frequencies of all its positions."""
    shape = shape.get("text_config") or shape
    rope = shape.get("rope_parameters") or shape.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    key = "original_max_position_embeddings"
    return shape.get(key) or rope.get(key)


def _check_context(shape: Shape, context: int | None, remedy: str) -> None:
    # With a longer context, vLLM uses the long frequencies even for short rollouts.
    if (switch := long_rope_switch(shape)) and context and context > switch:
        raise VigorError(
            f"this model uses LongRoPE, and with a context past {switch} tokens the engines and "
            f"the trainer encode positions differently; {remedy} {switch}"
        )


def _shape(name: str) -> Shape:
    path = Path(name) / "config.json"
    if not path.is_file():
        import huggingface_hub as hub

        path = Path(str(hub.try_to_load_from_cache(name, "config.json")))
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise VigorError(f"model.name: cannot read the config.json of {name}: {error}") from None
