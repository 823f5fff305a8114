"""Sums in two steps for SmolLM2-135M, and its starting models.

`23+45+17=` is answered by `68+17=85`, and earns its reward only if both totals are right.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALPHABET = "0123456789+=\n"
"""A token is a place in this."""
STARTS = {"taught": 30, "barely-taught": 5}
"""The supervised steps, with a falling learning rate, that make each starting model."""
HELD_OUT, PROMPTS, _LESSONS = range(500), range(500, 1524), range(2548, 3028)
"""Places in `_all_terms`."""

_PROMPT_TOKENS = len("23+45+17=")
_LESSON_SIZE, _LESSON_LR = 16, 1e-4
_CACHE = Path(".cache/learning")


def worked_sum(terms: Sequence[int]) -> str:
    """A prompt and its solution: each step adds the first two terms that are left."""
    steps = [[total, *terms[done:]] for done, total in enumerate(accumulate(terms), 1)]
    return "=".join("+".join(map(str, step)) for step in steps) + "\n"


def worked_sums() -> Tensor:
    """[problem, token]: the held-out sums, the prompts and the lessons."""
    return _texts(_all_terms()[: _LESSONS.stop])


def new_sums() -> Tensor:
    """Further held-out sums, with no addition that a prompt or a lesson has in either step."""
    terms = _all_terms()
    seen = set().union(*(_additions(*terms[problem]) for problem in (*PROMPTS, *_LESSONS)))
    new = [row for row in terms[_LESSONS.stop :] if seen.isdisjoint(_additions(*row))]
    return _texts(new[: len(HELD_OUT)])


def starting_model(start: str) -> tuple[Any, Tensor]:
    """The layers, after a short fine-tuning on sums that RL never sees, and the embeddings.

    SmolLM2's embeddings are its output layer too. Only the rows of `ALPHABET` are kept.
    """
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = [tokenizer.encode(character, add_special_tokens=False)[0] for character in ALPHABET]
    embeddings = model.embed_tokens.weight.detach()[ids]
    del model.embed_tokens
    model.load_state_dict(stored(start, lambda: _taught(model, embeddings, STARTS[start])))
    return model, embeddings


def stored(name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Computed on the first call, and read from disk after that."""
    path = _CACHE / f"{name}.pt"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), draft := path.with_suffix(".tmp"))
        draft.replace(path)
    return torch.load(path)


@cache
def _all_terms() -> list[tuple[int, ...]]:
    """Distinct sums in which every term and every total has two digits."""
    drawn = np.random.default_rng(3).integers(10, 80, (500_000, 3))
    return list(dict.fromkeys(map(tuple, drawn[drawn.sum(1) < 100].tolist())))


def _additions(first: int, second: int, third: int) -> set[tuple[int, int]]:
    return {(first, second), (first + second, third)}


def _texts(sums: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor([list(map(ALPHABET.index, worked_sum(terms))) for terms in sums])


def _taught(model: Any, embeddings: Tensor, steps: int) -> dict[str, Tensor]:
    optimizer = torch.optim.Adam(model.parameters(), _LESSON_LR, fused=True)
    for step, texts in enumerate(worked_sums()[_LESSONS.start :].split(_LESSON_SIZE)[:steps]):
        optimizer.param_groups[0]["lr"] = _LESSON_LR * (1 - step / steps)
        hidden = model(inputs_embeds=embeddings[texts[:, :-1]], use_cache=False).last_hidden_state
        logits = hidden[:, _PROMPT_TOKENS - 1 :] @ embeddings.T
        F.cross_entropy(logits.mT, texts[:, _PROMPT_TOKENS:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()
