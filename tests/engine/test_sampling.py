"""Draws follow the distribution that their logprobs state."""

import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests.support.engine_parts import new_samples
from vigor_engine.sampling import draw_tokens

# In one block of tokens and in several, the last of which is partly padding.
PROBS = {3: 0.4, 255: 0.25, 256: 0.2, 700: 0.1, 1099: 0.05}


def draws(probs, count, **distribution):
    logits = torch.full([1100], -1e4)
    logits[list(probs)] = torch.tensor(list(probs.values())).log() + 7
    samples = new_samples([[0]] * count, 1, **distribution)
    return [draw for _, draw in draw_tokens([(sample, logits) for sample in samples])]


@pytest.mark.parametrize(
    ("distribution", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, {token: prob**2 for token, prob in PROBS.items()}),
        ({"top_k": 2}, {3: 0.4, 255: 0.25}),
        ({"top_p": 0.7}, {3: 0.4, 255: 0.25, 256: 0.2}),
        ({"top_k": 3, "top_p": 0.7}, {3: 0.4, 255: 0.25}),
        ({"min_p": 0.2}, {3: 0.4, 255: 0.25, 256: 0.2, 700: 0.1}),
    ],
)
def test_frequencies_and_logprobs_match_the_distribution(distribution, weights):
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    drawn = draws(PROBS, 3000, **distribution)
    assert {draw.token: math.exp(draw.logprob) for draw in drawn} == pytest.approx(expected, 1e-5)
    counts = Counter(draw.token for draw in drawn)
    test = chisquare([counts[token] for token in expected], [3000 * p for p in expected.values()])
    assert test.pvalue > 0.001


def test_a_nucleus_may_be_most_of_the_vocabulary():
    nearly_flat = {token: 1 - token * 1e-5 for token in range(1100)}
    tokens = [draw.token for draw in draws(nearly_flat, 1000, top_p=0.97)]
    assert 1024 < max(tokens) < 1068


def test_greedy_reports_the_untempered_logprob():
    (draw,) = draws(PROBS, 1, temperature=0, top_k=1)
    assert (draw.token, draw.logprob) == (3, pytest.approx(math.log(0.4), 1e-5))
