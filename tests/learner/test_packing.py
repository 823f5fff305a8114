import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vigor_trainer.learner.packing import pack_rectangles, pack_trees, shared_tokens
from vigor_trainer.learner.prefix_tree import PrefixTree
from vigor_trainer.learner.samples import Sample

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=12)
GROUPS = st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=6)), max_size=8)
CPU = torch.device("cpu")


def samples_of(groups):
    return [
        Sample((*prompt, *completion), len(prompt), trained=[len(prompt)])
        for prompt, completions in groups
        for completion in completions
    ]


def tree_size(samples):
    return PrefixTree([sample.token_ids for sample in samples], CPU).size


def rectangle_size(samples):
    rows = {sample.token_ids for sample in samples}
    return len(rows) * max(map(len, rows))


@pytest.mark.parametrize(
    ("pack", "size"), [(pack_trees, tree_size), (pack_rectangles, rectangle_size)]
)
@given(groups=GROUPS, budget=st.integers(1, 80), ranks=st.integers(1, 4))
def test_every_sample_is_in_one_pass_within_the_budget(pack, size, groups, budget, ranks):
    samples = samples_of(groups)
    passes = pack(samples, budget, ranks)
    assert len(passes) % ranks == 0
    assert sorted(id(s) for one in passes for s in one) == sorted(map(id, samples))
    distinct = [{sample.token_ids for sample in one} for one in passes]
    assert sum(map(len, distinct)) == len({sample.token_ids for sample in samples})
    for one, sequences in zip(passes, distinct, strict=True):
        assert len(sequences) <= 1 or size(one) <= budget


@given(sequences=st.lists(TOKENS.map(tuple), min_size=1, max_size=12))
def test_a_tree_holds_each_prefix_once(sequences):
    tree = PrefixTree(sequences, CPU)
    assert tree.size == len({s[:n] for s in sequences for n in range(1, len(s) + 1)})
    for sequence in sequences:
        places = tree.places[sequence]
        assert tuple(tree.inputs["input_ids"][0, places].tolist()) == sequence
        assert tree.inputs["position_ids"][0, places].tolist() == list(range(len(sequence)))


def test_ranks_get_like_shares_of_a_skewed_batch():
    rng = random.Random(0)
    groups = [
        ([number] * 200, [[i] * rng.randint(100, 2500) for i in range(size)])
        for number, size in enumerate([30] * 4 + [14] * 4 + [6] * 8)
    ]
    samples = samples_of(groups)
    sizes = [shared_tokens(one) for one in pack_trees(samples, 16_384, 8)]
    slowest = sum(max(sizes[start : start + 8]) for start in range(0, len(sizes), 8))
    assert slowest < 1.15 * shared_tokens(samples) / 8


def test_thirty_long_rollouts_need_no_attention_mask():
    prompt = tuple(range(2048))
    tree = PrefixTree([prompt + (i,) * 8192 for i in range(30)], CPU)
    assert tree.size == 2048 + 30 * 8192
    assert [(len(block.keys), block.is_chain) for block in tree._blocks] == [(10_240, True)] * 30
