"""A rollout that is generated in pieces: how to ask for the next one, and how to join them.

An engine cannot take up a request that it has aborted. So the next piece is a new request, whose
prompt ends with the tokens so far. The engine sees only that piece as output, and cannot read a
character or a stop string that began in the one before. The text is therefore decoded afresh.
"""

import hashlib
from array import array
from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby

from vigor_allocator.pool.engines.sampling import GenerationRequest, Piece
from vigor_proto.rollout import FinishReason, Span, Trajectory

Decode = Callable[[list[int]], Awaitable[str]]


def length(spans: Sequence[Span]) -> int:
    return sum(len(span.token_ids) for span in spans)


def continuation(prompt: GenerationRequest, spans: Sequence[Span]) -> GenerationRequest:
    """The request for what is left of a rollout that has these spans."""
    return GenerationRequest(
        token_ids=prompt.token_ids.plus(_token_ids(spans)),
        max_tokens=prompt.max_tokens - length(spans),
        temperature=prompt.temperature,
        sampling=prompt.sampling,
        stop_texts=prompt.stop_texts,
    )


def piece_seed(slot_seed: int, offset: int) -> int:
    """With the slot's own seed, each piece would draw the first one's random numbers again."""
    if not offset:
        return slot_seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (slot_seed, offset), digest_size=8).digest())


def first_tokens(spans: Sequence[Span], count: int) -> list[Span]:
    """The spans of the first `count` tokens. None of them is empty."""
    kept = []
    for span in spans:
        if (taken := min(count, len(span.token_ids))) > 0:
            kept.append(Span(span.token_ids[:taken], span.logprobs[:taken], span.policy_version))
            count -= taken
    return kept


async def join(
    prompt: GenerationRequest, earlier: Sequence[Span], last: Piece, decode: Decode
) -> Trajectory:
    """Ends the rollout where an engine that had generated all of it would have."""
    spans, stops = [*earlier, last.span], prompt.sampling.stop
    token_ids = _token_ids(spans)
    count = len(token_ids) - (last.ending == "stop_token")
    text = await decode(token_ids[:count])
    reason: FinishReason = "stop"
    if any(stop in text for stop in stops):
        count, text = await _until_stop_string(token_ids[:count], text, stops, decode)
        spans = first_tokens(spans, count)
    elif last.ending == "stop_token":
        text += prompt.stop_texts.get(token_ids[-1], "")
    elif last.ending != "stop_string":
        reason = "length"
    return Trajectory(spans=_one_for_each_version(spans), text=text, finish_reason=reason)


async def _until_stop_string(
    token_ids: list[int], text: str, stops: Sequence[str], decode: Decode
) -> tuple[int, str]:
    """The fewest tokens that hold a stop string, and their text up to its end. A bisection, which
    starts with the usual case: the engine saw the string, so the last token completed it."""
    too_few, enough, tried = 0, len(token_ids), len(token_ids) - 1
    while enough - too_few > 1:
        shorter = await decode(token_ids[:tried])
        if any(stop in shorter for stop in stops):
            enough, text = tried, shorter
        else:
            too_few = tried
        tried = (too_few + enough) // 2
    first = min((stop for stop in stops if stop in text), key=text.find)
    return enough, text[: text.find(first) + len(first)]


def _token_ids(spans: Sequence[Span]) -> list[int]:
    return array("i", b"".join(span.token_ids for span in spans)).tolist()


def _one_for_each_version(spans: Sequence[Span]) -> list[Span]:
    merged = []
    for version, group in groupby(spans, key=lambda span: span.policy_version):
        run = list(group)
        logprobs = array("d" if any(span.logprobs.typecode == "d" for span in run) else "f")
        for span in run:
            logprobs.fromlist(span.logprobs.tolist())
        merged.append(Span(array("i", _token_ids(run)), logprobs, version))
    return merged
