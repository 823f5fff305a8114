"""A rollout: a sequence of token spans, with one reward.

A `Trajectory` is a rollout that has no reward yet. An engine's reply becomes one, the journal
stores it, and `Rollout` adds its reward and its place in its group.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, GetPydanticSchema, WithJsonSchema, computed_field, model_validator
from pydantic_core import core_schema

from vigor_proto.base import Reply
from vigor_proto.rewards import AgentReward, correctness_of

FinishReason = Literal["stop", "length"]
EpisodeEnd = Literal["done", "max_turns", "max_tokens", "timeout"]
Outline = list[tuple[int, int | None]]
"""Each span's number of tokens, and its policy version."""


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens that one policy version sampled, or that the policy got as context."""

    token_ids: "array[int]"
    logprobs: "array[float]"
    """One for each token, from the engine, at the sampling temperature. Zeros for context."""
    policy_version: int | None
    """None for context, which is never trained on."""

    @property
    def is_sampled(self) -> bool:
        return self.policy_version is not None


class Turn(Reply):
    """One call of an agent to the model: a span of context, and then what was sampled."""

    parent: int | None
    """The place of the turn that it continues. None if its context is all that the model saw."""
    context_tokens: int
    sampled_tokens: int
    finish_reason: FinishReason


class MaskedSequence(NamedTuple):
    """Tokens as the model saw them, from the first. The three are of one length."""

    token_ids: "array[int]"
    loss_mask: "array[int]"
    """1 for a token to train on."""
    logprobs: "array[float]"


def _span_as_json(span: Span) -> dict[str, int | None]:
    return {"tokens": len(span.token_ids), "policy_version": span.policy_version}


_SPAN_SCHEMA = core_schema.any_schema(
    serialization=core_schema.plain_serializer_function_ser_schema(_span_as_json)
)
_SPAN_IN_JSON = WithJsonSchema(
    {
        "description": "The next so many tokens, and the version that sampled them, if any did.",
        "type": "object",
        "properties": {
            "tokens": {"type": "integer"},
            "policy_version": {"type": ["integer", "null"]},
        },
        "required": ["tokens", "policy_version"],
    }
)
_SpanField = Annotated[Span, GetPydanticSchema(lambda *_: _SPAN_SCHEMA), _SPAN_IN_JSON]


# mypy does not support a decorator on a property, and `computed_field` is one.
# mypy: disable-error-code=prop-decorator
class Trajectory(Reply):
    """Everything after the prompt. Only `spans` holds tokens; the flat lists are made on demand.

    In JSON the tokens are flat, and `spans` says how to cut them up.
    """

    spans: list[_SpanField] = Field(repr=False)
    text: str
    finish_reason: FinishReason
    turns: list[Turn] = Field(default_factory=list)
    """Of an episode. Its tokens are those of its turns, end to end, the prompt among them."""
    end: EpisodeEnd | None = None
    """What ended an episode."""
    agent_reward: AgentReward | None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _cut_flat_tokens(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        spans = given.get("spans")
        if isinstance(spans, list) and spans and all(isinstance(span, Span) for span in spans):
            return given
        try:
            token_ids, logprobs = array("i", given["token_ids"]), logprob_array(given["logprobs"])
            return given | {"spans": cut(token_ids, logprobs, _outline(given))}
        except (KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"its tokens are malformed: {error!r}") from None

    @property
    def length(self) -> int:
        """Its tokens, context included."""
        return sum(len(span.token_ids) for span in self.spans)

    @property
    def sampled_length(self) -> int:
        return sum(len(span.token_ids) for span in self.spans if span.is_sampled)

    def sequences(self, prompt_token_ids: Sequence[int] = ()) -> list[MaskedSequence]:
        """What to train on: one sequence, or one for each branch of an episode.

        Give the group's `prompt_token_ids`. A turn that branches share is in the loss of the first.
        """
        prompt = array("i", prompt_token_ids)
        tokens, mask, logprobs = array("i"), array("b"), array("d")
        for span in (Span(prompt, array("f", [0]) * len(prompt), None), *self.spans):
            tokens += span.token_ids
            mask += array("b", [span.is_sampled]) * len(span.token_ids)
            logprobs += array("d", span.logprobs)
        whole = MaskedSequence(tokens, mask, logprobs)
        return _branches(whole, self.turns) if self.turns else [whole]

    @computed_field
    @cached_property
    def token_ids(self) -> list[int]:
        return _joined([span.token_ids for span in self.spans])

    @computed_field
    @cached_property
    def logprobs(self) -> list[float]:
        """One for each token, from the engine, at the sampling temperature."""
        return _joined([span.logprobs for span in self.spans])

    @computed_field
    @cached_property
    def loss_mask(self) -> list[int] | None:
        """1 for each sampled token and 0 for context. None if every token was sampled."""
        if all(span.is_sampled for span in self.spans):
            return None
        return [int(span.is_sampled) for span in self.spans for _ in span.token_ids]

    @computed_field
    @property
    def policy_version(self) -> int:
        """Of its first sampled token."""
        return min(self._versions())

    @computed_field
    @property
    def newest_policy_version(self) -> int:
        """Of its last sampled token."""
        return max(self._versions())

    def _versions(self) -> list[int]:
        return [span.policy_version for span in self.spans if span.policy_version is not None]


class Rollout(Trajectory):
    index: int
    """Its place among the prompt's rollouts, from 0."""
    round: int
    """Counted from 1."""
    reward: float
    rewards: dict[str, float] = Field(default_factory=dict)
    """Each part's value by name, before weighting. A reward of one part is named `correct`."""
    correct: bool = Field(default_factory=lambda given: given.get("reward", 0) >= 1)
    """Whether it solved the task, whatever else its reward holds."""
    detail: str | None = None
    """What the verifier said."""
    answered: bool | None = None
    """Whether the verifier found an answer or a program in it. Null if it did not look for one."""
    found_answer: str | None = None
    """The first 200 characters of that answer. Null for a program."""
    passed: int | None = None
    """Tests passed, of `total`. An answer counts as one test."""
    total: int | None = None
    advantage: float
    train: bool = True
    """False where a filter, an audit or `mask_truncated` keeps it out of the loss."""
    audit: bool = False
    """Generated only to audit a pruned prompt: outside training, history and the budget."""

    @property
    def correctness(self) -> float:
        """What strategies see: the part `correct`, or else the reward."""
        return correctness_of(self.reward, self.rewards)


