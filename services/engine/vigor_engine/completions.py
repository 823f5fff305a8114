"""`/v1/completions`: a request becomes samples, and finished samples become vLLM's reply."""

import math
import secrets
import time
from functools import partial
from itertools import accumulate
from typing import Any

from vigor_engine.adapter import LoadedAdapter
from vigor_engine.engine import BuiltinEngine
from vigor_engine.sample import Distribution, FinishReason, Sample, Stops
from vigor_engine.scheduler import GenerationError
from vigor_engine.text import check_vocabulary, tokenize
from vigor_engine.wire import CompletionRequest, TokenizeRequest
from vigor_service.problems import ProblemError

Json = dict[str, Any]

_MOST_TOKENS_SCORED = 2048
# Each completion holds its prompt, and the reply repeats it for each.
_MOST_PROMPT_TOKENS_IN_ALL = 2**24
# Dividing by less overflows; vLLM draws the same line.
_LEAST_TEMPERATURE = 1e-5


async def complete(engine: BuiltinEngine, request: CompletionRequest) -> Json:
    prompt = await _prompt(engine, request)
    async with engine.admission():
        if reason := engine.why_not_generating():
            raise ProblemError(503, reason)
        # Looked up only now, so that a request held by a pause gets the version loaded meanwhile.
        adapter = engine.adapter_named(request.model)
        samples = _samples(engine, request, prompt, adapter)
        try:
            is_scored = request.prompt_logprobs is not None
            scores = await _score(engine, prompt, adapter) if is_scored else None
            reasons = await engine.generate(samples)
        except GenerationError as error:
            raise ProblemError(500, str(error)) from error
    shared = {
        "prompt_logprobs": scores,
        "prompt_token_ids": prompt if request.return_token_ids else None,
    }
    generated = sum(len(sample.draws) for sample in samples)
    return {
        "id": f"cmpl-{secrets.token_hex(8)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": request.model or engine.name,
        "choices": [
            {"index": index, **_choice(engine, request, sample, reason), **shared}
            for index, (sample, reason) in enumerate(zip(samples, reasons, strict=True))
        ],
        "usage": {
            "prompt_tokens": len(prompt),
            "completion_tokens": generated,
            "total_tokens": len(prompt) + generated,
        },
    }


async def _prompt(engine: BuiltinEngine, request: CompletionRequest) -> list[int]:
    prompt = request.prompt
    if isinstance(prompt, str):
        text = TokenizeRequest(prompt=prompt, add_special_tokens=request.add_special_tokens)
        prompt = await tokenize(engine.tokenizer, text)
    context = engine.runner.context_length
    if not prompt:
        raise ProblemError(400, "the prompt is empty")
    if len(prompt) >= context:
        raise ProblemError(
            400, f"a prompt of {len(prompt)} tokens leaves no room in the context of {context}"
        )
    if request.prompt_logprobs is not None and len(prompt) > _MOST_TOKENS_SCORED:
        raise ProblemError(400, f"prompt_logprobs takes at most {_MOST_TOKENS_SCORED} tokens")
    if request.n * len(prompt) > _MOST_PROMPT_TOKENS_IN_ALL:
        raise ProblemError(400, f"n x the prompt's tokens is over {_MOST_PROMPT_TOKENS_IN_ALL}")
    check_vocabulary(prompt, engine.vocab_size)
    return prompt


def _samples(
    engine: BuiltinEngine, request: CompletionRequest, prompt: list[int], adapter: LoadedAdapter
) -> list[Sample]:
    room = engine.runner.context_length - len(prompt)
    ends = frozenset() if request.ignore_eos else engine.end_tokens
    stops = Stops(
        max_tokens=min(request.max_tokens or room, room),
        token_ids=ends.union(request.stop_token_ids),
        strings=request.stop,
        decode=partial(engine.tokenizer.decode, skip_special_tokens=request.skip_special_tokens),
    )
    temperature = request.temperature if request.temperature >= _LEAST_TEMPERATURE else 0
    distribution = Distribution(temperature, request.top_k, request.top_p, request.min_p)
    seeds = [None if request.seed is None else request.seed + i for i in range(request.n)]
    alternatives, id = request.logprobs or 0, request.request_id and f"cmpl-{request.request_id}-0"
    return [Sample(prompt, stops, distribution, seed, alternatives, adapter, id) for seed in seeds]


async def _score(
    engine: BuiltinEngine, prompt: list[int], adapter: LoadedAdapter
) -> list[Json | None]:
    scores = await engine.score(prompt, adapter)
    if not all(math.isfinite(logprob) for logprob, _ in scores):
        raise GenerationError("the model's logits are not finite")
    entries: list[Json | None] = [
        {str(token): {"logprob": logprob, "rank": rank, "decoded_token": engine.piece(token)}}
        for token, (logprob, rank) in zip(prompt[1:], scores, strict=True)
    ]
    return [None, *entries]


def _choice(
    engine: BuiltinEngine, request: CompletionRequest, sample: Sample, reason: FinishReason
) -> Json:
    return {
        "text": _text(sample, request.include_stop_str_in_output),
        "token_ids": sample.completion if request.return_token_ids else None,
        "logprobs": None if request.logprobs is None else _logprobs(engine, sample),
        "finish_reason": reason,
        "stop_reason": None if sample.stopped_by in engine.end_tokens else sample.stopped_by,
    }


def _text(sample: Sample, include_stop: bool) -> str:
    stop = sample.stopped_by
    if isinstance(stop, str):
        text = sample.stops.decode(sample.completion)
        return text[: text.index(stop) + include_stop * len(stop)]
    keep_last = stop is None or include_stop
    return sample.stops.decode(sample.completion if keep_last else sample.completion[:-1])


def _logprobs(engine: BuiltinEngine, sample: Sample) -> Json:
    pieces = [engine.piece(draw.token) for draw in sample.draws]
    tops = [{draw.token: draw.logprob} | draw.likeliest for draw in sample.draws]
    return {
        "tokens": pieces,
        "token_logprobs": [draw.logprob for draw in sample.draws],
        "text_offset": list(accumulate(map(len, pieces), initial=0))[:-1],
        "top_logprobs": [{engine.piece(token): p for token, p in top.items()} for top in tops],
    }
