"""`/v1/episodes`: how an agents service takes episodes from the allocator, and plays them.

An episode is a slot whose rollout comes from several turns of an agent. The agents service holds
the tokenizer and the agent, so the allocator sees only token ids.
"""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from vigor_proto import limits
from vigor_proto.base import Count, Name, Reply, Strict, TokenId
from vigor_proto.rewards import AgentReward
from vigor_proto.rollout import EpisodeEnd, FinishReason

MAX_TURNS = 4_096
MAX_EPISODE_TOKENS = 4 * limits.MAX_SEQUENCE_TOKENS
MAX_HELD_EPISODES = 16_384
LONGEST_CLAIM_WAIT_S = 10
LONGEST_SILENCE_S = 30
"""While a turn is generated, the allocator writes newlines before its JSON more often than this.
If the turn then fails, the reply ends without JSON, and asking again gives the status."""

StopString = Annotated[str, Field(min_length=1, max_length=256)]


class AgentRef(Strict):
    name: Name
    """An agent that an agents service has installed."""
    data: Any = Field(default_factory=dict)
    """Given to the agent as `episode.data`."""
    side_effects: bool = True
    """If false, look-ahead may start episodes that are then thrown away."""


class EpisodeLimits(Strict):
    max_turns: int = Field(32, ge=1, le=MAX_TURNS)
    """Calls to the model in one episode, on all its branches."""
    max_tokens: int = Field(131_072, ge=1, le=MAX_EPISODE_TOKENS)
    """Context and sampled tokens in one episode, past which no turn starts."""
    timeout_s: float = Field(600, gt=0, le=limits.MAX_DEADLINE_S)
    """The agent's own time in one episode. Waiting for the model does not count."""


class Attempt(Strict):
    """One try at an episode. A later attempt makes the allocator refuse this one's requests."""

    model_config = ConfigDict(frozen=True)

    id: str = Field(min_length=1, max_length=512)
    attempt: Count


class TokenizerSample(Strict):
    text: str = Field(max_length=1024)
    token_ids: list[TokenId] = Field(max_length=4096)
    """With no special token added."""


class Claim(Strict):
    agent: Name
    tokenizer: TokenizerSample
    """A claim is refused with a 422 if the engines tokenize this text differently."""
    free: int = Field(ge=0, le=MAX_HELD_EPISODES)
    """The most new episodes to hand out."""
    held: list[Attempt] = Field(default_factory=list, max_length=MAX_HELD_EPISODES)
    """Their leases are renewed."""
    wait_s: float = Field(0, ge=0, le=LONGEST_CLAIM_WAIT_S)
    """How long to wait for a new episode, if there is none."""


class Assignment(Reply):
    id: str
    """Safe as one part of a URL's path, once quoted."""
    attempt: int
    seed: int
    """Below 2**31, and the same for all episodes of a group, so that they face one problem."""
    messages: list[dict[str, Any]]
    data: Any
    limits: EpisodeLimits
    needs_reward: bool
    """The prompt's task is `episode`, or has such a part, so only the agent can give its reward."""


class ClaimReply(Reply):
    episodes: list[Assignment] = Field(default_factory=list)
    lost: list[Attempt] = Field(default_factory=list)
    """Held attempts to give up: their lease lapsed, or nobody needs them any more."""


class TurnRequest(Strict):
    """Asked again, in this attempt or a later one, it gets the same turn from the journal.

    The answer is a 409 if the attempt is lost, and a 413 if the model's context or the episode's
    limits have no room for the turn. A 422 means that no engine can ever serve it.
    """

    attempt: Count
    parent: str | None = Field(None, max_length=128)
    """The turn that this one continues. None starts from nothing."""
    context_ids: list[TokenId] = Field(max_length=limits.MAX_SEQUENCE_TOKENS)
    """What follows the parent's sampled tokens."""
    repeat: Count = 0
    """Numbers the deliberate samples of one context."""
    max_tokens: int | None = Field(None, ge=1)
    """Lowers the batch's `sampling.max_tokens` for this turn."""
    stop: list[StopString] = Field(default_factory=list, max_length=limits.MAX_STOP_STRINGS)
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=limits.MAX_STOP_STRINGS)
    """Like `stop`, these are added to the batch's own."""


class TurnReply(Reply):
    id: str
    token_ids: list[int]
    finish_reason: FinishReason


class EpisodeResult(Strict):
    """The first result of an attempt stands. The answer is a 409 if the attempt is lost."""

    attempt: Count
    end: EpisodeEnd = "done"
    turns: list[str] = Field(default_factory=list, max_length=MAX_TURNS)
    """Those to train on, in the order in which they were asked for. Each follows its parent."""
    reward: AgentReward | None = None
    """What the agent gave, if it did: a number, or parts by name."""
    text: str = ""
    """For the prompt's task to grade: what the agent returned, or else its last reply."""
    finish_reason: FinishReason = "stop"
    """`length` if a limit ended the episode, or cut off the one reply that is to be graded."""
    error: str | None = Field(None, max_length=8192)
    """Why there is no reward. The prompt gets the outcome `error`."""
    retry: bool = False
    """The error was an outage, so the episode is first tried again."""
