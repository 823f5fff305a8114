"""Joining a rollout's pieces. Each token here is one byte, or one of a few longer ones."""

from array import array

import pytest

from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.sampling import GenerationRequest, Piece
from vigor_allocator.pool.pieces import join
from vigor_proto.batches import Sampling
from vigor_proto.rollout import Span

EOS, CLOSING, WORDS = 256, 257, 258
LONGER = {EOS: b"<|end|>", CLOSING: b"</answer>", WORDS: b"ND more"}


async def decode(token_ids):
    return b"".join(LONGER.get(t) or bytes([t]) for t in token_ids).decode(errors="replace")


async def joined(token_ids, cut, ending, stop=()):
    def span(first, end, version):
        places = range(len(token_ids))[first:end]
        return Span(array("i", token_ids[first:end]), array("f", [-n for n in places]), version)

    prompt = GenerationRequest(
        EncodedTokens.of([1]), 99, 1.0, Sampling(stop=list(stop)), {CLOSING: "</answer>"}
    )
    last = Piece(span(cut, None, 4), "not to be trusted", ending)
    return await join(prompt, [span(0, cut, 3)], last, decode)


@pytest.mark.parametrize(
    ("token_ids", "ending", "stop", "kept", "text", "reason"),
    [
        ([*"é€😀".encode(), EOS], "stop_token", [], 10, "é€😀", "stop"),
        ([*b"so 4", CLOSING], "stop_token", [], 5, "so 4</answer>", "stop"),
        ([*b"so 4", EOS], "stop_token", ["<|end|>"], 5, "so 4", "stop"),
        ([*b"on and on"], "length", ["END"], 9, "on and on", "length"),
        ([*b"the END"], "stop_string", ["END"], 7, "the END", "stop"),
        ([*b"the END"], "length", ["END"], 7, "the END", "stop"),
        ([*b"the END and on", EOS], "stop_token", ["END"], 7, "the END", "stop"),
        ([*b"a END, b END"], "stop_string", ["END"], 5, "a END", "stop"),
        ([*b"a long END"], "stop_string", ["a long END", "on"], 5, "a lon", "stop"),
        ([*b"the E", WORDS, *b"!!"], "length", ["END"], 6, "the END", "stop"),
        ([*"a😀b and on".encode()], "length", ["😀b"], 6, "a😀b", "stop"),
    ],
)
async def test_a_rollout_ends_the_same_wherever_it_was_cut(
    token_ids, ending, stop, kept, text, reason
):
    for cut in range(1, kept):
        rollout = await joined(token_ids, cut, ending, stop)
        assert (rollout.text, rollout.finish_reason) == (text, reason)
        assert rollout.token_ids == token_ids[:kept]
        assert rollout.logprobs == [-n for n in range(kept)]
        assert [(len(s.token_ids), s.policy_version) for s in rollout.spans] == [
            (cut, 3),
            (kept - cut, 4),
        ]
