"""What is sent for a generation, and what counts as its reply, on every kind of engine."""

from array import array
from typing import Annotated, Any, Literal

import msgspec

from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.faults import EngineFault
from vigor_proto.batches import Sampling
from vigor_proto.rollout import Span, logprob_array

TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
# Rounding can lift a certain token just past 0. vLLM writes -9999 in place of minus infinity.
Logprob = Annotated[float, msgspec.Meta(gt=-9999, le=0.01)]
Ending = Literal["stop_token", "stop_string", "length", "abort"]


class GenerationRequest(msgspec.Struct):
    """Everything that decides a prompt's rollouts, but the seed."""

    token_ids: EncodedTokens
    max_tokens: int
    temperature: float
    sampling: Sampling
    stop_texts: dict[int, str] = {}
    """The stop tokens that are part of what the model says, such as `</answer>`, and their text."""


class Piece(msgspec.Struct):
    """One reply of an engine: a whole rollout, or the part of it between two interruptions."""

    span: Span
    """Empty only if the request was aborted before its first token."""
    text: str
    ending: Ending


def full_sampling(request: GenerationRequest) -> dict[str, Any]:
    """The fields that both dialects share. One left out would take the server's default."""
    return {
        "n": 1,
        "temperature": request.temperature,
        "top_p": request.sampling.top_p,
        "top_k": -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop": request.sampling.stop,
        "stop_token_ids": request.sampling.stop_token_ids,
        "ignore_eos": False,
        # Think tags and channel markers are special tokens in many models, and grading needs them.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


def _text_with_stop(request: GenerationRequest, text: str, stop: str | int | None) -> str:
    """Engines are asked to leave out what ended a rollout, as it is usually an end of turn.

    This puts back a stop string, or a stop token that is part of what the model says.
    """
    ending = request.stop_texts.get(stop, "") if isinstance(stop, int) else stop or ""
    return text.removesuffix(ending) + ending


def checked_piece(
    request: GenerationRequest,
    token_ids: list[int],
    logprobs: list[float],
    text: str,
    finish_reason: str | None,
    stop: str | int | None,
    version: int,
) -> Piece:
    """`stop` is the string or token that the engine says ended it. EOS may go unnamed."""
    ending: Ending
    match finish_reason:
        case "stop":
            ending = "stop_string" if isinstance(stop, str) else "stop_token"
        case "length":
            ending = "length"
        case "abort":
            ending = "abort"
        case _:
            raise EngineFault("aborted", f"the generation ended with {finish_reason!r}")
    fewest = 0 if ending == "abort" else 1
    if not fewest <= len(token_ids) == len(logprobs) <= request.max_tokens:
        raise EngineFault(
            "malformed",
            f"malformed reply: {len(token_ids)} tokens and {len(logprobs)} logprobs "
            f"for a limit of {request.max_tokens}",
        )
    span = Span(array("i", token_ids), logprob_array(logprobs), version)
    return Piece(span, _text_with_stop(request, text, stop), ending)
