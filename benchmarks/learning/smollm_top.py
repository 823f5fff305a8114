"""SmolLM2's sums at a small part of the cost, so that a whole study fits on a CPU.

Three things make it cheap, and each departs from how a user trains:

- The model chooses only the digits of the totals. The rest of a solution is written for it.
- A rollout is not trained on past its first wrong digit. Later digits cannot change its reward, so
  this takes noise from the gradient. It also leaves each problem one text to run: its solution.
- Only the top layers' attention trains, and only where a digit is chosen. All other states stay
  those of the starting model, and are computed once.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.learning import smollm
from benchmarks.learning.policy import Answer, Forward, Quality

NEW_SUMS = range(smollm.PROMPTS.stop, smollm.PROMPTS.stop + len(smollm.HELD_OUT))
"""The problems of `smollm.new_sums`, in a policy that was started with them."""

_TRAINED_LAYERS = 8
"""In trials with four or fewer, plain GRPO gained half as much or less."""
_PASS_PROBLEMS = 32
_DIGITS = 10
_AFTER_ERROR = -1
"""Stands for each digit after the first wrong one, so that all rollouts have one length."""


class FrozenStates(NamedTuple):
    """What the starting model computes for each problem's solution."""

    places: Tensor
    """[choice]: the position that predicts each chosen digit."""
    digits: Tensor
    """[problem, choice]: the right digit."""
    hidden: Tensor
    """[problem, choice, width]: the input of the first trained layer."""
    keys: Tensor
    """[problem, trained layer, head, position, head's width]"""
    values: Tensor


@torch.no_grad()
def frozen_states(model: Any, embeddings: Tensor, texts: Tensor, trained: int) -> FrozenStates:
    """`texts` has a row for each problem, with its solution."""
    signs = (texts[0] == smollm.ALPHABET.index("=")).nonzero()
    places = (signs + torch.arange(2)).flatten()
    hidden, keys, values = [], [], []
    for part in texts[:, : places[-1] + 1].split(_PASS_PROBLEMS):
        outputs = model(inputs_embeds=embeddings[part], use_cache=True, output_hidden_states=True)
        hidden.append(outputs.hidden_states[-1 - trained][:, places])
        top = outputs.past_key_values.layers[-trained:]
        keys.append(torch.stack([layer.keys for layer in top], 1))
        values.append(torch.stack([layer.values for layer in top], 1))
    return FrozenStates(places, texts[:, places + 1], *map(torch.cat, (hidden, keys, values)))


class TopLayersPolicy:
    problems: Sequence[int] = smollm.PROMPTS

    def __init__(self, model: Any, embeddings: Tensor, states: FrozenStates) -> None:
        _, trained, _, positions, _ = states.keys.shape
        self._layers = deepcopy(model.layers[-trained:]).requires_grad_(False)
        for layer in self._layers:
            layer.self_attn.requires_grad_(True)
        self._norm = deepcopy(model.norm).requires_grad_(False)
        self._head, self._states = embeddings[:_DIGITS], states
        self._rotation = model.rotary_emb(states.hidden, states.places[None])
        self._visible = torch.arange(positions) <= states.places[:, None]
        self._solutions = [tuple(row) for row in states.digits.tolist()]

    def parameters(self) -> Iterable[nn.Parameter]:
        return [parameter for parameter in self._layers.parameters() if parameter.requires_grad]

    @torch.inference_mode()
    def sample(self, problems: Sequence[int], random: np.random.Generator) -> list[Answer]:
        distinct, rows = np.unique(problems, return_inverse=True)
        bounds = self._logprobs(distinct).exp().numpy().cumsum(2)[rows, :, :-1]
        drawn = (bounds < random.random((*bounds.shape[:2], 1))).sum(2)
        wrong = drawn != self._states.digits.numpy()[problems]
        drawn[wrong.cumsum(1) > wrong] = _AFTER_ERROR
        return list(map(Answer, problems, map(tuple, drawn.tolist())))

    def reward(self, answer: Answer) -> float:
        return float(answer.tokens == self._solutions[answer.problem])

    def prepare(self, answers: Sequence[Answer]) -> Forward:
        distinct, rows = np.unique([answer.problem for answer in answers], return_inverse=True)
        drawn = torch.tensor([answer.tokens for answer in answers])
        counts = drawn != _AFTER_ERROR

        def forward() -> Tensor:
            logprobs = self._logprobs(distinct)[rows]
            chosen = logprobs.gather(2, (drawn * counts)[..., None])[..., 0]
            return (chosen * counts).flatten()

        return forward

    def evaluate(self) -> Quality:
        return self.qualities(smollm.HELD_OUT)[0]

    @torch.inference_mode()
    def qualities(self, problems: Sequence[int]) -> tuple[Quality, Quality]:
        """When sampling, and when decoding greedily. Entropy is along the right solution."""
        logprobs = torch.cat([self._logprobs(part) for part in np.array_split(problems, 4)])
        digits = self._states.digits[list(problems)]
        pass_rates = logprobs.gather(2, digits[..., None]).sum((1, 2)).exp()
        entropy = -float((logprobs.exp() * logprobs).sum((1, 2)).mean())
        greedy = (logprobs.argmax(2) == digits).all(1).float()
        return Quality.of(pass_rates.numpy(), entropy), Quality.of(greedy.numpy(), 0.0)

    def _logprobs(self, problems: np.ndarray) -> Tensor:
        """[problem, choice, digit], each after the right digits so far."""
        hidden, places = self._states.hidden[problems], self._states.places
        for depth, layer in enumerate(self._layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            queries, keys, values = (
                project(normed).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            queries, keys = apply_rotary_pos_emb(queries, keys, *self._rotation)
            keys = self._states.keys[problems, depth].index_copy(2, places, keys)
            values = self._states.values[problems, depth].index_copy(2, places, values)
            read = F.scaled_dot_product_attention(
                queries, keys, values, self._visible, enable_gqa=True
            )
            hidden = hidden + attention.o_proj(read.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return (self._norm(hidden) @ self._head.T).log_softmax(2)


def starting_policy(start: str, with_new_sums: bool = False) -> TopLayersPolicy:
    return TopLayersPolicy(*_starting_point(start, with_new_sums))


@cache
def _starting_point(start: str, with_new_sums: bool) -> tuple[Any, Tensor, FrozenStates]:
    model, embeddings = smollm.starting_model(start)

    def states_of(name: str, texts: Tensor) -> FrozenStates:
        def compute() -> dict[str, Tensor]:
            return frozen_states(model, embeddings, texts, _TRAINED_LAYERS)._asdict()

        return FrozenStates(**smollm.stored(f"{start}-{name}", compute))

    states = states_of("states", smollm.worked_sums()[: smollm.PROMPTS.stop])
    if with_new_sums:
        new = states_of("new-sums", smollm.new_sums())
        states = FrozenStates(states.places, *map(torch.cat, zip(states[1:], new[1:], strict=True)))
    return model, embeddings, states
