"""What the adapter cannot do correctly, each with its remedy."""

from collections.abc import Iterator
from typing import Any

from vigor_integrations._support import refuse
from vigor_proto import Method

_ADAPTER = "VigorGRPOTrainer"
_NO_SUCH_SAMPLING = "the allocator's engines sample with temperature and top_p only"
_OWN_ENGINES = "the allocator's engines generate, and the adapter updates them"
_ONE_REWARD = "the allocator ranks and scores each group by one summed reward"
_REQUIRED = {
    "use_vllm": (False, _OWN_ENGINES),
    "use_transformers_continuous_batching": (False, _OWN_ENGINES),
    "top_k": (0, _NO_SUCH_SAMPLING),
    "min_p": (None, _NO_SUCH_SAMPLING),
    "repetition_penalty": (1.0, _NO_SUCH_SAMPLING),
    "generation_kwargs": (None, _NO_SUCH_SAMPLING),
    "multi_objective_aggregation": ("sum_then_normalize", _ONE_REWARD),
}
# A merge of `B @ A` into a linear layer's weight would leave these out.
_BEYOND_PLAIN_LORA = ("use_dora", "lora_bias", "modules_to_save", "target_parameters")


def require_supported_settings(args: Any) -> None:
    """Checked before TRL acts on them, as by starting vLLM."""
    refuse(_ADAPTER, _of_settings(args))


def require_supported(trainer: Any, strategy: Method, advantage: Method) -> None:
    refuse(_ADAPTER, [*_of_methods(strategy, advantage), *_of_hooks(trainer), *_of_model(trainer)])


def _of_settings(args: Any) -> Iterator[str]:
    for name, (required, reason) in _REQUIRED.items():
        if (getattr(args, name) or None) != (required or None):
            yield f"{name} must be {required!r}, since {reason}"
    if args.scale_rewards == "batch":
        yield "scale_rewards must be 'group' or 'none', since each group is scored alone"
    if args.max_completion_length is None:
        yield "max_completion_length must be set"
    if args.top_p < 1 and args.vllm_importance_sampling_correction:
        yield (
            "top_p below 1 needs vllm_importance_sampling_correction=False, since it can change "
            "the engine's logprobs but not the trainer's"
        )


def _of_methods(strategy: Method, advantage: Method) -> Iterator[str]:
    if "budget" in strategy.model_dump():
        yield "strategy must have no budget, since generation_batch_size is the budget"
    if advantage.name == "rl_zvp":
        yield "the advantage rl_zvp needs `vigor train`, since TRL has one advantage for a rollout"


def _of_hooks(trainer: Any) -> Iterator[str]:
    if trainer.rollout_func or trainer.tools or trainer.environment_factories:
        yield "rollout_func, tools and environment_factory must be unset: a rollout is one turn"
    if trainer._is_vlm:
        yield "processing_class must be a tokenizer, since prompts are text only"


def _of_model(trainer: Any) -> Iterator[str]:
    state = trainer.accelerator.state
    fsdp1 = getattr(getattr(state, "fsdp_plugin", None), "fsdp_version", 2) != 2
    if fsdp1 or getattr(state.deepspeed_plugin, "zero_stage", 0) == 3:
        yield "FSDP1 and ZeRO-3 weights cannot be published; use DDP, FSDP2 or ZeRO-2"
    if getattr(trainer.model, "is_quantized", False):
        yield "a quantized model cannot be published"
    if configs := getattr(trainer.model, "peft_config", None):
        config = configs.get("default")
        is_plain = (
            getattr(config, "peft_type", None) == "LORA"
            and trainer.model.active_adapters == ["default"]
            and not any(getattr(config, name) for name in _BEYOND_PLAIN_LORA)
            and not any(
                "lora_embedding" in name or "trainable_tokens" in name
                for name, _ in trainer.model.named_parameters()
            )
        )
        if not is_plain:
            yield "peft must be one plain LoRA adapter on linear layers, named 'default'"
