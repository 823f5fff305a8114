"""`POST /v1/verify`."""

from typing import Any, Literal, Self

from pydantic import Field, computed_field, model_validator

from vigor_proto.base import Count, Reply, Strict
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT, MAX_VERIFY_ITEMS
from vigor_proto.rewards import AgentReward, correctness_of
from vigor_proto.tasks import VerifiedTask

_MOST_COMPLETIONS = 262_144


class VerifyItem(Strict):
    task: VerifiedTask
    completions: list[str] = Field(max_length=MAX_ROLLOUTS_PER_PROMPT)
    prompt: str | list[dict[str, Any]] | None = None
    """As the model saw it: rendered text with its special tokens, or else messages. It shows
    whether reasoning or an answer is already open, and what the question says."""
    finish_reasons: list[Literal["stop", "length"]] | None = None
    """One for each completion. After `length`, only an answer that was stated in full counts."""
    token_counts: list[Count] | None = None
    """One for each completion: the tokens that the model sampled. A length penalty needs them."""
    agent_rewards: list[AgentReward | None] | None = None
    """One for each completion that ends an episode: the agent's own reward, if it gave one. It is
    the value of a part of type `episode`, or else of the part `correct`."""

    @model_validator(mode="after")
    def _one_entry_each(self) -> Self:
        for name in ("finish_reasons", "token_counts", "agent_rewards"):
            if (given := getattr(self, name)) is not None and len(given) != len(self.completions):
                raise ValueError(f"{name} must have one entry for each completion")
        return self


class VerifyRequest(Strict):
    items: list[VerifyItem] = Field(max_length=MAX_VERIFY_ITEMS)

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if sum(len(item.completions) for item in self.items) > _MOST_COMPLETIONS:
            raise ValueError(f"a request may hold {_MOST_COMPLETIONS:,} completions in all")
        return self


class Verdict(Reply):
    status: Literal["ok", "invalid_task", "error"]
    """`ok`: judged. `invalid_task`: the task is at fault. `error`: the verifier is; try again."""
    reward: float | None = None
    rewards: dict[str, float] | None = None
    """Each part's value by name, before weighting, if the reward has parts."""
    passed: int | None = None
    total: int | None = None
    detail: str | None = None
    answered: bool | None = None
    """Whether an answer or a program was found. Null if the task looks for neither."""
    found_answer: str | None = None
    """The first 200 characters of that answer. Null for a program."""
    failure: Literal["function", "timeout", "setup"] | None = None
    """With `error`, where asking again may not help. `function`: a reward function or the judge
    gave no reward for this completion. `timeout`: a function hung on it. `setup`: this verifier
    cannot judge any task of the type, as when its sandbox cannot work."""
    paid: bool = False
    """It took the judge or an async function, so it may have cost money."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def correct(self) -> bool | None:
        """Whether the part `correct`, or else the reward, reaches 1."""
        return None if self.reward is None else correctness_of(self.reward, self.rewards) >= 1


class VerifyReply(Reply):
    results: list[list[Verdict]]
