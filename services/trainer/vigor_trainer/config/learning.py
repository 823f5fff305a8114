"""The sections that say what is trained and how: [model], [loss], [replay], [trainer] and so on."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from vigor_proto.base import Strict

Weighting = Literal["prompt", "rollout", "token"]

_LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "weighting": "rollout"},
    "cispo": {"weighting": "token"},
}


class ModelConfig(Strict):
    """`[model]`: the model to train."""

    name: str = Field(min_length=1)
    """A causal language model of transformers: a Hugging Face name, or a folder. A LoRA
    adapter's folder stands for its base model, with that folder as `adapter`."""
    adapter: Path | None = None
    """A LoRA adapter in PEFT's format to go on training. It decides `trainer.lora`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


class LossConfig(Strict):
    """`[loss]`: what is minimised. The ratio is a token's probability now over its probability
    before this step's first update."""

    name: Literal["clipped", "gspo", "cispo"] = "clipped"
    """The token loss. `clipped` is GRPO's."""
    weighting: Weighting = "prompt"
    """What counts equally in the loss. The default is `rollout` for GSPO and `token` for CISPO."""
    fixed_length: int | None = Field(None, ge=1)
    """Divide each rollout's loss by this in place of its own length, as Dr. GRPO does."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below at 1 minus this. The default is 0.0003 for GSPO."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio is clipped above at 1 plus this: 0.28 is clip-higher. 0.0004 for GSPO."""
    dual_clip: float = Field(3.0, gt=1)
    """`clipped` only: the largest ratio that counts where the advantage is negative."""
    cispo_cap: float = Field(5.0, gt=0)
    """`cispo` only: the largest ratio that counts."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the starting model. At 0 no such model is kept."""
    correction: Literal["auto", "none", "truncated", "decoupled"] = "auto"
    """Weighs each token by the trainer's probability over the engine's. `truncated` caps that
    weight, and `decoupled` drops tokens past a bound. `auto` is `truncated` where the trainer or
    the engines compute in 16 bits or `trainer.max_staleness` is above 0, and otherwise `none`."""
    truncated_cap: float = Field(2.0, ge=1)
    """The largest weight of the `truncated` correction."""
    decoupled_bound: float = Field(5.0, ge=1)
    """The `decoupled` correction drops tokens whose weight is above this."""

    @model_validator(mode="before")
    @classmethod
    def _take_the_named_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return _LOSS_DEFAULTS.get(str(given.get("name")), {}) | given
        return given

    @model_validator(mode="after")
    def _has_a_length_to_fix(self) -> Self:
        if self.fixed_length and self.weighting == "token":
            raise ValueError("fixed_length needs the weighting `prompt` or `rollout`")
        return self

    def resolved(self, engines_differ: bool) -> Self:
        """With `auto` decided, by whether the engines' logprobs differ from the trainer's."""
        if self.correction != "auto":
            return self
        return self.model_copy(update={"correction": "truncated" if engines_differ else "none"})


class OptimizerConfig(Strict):
    """`[optimizer]`: the settings of AdamW."""

    lr: float = Field(1e-6, ge=0)
    """The learning rate after warm-up."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    """The decay rates of Adam's running means of the gradient and of its square."""
    eps: float = Field(1e-8, gt=0)
    """Added to the denominator of Adam's update."""
    weight_decay: float = Field(0.0, ge=0)
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: float = Field(1.0, ge=0)
    """A longer gradient is scaled down to this. 0 turns clipping off."""
    warmup_steps: int = Field(0, ge=0)
    """The learning rate rises linearly, and reaches `lr` at this step."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    final_lr_fraction: float = Field(0.0, ge=0, le=1)
    """The share of `lr` towards which `linear` and `cosine` fall."""


class ReplayConfig(Strict):
    """`[replay]`: train on past batches again. It is off unless the section is there."""

    updates: int = Field(7, ge=0, le=1024)
    """Further updates after each fresh batch, each on a past batch. 0 turns replay off."""
    batches: int = Field(32, ge=1, le=4096)
    """How many of the latest batches are kept to draw from."""
    max_gb: float = Field(4.0, gt=0, le=1024)
    """The most host memory for the kept batches on each rank. Past it, the oldest are dropped."""


class LoraConfig(Strict):
    """`[trainer.lora]`: train low-rank adapters. It is off unless the section is there."""

    rank: int = Field(16, ge=1, le=4096)
    """The rank of each adapter."""
    alpha: float = Field(32.0, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    targets: list[str] = Field(default_factory=list)
    """What to adapt: linear layers such as `q_proj`, and experts' weights such as
    `experts.gate_up_proj`. Empty means all in the text model but the output layer."""


class TrainerConfig(Strict):
    """`[trainer]`: the processes that compute gradients, their memory, and when they give up."""

    processes: int = Field(1, ge=1, le=64)
    """FSDP2 ranks on this node."""
    max_staleness: int = Field(0, ge=0, le=16)
    """How many policy versions generation may lag behind training. The default is 1 with
    `[replay]` where the engines have GPUs of their own, so that they need not wait for it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU for each rank where there are GPUs."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the forward and backward passes; trained weights and the optimizer stay in float32.
    `auto` is bfloat16 on GPUs that have it, and otherwise float32."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one pass on one rank: lower it to save memory. A longer rollout goes alone.
    The default is 16,384 on a GPU and 1,024 on a CPU."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass: far less memory, a third more arithmetic.
    The default is true on a GPU and false on a CPU."""
    offload: bool = False
    """Keep weights, gradients and the optimizer in CPU memory, and lend the GPU each layer."""
    lora: LoraConfig | None = None
    """Train low-rank adapters only. Engines get the adapter, and the run saves it too."""
    max_logprob_gap: float = Field(0.5, gt=0)
    """Stop if the engine's and the trainer's logprobs differ by more than this on average."""
    max_loss: float = Field(1e4, gt=0)
    """Stop if the loss is further than this from 0."""


class LearningConfig(Strict):
    """The part of a run's config that the learner reads."""

    model: ModelConfig
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    replay: ReplayConfig | None = None
    trainer: TrainerConfig = TrainerConfig()

    @model_validator(mode="after")
    def _correct_stale_rollouts(self) -> Self:
        if self.trainer.max_staleness:
            self.loss = self.loss.resolved(engines_differ=True)
        return self
