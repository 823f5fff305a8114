"""Two-digit sums for a tiny transformer, and the starting models that give it three regimes."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from benchmarks.learning.policy import Answer, Forward, Quality
from benchmarks.learning.tiny_model import ANSWER_TOKENS, DIGITS, PROMPT_TOKENS, Transformer

_a, _b = np.divmod(np.arange(10_000), 100)
_sum = _a + _b
SUMS = np.stack([_a // 10, _a % 10, _b // 10, _b % 10, _sum % 10, _sum // 10 % 10, _sum // 100], 1)
"""Every problem as tokens: four digits, then the answer's three, units first."""

HELD_OUT, PROMPTS, _LESSONS = np.split(np.random.default_rng(0).permutation(10_000), [1000, 3048])
_SOLUTIONS = [tuple(row) for row in SUMS[:, PROMPT_TOKENS:].tolist()]
_CARRIES = _a % 10 + _b % 10 >= 10
_PLACES = 10 ** np.arange(PROMPT_TOKENS + ANSWER_TOKENS)[::-1]
_ENTROPY_PROBLEMS = 200
_STARTS = Path(__file__).with_name("starts")
"""Stored, since teaching on another processor gives a model that learns at another pace."""


class Regime(NamedTuple):
    """How the starting model is taught, by supervised steps on sums that RL never sees."""

    carry_weight: float
    """How often a sum with a carry is shown, against one without."""
    until: float
    """The pass rate at which teaching stops."""
    tens_only: bool = False
    """Only the tens digit is graded, and the model is taught to vary the other two. A prompt then
    has a hundred likely correct answers, as a real one has many wordings."""


REGIMES = {
    "mixed": Regime(1.0, until=0.25),
    "split": Regime(0.02, until=0.6),
    "open": Regime(1.0, until=0.25, tens_only=True),
}


class TinyPolicy:
    problems: Sequence[int] = PROMPTS.tolist()

    def __init__(self, model: Transformer, tens_only: bool) -> None:
        self._model, self._tens_only = model, tens_only

    def parameters(self) -> Iterable[nn.Parameter]:
        return self._model.parameters()

    def sample(self, problems: Sequence[int], random: np.random.Generator) -> list[Answer]:
        # A row of digits is held as one number, so that equal rows can share a forward pass.
        rows = np.array(problems) * DIGITS**ANSWER_TOKENS
        for length in range(PROMPT_TOKENS, len(_PLACES)):
            prefixes, which = np.unique(rows, return_inverse=True)
            with torch.inference_mode():
                chances = self._model(_digits(prefixes)[:, :length], wanted=1)[:, 0].exp().numpy()
            digits = (chances.cumsum(1)[which, :-1] < random.random((len(rows), 1))).sum(1)
            rows = rows + digits * _PLACES[length]
        return list(map(Answer, problems, map(tuple, _digits(rows)[:, PROMPT_TOKENS:].tolist())))

    def reward(self, answer: Answer) -> float:
        solution = _SOLUTIONS[answer.problem]
        return float(
            answer.tokens[1] == solution[1] if self._tens_only else answer.tokens == solution
        )

    def prepare(self, answers: Sequence[Answer]) -> Forward:
        distinct, places = np.unique(_numbers(answers), return_inverse=True)
        rows, which = _digits(distinct), torch.from_numpy(places)
        return lambda: _answer_logprobs(self._model, rows).index_select(0, which).flatten()

    @torch.inference_mode()
    def evaluate(self) -> Quality:
        answers = self.sample(HELD_OUT[:_ENTROPY_PROBLEMS].tolist(), np.random.default_rng(0))
        logprobs = self._model(_digits(_numbers(answers))[:, :-1])
        entropy = -float((logprobs.exp() * logprobs).sum()) / len(answers)
        return Quality.of(self.pass_rates(HELD_OUT), entropy)

    @torch.inference_mode()
    def pass_rates(self, problems: np.ndarray) -> np.ndarray:
        """The exact chance of sampling a right answer, so evaluation adds no noise."""
        rows = torch.from_numpy(SUMS[problems])
        if self._tens_only:
            tens = self._model.first_two_digits(rows[:, :PROMPT_TOKENS]).sum(1)
            return tens.gather(1, rows[:, PROMPT_TOKENS + 1, None])[:, 0].numpy()
        return _answer_logprobs(self._model, rows).sum(1).exp().numpy()


def starting_policy(regime: str) -> TinyPolicy:
    model = Transformer()
    model.load_state_dict(_starting_weights(regime))
    return TinyPolicy(model, REGIMES[regime].tens_only)


def _numbers(answers: Sequence[Answer]) -> np.ndarray:
    problems, tokens = map(np.array, zip(*answers, strict=True))
    return np.asarray(problems * DIGITS**ANSWER_TOKENS + tokens @ _PLACES[PROMPT_TOKENS:])


def _digits(rows: np.ndarray) -> Tensor:
    return torch.from_numpy(rows[:, None] // _PLACES % DIGITS)


def _answer_logprobs(model: Transformer, rows: Tensor) -> Tensor:
    """For rows of a prompt and an answer: each answer token's logprob."""
    distributions: Tensor = model(rows[:, :-1])
    return distributions.gather(2, rows[:, PROMPT_TOKENS:, None])[..., 0]


@cache
def _starting_weights(name: str) -> dict[str, Tensor]:
    path, regime = _STARTS / f"{name}.safetensors", REGIMES[name]
    if path.exists():
        return load_file(path)
    torch.manual_seed(0)
    model, random = Transformer(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    weights = np.where(_CARRIES[_LESSONS], regime.carry_weight, 1)
    while TinyPolicy(model, regime.tens_only).pass_rates(_LESSONS[:500]).mean() < regime.until:
        for lesson in random.choice(_LESSONS, (10, 128), p=weights / weights.sum()):
            rows = SUMS[lesson]
            if regime.tens_only:
                rows[:, [-3, -1]] = random.integers(DIGITS, size=(len(rows), 2))
            optimizer.zero_grad()
            (-_answer_logprobs(model, torch.from_numpy(rows)).mean()).backward()
            optimizer.step()
    save_file(model.state_dict(), path)
    return model.state_dict()
