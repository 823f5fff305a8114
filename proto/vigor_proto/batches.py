"""`/v1/batches`: what a caller submits, and the batch's progress."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from vigor_proto import limits
from vigor_proto.base import Count, Method, Name, Reply, Strict, TokenId
from vigor_proto.episodes import AgentRef, EpisodeLimits
from vigor_proto.tasks import EpisodeTask, Task, single_tasks

BatchId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@=+-]{0,199}$")]
Temperature = Annotated[float, Field(ge=0, le=10)]
BatchStatus = Literal["queued", "running", "completed", "cancelled", "failed"]


class Message(Strict):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str


class Prior(Strict):
    """What the caller's history knows of a prompt."""

    mean_reward: float
    rollouts: float = Field(ge=0)
    """The evidence behind the mean. Fractional where old visits have decayed."""


class Prompt(Strict):
    id: Name
    token_ids: list[int] | None = Field(None, max_length=limits.MAX_SEQUENCE_TOKENS)
    text: str | None = None
    messages: list[Message] | None = None
    task: Task
    agent: AgentRef | None = None
    """Each slot is then an episode of this agent, which is given the text or messages."""
    prior: Prior | None = None
    temperature: Temperature | None = None
    """Replaces the batch's temperature for this prompt."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Echoed on the prompt's group."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = sum(form is not None for form in (self.token_ids, self.text, self.messages))
        if self.agent:
            if forms > 1 or self.token_ids is not None:
                raise ValueError("give an agent text, messages or neither, and no token_ids")
        elif forms != 1:
            raise ValueError("give exactly one of token_ids, text and messages")
        elif any(isinstance(task, EpisodeTask) for task in single_tasks(self.task)):
            raise ValueError("a task of type `episode` needs an agent")
        return self


class Sampling(Strict):
    temperature: Temperature = 1.0
    """The sampling temperature. 0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling. Training refuses a value below 1, which would bias the gradient."""
    max_tokens: int = Field(1024, ge=1, le=limits.MAX_SEQUENCE_TOKENS)
    """New tokens for each rollout. It shrinks to what the context leaves."""
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default_factory=list, max_length=limits.MAX_STOP_STRINGS
    )
    """Strings that end a rollout. They stay in its tokens and text."""
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=limits.MAX_STOP_STRINGS)
    """Tokens that end a rollout, beside the model's own."""


class Allocation(Strict):
    """Everything but the prompts and rewards that a plan depends on."""

    seed: int = Field(0, ge=-(2**63), lt=2**64)
    step: Count = 0
    strategy: Method = Method(name="vigor")
    advantage: Method = Method(name="grpo")
    filter: Method | None = None
    """Keeps part of each group out of the loss, such as `pods`."""
    success_threshold: float = 1.0
    """A rollout is correct if its part `correct`, or else its reward, reaches this."""


def require_distinct(prompt_ids: Iterable[str]) -> None:
    for prompt_id, uses in Counter(prompt_ids).items():
        if uses > 1:
            raise ValueError(f"prompts: the id {prompt_id!r} is used {uses} times")


class BatchSettings(Allocation):
    run: Name | None = None
    """Only that run's weights serve the batch. It fails at once if another run holds the pool."""
    min_policy_version: Count = 0
    """The batch starts once the policy has reached this version."""
    pin_policy: bool = True
    """Every round uses one policy version, and a policy update waits for the batch. If false, an
    update interrupts the running rollouts, which go on under the new weights."""
    truncated_reward: float | None = None
    """If set, the reward of a rollout that was cut off at `max_tokens`."""
    mask_truncated: bool = False
    """A rollout that was cut off gets `train: false`. Its reward still counts in its group."""
    sampling: Sampling = Sampling()
    episode: EpisodeLimits = EpisodeLimits()
    """For prompts that name an agent. `sampling.max_tokens` is then for each turn."""
    deadline_s: float = Field(6 * 3600, gt=0, le=limits.MAX_DEADLINE_S)
    """Seconds from acceptance. Failures are retried until then, and then the batch fails."""


class Batch(BatchSettings):
    id: BatchId | None = None
    """Submitting the same id and body again names the same batch. If neither `seed` nor `step` is
    given, the seed follows from the id, so that each batch draws its own samples."""
    prompts: list[Prompt] = Field(min_length=1, max_length=limits.MAX_PROMPTS)

    @model_validator(mode="after")
    def _has_distinct_prompts(self) -> Self:
        require_distinct(prompt.id for prompt in self.prompts)
        return self

    @property
    def is_seeded(self) -> bool:
        """Whether the caller gave `seed` or `step`, even as 0."""
        return not self.model_fields_set.isdisjoint({"seed", "step"})


class BatchProgress(BatchSettings, Reply):
    """A batch's state, beside its settings with every default filled in."""

    model_config = ConfigDict(extra="ignore")

    id: str
    status: BatchStatus
    attempt: str
    """New whenever this id is accepted afresh, as after the journal lost its data."""
    prompts: int
    groups: int = 0
    rollouts: int = 0
    """Scored so far."""
    policy_version: int | None = None
    waiting_for: str | None = None
    """What holds it up, such as a policy version or a verifier that keeps failing."""
    error: str | None = None
    warnings: list[str] = Field(default_factory=list)
