"""What the simulated engine says, and how long it takes to say it."""

import asyncio
import heapq
import itertools
import json
import math
import operator
import random
import zlib
from array import array
from functools import cache

ANSWER = "42"
"""The gold answer of every prompt."""
VOCAB_SIZE = 50_000
_STREAM_TOKENS = 2**15
_FIRST_WORD = 10_000
"""The tokens of the stream are the `_STREAM_TOKENS` ids from here, each of them once."""
_RIGHT, _WRONG, _EOS = 49_001, 49_002, 49_003
_SPECIAL_TEXTS = {_RIGHT: f" \\boxed{{{ANSWER}}}", _WRONG: " \\boxed{7}", _EOS: "<|end|>"}
_FEWEST_KEPT = 3
"""A shorter run of the stream in a prompt is taken for chance, and not for a rollout so far."""
_LOGPROB_SHIFTS = 4096
_WORDS = [" the", " so", " we", " find", " that", " each", " term", " equals", ",", " then"]


def digest(*parts):
    return zlib.crc32(repr(parts).encode())


def pass_rate(token_ids):
    """Many prompts are always or never solved, as in real datasets."""
    return random.Random(digest(list(token_ids))).betavariate(0.5, 0.5)


def prompt_logprobs(weights, token_ids):
    """What the weights at this path give each token after the first: the values for a canary."""
    return [-1 - digest(weights, a, b) % 4096 / 512 for a, b in itertools.pairwise(token_ids)]


def tokenize(text):
    return list(text.encode())


def detokenize(token_ids):
    return b"".join(map(_bytes_of, token_ids)).decode(errors="replace")


@cache
def _bytes_of(token):
    """A token that the engine never generates, and that is no byte, stands for its lowest one."""
    if 0 <= token - _FIRST_WORD < _STREAM_TOKENS:
        return _WORDS[token % len(_WORDS)].encode()
    return _SPECIAL_TEXTS[token].encode() if token in _SPECIAL_TEXTS else bytes([token % 256])


class _Column:
    """JSON values laid end to end, so that any run of them is one slice."""

    def __init__(self, values, separator=","):
        texts = [value + separator for value in values]
        self._starts = [0, *itertools.accumulate(map(len, texts))]
        self._text, self._trim = "".join(texts), len(separator)

    def take(self, start, count):
        if not count:
            return ""
        return self._text[self._starts[start] : self._starts[start + count] - self._trim]


@cache
def _stream_ids():
    """The stream's tokens, and the place of each."""
    ids = random.Random(0).sample(range(_FIRST_WORD, _FIRST_WORD + _STREAM_TOKENS), _STREAM_TOKENS)
    return ids, {token: place for place, token in enumerate(ids)}


@cache
def _stream_logprobs():
    draw = random.Random(0)
    return array("f", (-draw.expovariate(2) for _ in range(_STREAM_TOKENS + _LOGPROB_SHIFTS)))


@cache
def _stream():
    ids, logprobs = _stream_ids()[0], [repr(value) for value in _stream_logprobs()]
    words = [_WORDS[token % len(_WORDS)] for token in ids]
    return {
        "text": _Column(words, ""),
        "ids": _Column(map(str, ids)),
        "logprobs": _Column(logprobs),
        "tokens": _Column(f'"{word}"' for word in words),
        "top": _Column(f'{{"{w}":{p}}}' for w, p in zip(words, logprobs, strict=False)),
        "triples": _Column(f"[{p},{i},null]" for p, i in zip(logprobs, itertools.cycle(ids))),
        "offsets": _Column(str(4 * place) for place in range(_STREAM_TOKENS)),
    }


def mislabelled_tokens(trajectory, weights_of):
    """How many of its logprobs are not those of `weights_of(the version of their span)`."""
    place, wrong = _stream_ids()[1].get(trajectory.token_ids[0]), 0
    for span in trajectory.spans if place is not None else ():
        first = place + digest(weights_of(span.policy_version)) % _LOGPROB_SHIFTS
        wrong += sum(map(operator.ne, span.logprobs, _stream_logprobs()[first:]))
        place += len(span.logprobs)
    return wrong


def split_prompt(token_ids):
    """The prompt proper, and the tokens after it that an earlier request generated."""
    ids, places = _stream_ids()
    last, count = places.get(token_ids[-1], -1), 0
    while count <= min(last, len(token_ids) - 2) and token_ids[-1 - count] == ids[last - count]:
        count += 1
    cut = len(token_ids) - (count if count >= _FEWEST_KEPT else 0)
    return token_ids[:cut], token_ids[cut:]


