"""A transformers model as a function from samples to the logprobs of their trained tokens."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vigor_trainer.learner import prefix_tree
from vigor_trainer.learner.head import Squash, Targets, sliced_logprobs, whole_logprobs
from vigor_trainer.learner.packing import Pass, pack_rectangles, pack_trees
from vigor_trainer.learner.samples import Sample

# In these, tokens meet only in plain attention and are placed only by `position_ids`. A test
# holds each to its own forward pass. Any other model gets a padded row for each sequence.
TREE_MODELS = frozenset(
    {
        "cohere", "gemma", "gemma3_text", "glm4", "gpt_neox", "granite", "llama", "mistral",
        "mixtral", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
    }
)  # fmt: skip


class Scores(NamedTuple):
    logprobs: Tensor
    entropies: Tensor
    forward_tokens: int


class _PaddedRows:
    def __init__(self, sequences: Iterable[tuple[int, ...]], device: torch.device) -> None:
        distinct = list(dict.fromkeys(sequences))
        width = max(map(len, distinct))
        self.size = width * len(distinct)
        self.places = {row: i * width + np.arange(len(row)) for i, row in enumerate(distinct)}
        # The padding follows the tokens, so a causal model needs no mask.
        rows = [row + (0,) * (width - len(row)) for row in distinct]
        self.inputs = {"input_ids": torch.tensor(rows, device=device)}


class Scorer(nn.Module):
    """The root of FSDP, so that the output layer is whole while the logprobs are computed."""

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self._device, self._dtype = device, dtype
        config = model.config.get_text_config()
        caps_attention = getattr(config, "attn_logit_softcapping", None)
        # Code that comes with a model may use a known type's name.
        is_stock = type(model).__module__.startswith("transformers.models.")
        self._uses_trees = (
            is_stock and model.config.model_type in TREE_MODELS and not caps_attention
        )
        self._squash = _squash_of(config)
        self._slices_head = type(model.get_output_embeddings()) is nn.Linear
        rope = getattr(config, "rope_parameters", None) or {}
        is_long_rope = rope.get("rope_type") == "longrope"
        self._short_rope = rope["original_max_position_embeddings"] if is_long_rope else np.inf
        if self._uses_trees:
            model.set_attn_implementation(prefix_tree.ATTENTION)
        elif caps_attention:
            model.set_attn_implementation("eager")

    def pack(self, samples: Sequence[Sample], budget: int, ranks: int) -> list[Pass]:
        pack = pack_trees if self._uses_trees else pack_rectangles
        # LongRoPE changes the frequencies of a whole pass once one position is past its limit.
        short = [sample for sample in samples if len(sample.token_ids) - 1 <= self._short_rope]
        long = [sample for sample in samples if len(sample.token_ids) - 1 > self._short_rope]
        return [*pack(short, budget, ranks), *pack(long, budget, ranks)]

    def forward(self, samples: Iterator[Sample], with_entropy: bool = False) -> Scores:
        """Takes an iterator because FSDP would search a list, token by token, for tensors."""
        return self._score(list(samples), with_entropy)

    def _score(self, samples: list[Sample], with_entropy: bool) -> Scores:
        # A sequence's last token predicts nothing.
        fed = [sample.token_ids[:-1] for sample in samples]
        layout = (prefix_tree.PrefixTree if self._uses_trees else _PaddedRows)(fed, self._device)
        predicting = [
            layout.places[sequence][np.asarray(sample.trained) - 1]
            for sequence, sample in zip(fed, samples, strict=True)
        ]
        places, targets = self._targets(samples, np.concatenate(predicting), with_entropy)
        hidden = self._hidden_states(layout.inputs) if self._slices_head else None
        if hidden is None:
            self._slices_head = False
            logits = self._run(layout.inputs).flatten(0, 1).index_select(0, places)
            return Scores(*whole_logprobs(logits, targets), layout.size)
        rows = hidden.flatten(0, 1).index_select(0, places).to(self._dtype)
        head = self.model.get_output_embeddings()
        return Scores(*sliced_logprobs(rows, head, self._squash, targets), layout.size)

    def _targets(
        self, samples: list[Sample], places: prefix_tree.Indices, with_entropy: bool
    ) -> tuple[Tensor, Targets]:
        """One row of logits serves all the tokens drawn at one place and one temperature."""
        temperatures, kinds = np.unique([s.temperature for s in samples], return_inverse=True)
        token_kinds = np.repeat(kinds, [len(sample.trained) for sample in samples])
        distinct, rows = np.unique(places * len(temperatures) + token_kinds, return_inverse=True)
        row_places, row_kinds = np.divmod(distinct, len(temperatures))
        token_ids = [sample.token_ids[place] for sample in samples for place in sample.trained]
        return torch.as_tensor(row_places, device=self._device), Targets(
            torch.tensor(temperatures[row_kinds, None], dtype=torch.float32, device=self._device),
            torch.as_tensor(rows, device=self._device),
            torch.tensor(token_ids, device=self._device),
            with_entropy,
        )

    def _hidden_states(self, inputs: dict[str, Any]) -> Tensor | None:
        """What the output layer is given, or None if the model's logits are not what we expect.

        The layer answers with known numbers, which shows what the model does to them afterwards.
        """
        head = self.model.get_output_embeddings()
        ramp = torch.linspace(-60, 60, head.out_features, device=self._device)[None, None]
        with _intercepted(head, ramp.clone()) as given:
            logits = self._run(inputs)
        expected = self._squash(ramp)
        if len(given) == 1 and logits.shape == ramp.shape and logits.float().allclose(expected):
            return given[0]
        return None

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, torch.bfloat16, mixed, cache_enabled=False):
            logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits


def _squash_of(config: Any) -> Squash:
    def setting(name: str) -> float | None:
        return getattr(config, name, None)

    scale = setting("logit_scale") or setting("lm_head_multiplier") or 1.0
    cap = setting("final_logit_softcapping") or setting("logits_soft_cap")
    return Squash(scale / (setting("logits_scaling") or 1.0), cap)


@contextlib.contextmanager
def _intercepted(layer: nn.Module, answer: Tensor) -> Iterator[list[Tensor]]:
    given: list[Tensor] = []

    def record(inputs: Tensor) -> Tensor:
        given.append(inputs)
        return answer

    own_forward, layer.forward = layer.forward, record
    try:
        yield given
    finally:
        layer.forward = own_forward
