"""The bodies of vLLM's routes, as far as this engine serves them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, model_validator

from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT, MAX_SEQUENCE_TOKENS, MAX_STOP_STRINGS

MAX_TEXT_CHARACTERS = 4 * MAX_SEQUENCE_TOKENS
_MOST_ABORTED = 2**17

Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
PauseMode = Literal["abort", "wait", "keep"]
TokenIds = Annotated[list[StrictInt], Field(max_length=MAX_SEQUENCE_TOKENS, fail_fast=True)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]

# Ignoring one of these would give samples from another distribution than the caller expects.
_NEUTRAL_OPTIONS: dict[str, Any] = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "bad_words": [],
    "allowed_token_ids": None,
    "structured_outputs": None,
    "response_format": {"type": "text"},
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
    "echo": False,
    "stream": False,
}


class CompletionRequest(BaseModel):
    model: Name | None = None
    """The base model, or an adapter that was loaded."""
    prompt: TokenIds | Text
    max_tokens: int | None = Field(16, ge=1)
    """Shrinks to what the context leaves. Null takes all of that."""
    n: int = Field(1, ge=1, le=MAX_ROLLOUTS_PER_PROMPT)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    """Completion `i` uses `seed + i`."""
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    stop: StopStrings = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    logprobs: int | None = Field(None, ge=0, le=20)
    """Return each token's logprob, and those of this many of the likeliest tokens."""
    prompt_logprobs: Literal[0] | None = None
    return_token_ids: bool = False
    request_id: Name | None = None
    """With the id `ID`, `/abort_requests` knows it as `cmpl-ID-0`."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_served(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral in _NEUTRAL_OPTIONS.items():
            if body.get(name) not in (None, neutral):
                raise ValueError(f"{name} is not supported by the built-in engine")
        # OpenAI's clients send null for a default.
        return {k: value for k, value in body.items() if value is not None or k == "max_tokens"}


class AbortRequest(BaseModel):
    request_ids: list[Name] = Field([], max_length=_MOST_ABORTED)
    """Empty for every request."""


class TokenizeRequest(BaseModel):
    prompt: Text | None = None
    messages: list[dict[str, Any]] | None = Field(None, min_length=1)
    add_special_tokens: bool | None = None
    """Default: true for a prompt, and false for messages, whose template adds them."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """Leave the last message open, for the model to go on with."""
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give one of prompt and messages")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message needs add_generation_prompt to be false")
        return self


class DetokenizeRequest(BaseModel):
    tokens: TokenIds


class ReloadArguments(BaseModel):
    weights_path: Name


class RpcRequest(BaseModel):
    method: Literal["reload_weights"]
    arguments: Annotated[ReloadArguments, Field(alias="kwargs")]


class UnloadAdapterRequest(BaseModel):
    lora_name: Name


class LoadAdapterRequest(BaseModel):
    lora_name: Name
    lora_path: Name
    load_inplace: bool = False
    """Replace an adapter of this name."""


class VersionRequest(BaseModel):
    new_version: str = Field(max_length=1024)