class Completion:
    """A run of a fixed random token stream, then an answer and EOS.

    Where it starts decides its length and its answer. So one that goes on from `earlier` tokens,
    on any engine, is the rest of the same rollout. Its logprobs depend on the weights.
    """

    def __init__(self, draw, median_tokens, sigma, max_tokens, rate, key, weights, earlier):
        first = _stream_ids()[1][earlier[0]] if earlier else draw.randrange(_STREAM_TOKENS // 2)
        plan = random.Random(f"{first} {key}")
        wanted = max(1, round(median_tokens * math.exp(sigma * plan.gauss())))
        wanted = max(1, min(wanted, _STREAM_TOKENS // 2) - len(earlier))
        self.length = min(wanted, max_tokens)
        self.finish_reason = "stop" if wanted <= max_tokens else "length"
        self._start, self._shift = first + len(earlier), digest(weights) % _LOGPROB_SHIFTS
        self._fewest_kept = 1 if earlier else _FEWEST_KEPT
        self._answer = _RIGHT if plan.random() < rate else _WRONG

    def abort(self, decoded, has_unchecked_token=False):
        """Keeps the tokens so far. SGLang then takes one more step, which here always gives EOS."""
        kept = min(decoded, self.length - 2)
        self.length = (kept if kept >= self._fewest_kept else 0) + has_unchecked_token
        self.finish_reason, self._answer = "abort", _EOS if has_unchecked_token else None

    def column(self, name):
        if name == "ids":
            ending = self._ending()
            words = _stream()[name].take(self._start, self.length - len(ending))
            return ",".join(filter(None, [words, *map(str, ending)]))
        start = self._start + self._shift * (name in ("logprobs", "triples"))
        return _stream()[name].take(0 if name == "offsets" else start, self.length)

    def text_json(self):
        words = _stream()["text"].take(self._start, self.length - len(self._ending()))
        return json.dumps(
            words + (_SPECIAL_TEXTS[self._answer] if self.finish_reason == "stop" else "")
        )

    def _ending(self):
        if self.finish_reason == "stop":
            return [self._answer, _EOS][-self.length :]
        return [_EOS] if self._answer == _EOS else []


class Decoder:
    """Every running sequence gains a token each step. One timer stands for all the steps.

    A prefill holds up every sequence for as long as it takes.
    """

    def __init__(self, step_ms, step_ms_per_sequence, prefill_ms_per_token=0):
        self._prefill_s = prefill_ms_per_token / 1000
        self._base_s, self._each_s = step_ms / 1000, step_ms_per_sequence / 1000
        self._running = 0
        self._steps = self._at = 0.0
        """The steps taken by that time, which is in the future while a prefill is under way."""
        self._ends = []
        self._order = itertools.count()
        self._timer = None
        self.tokens = 0.0
        """Decoded so far, those of cancelled requests included."""

    async def decode(self, tokens, prefill=0, aborted=None):
        """Returns how many tokens it decoded, which is all of them unless `aborted` is resolved."""
        if not self._base_s:
            self.tokens += tokens
            return tokens
        self._advance()
        self._at += prefill * self._prefill_s
        done, began = asyncio.get_running_loop().create_future(), self._steps
        if aborted:
            aborted.add_done_callback(lambda _: done.done() or done.set_result(None))
        heapq.heappush(self._ends, (self._steps + tokens, next(self._order), done))
        self._change(+1)
        try:
            await done
        finally:
            self._advance()
            self._change(-1)
        return tokens if self._steps >= began + tokens else int(self._steps - began)

    def _step_s(self):
        return self._base_s + self._each_s * self._running

    def _advance(self):
        now = max(asyncio.get_running_loop().time(), self._at)
        steps = (now - self._at) / self._step_s() if self._running else 0
        self._steps, self._at = self._steps + steps, now
        self.tokens += steps * self._running

    def _change(self, running):
        self._running += running
        while self._ends and (self._ends[0][2].done() or self._ends[0][0] <= self._steps):
            if not (done := heapq.heappop(self._ends)[2]).done():
                done.set_result(None)
        if self._timer:
            self._timer.cancel()
        if self._ends:
            wait = max((self._ends[0][0] - self._steps) * self._step_s(), 0.001)
            self._timer = asyncio.get_running_loop().call_at(self._at + wait, self._tick)

    def _tick(self):
        self._advance()
        self._change(0)