def logprob_array(logprobs: list[float]) -> "array[float]":
    """Four bytes each where that loses nothing, as with every real engine. Otherwise eight."""
    singles = array("f", logprobs)
    return singles if singles.tolist() == logprobs else array("d", logprobs)


def cut(token_ids: "array[int]", logprobs: "array[float]", outline: Outline) -> list[Span]:
    """The spans of flat tokens. Raises `ValueError` if the three do not agree."""
    lengths = [length for length, _ in outline]
    if not len(token_ids) == len(logprobs) == sum(lengths) or min(lengths, default=0) < 0:
        raise ValueError(
            f"it has {len(token_ids)} tokens, {len(logprobs)} logprobs, and spans of {lengths}"
        )
    if all(version is None for _, version in outline):
        raise ValueError("it has no sampled span")
    spans, end = [], 0
    for length, version in outline:
        start, end = end, end + length
        spans.append(Span(token_ids[start:end], logprobs[start:end], version))
    return spans


def _outline(fields: dict[str, Any]) -> Outline:
    """From `spans`, or else from the flat fields, which are all that some servers send."""
    if "spans" in fields:
        return [(span["tokens"], span["policy_version"]) for span in fields["spans"]]
    first, mask = fields["policy_version"], fields.get("loss_mask")
    outline: Outline = [(len(fields["token_ids"]), first)]
    if mask is not None:
        outline = [(len(list(run)), first if is_on else None) for is_on, run in groupby(mask, bool)]
    # An empty span keeps a version that no token can be assigned to.
    newest = fields.get("newest_policy_version", first)
    if all(version is None for _, version in outline):
        outline.append((0, first))
    return outline if newest == first else [*outline, (0, newest)]


def _branches(whole: MaskedSequence, turns: list[Turn]) -> list[MaskedSequence]:
    starts = [0, *accumulate(turn.context_tokens + turn.sampled_tokens for turn in turns)]
    parents, trained, branches = {turn.parent for turn in turns}, set[int](), []
    for leaf in (place for place in range(len(turns)) if place not in parents):
        path = [leaf]
        while (parent := turns[path[-1]].parent) is not None:
            path.append(parent)
        tokens, mask, logprobs = array("i"), array("b"), array("d")
        for place in reversed(path):
            own = slice(starts[place], starts[place + 1])
            tokens += whole.token_ids[own]
            logprobs += whole.logprobs[own]
            is_new = place not in trained
            mask += whole.loss_mask[own] if is_new else array("b", bytes(own.stop - own.start))
        trained.update(path)
        branches.append(MaskedSequence(tokens, mask, logprobs))
    return branches


def _joined(parts: "list[array[Any]]") -> list[Any]:
    whole = parts[0].tolist()
    for part in parts[1:]:
        whole += part.tolist()
    return whole
