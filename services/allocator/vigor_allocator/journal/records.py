"""What the journal holds for a batch. Stores treat all of it as bytes.

Records are MessagePack arrays, so a new field goes last and has a default. Any other change
raises `FORMAT`. Arrays of numbers are little-endian, as every supported machine is.

Format 2 added the pieces of unfinished rollouts, rollouts of several spans, and episodes.
A batch of format 1 is a valid one of format 2, and becomes one when it is claimed.
"""

from array import array
from collections.abc import Sequence

import msgspec

from vigor_proto.rollout import EpisodeEnd, FinishReason, Outline, Span, Trajectory, Turn, cut
from vigor_proto.stream import Outcome

FORMAT = 2

encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.decode


class Record(msgspec.Struct, array_like=True):
    pass


class Header(Record):
    """Fixed at acceptance."""

    settings: bytes
    """`BatchSettings` as JSON, with every default filled in."""
    prompts: int
    accepted_at: float


class Totals(Record):
    """The owner's running totals, replaced at each commit."""

    scored: int = 0
    grouped: int = 0
    audited: int = 0
    discarded: int = 0
    policy_version: int | None = None
    waiting_for: str | None = None
    started_at: float | None = None
    warnings: list[str] = []
    engines_busy_s: float | None = None


class StoredPrompt(Record):
    """What a group echoes of its prompt."""

    id: str
    metadata: bytes
    tokens: bytes | None
    """Null until the prompt has been tokenized."""


class StoredAgent(Record):
    name: str
    data: bytes
    """As JSON."""
    side_effects: bool


class StoredTask(Record):
    """What only the owner needs of a prompt."""

    task: bytes
    """As the verifier takes it: JSON, with a large test set replaced by its hash."""
    type: str
    source: bytes
    """The prompt's text or messages, as JSON."""
    prior: tuple[float, float] | None
    temperature: float | None
    flaw: str | None
    """Why no engine could take it, if that was plain at acceptance."""
    agent: StoredAgent | None = None


class _StoredTrajectory(Record):
    tokens: bytes
    logprobs: bytes
    """Four bytes each, or eight if any needs them."""
    text: str
    finish_reason: FinishReason
    policy_version: int
    newest_policy_version: int
    outline: Outline = []
    """Empty for one sampled span."""
    turns: list[tuple[int | None, int, int, FinishReason]] = []
    """The fields of each `Turn`."""
    end: EpisodeEnd | None = None
    agent_reward: float | dict[str, float] | None = None


class StoredTurn(Record):
    parent: str | None
    context: bytes
    """The tokens between its parent's reply and its own."""
    reply: bytes
    """From `encode_trajectory`."""


class StoredResult(Record):
    """One entry of the `results` log."""

    prompt: int
    index: int
    result: bytes
    """An `EpisodeResult` as JSON."""


class _StoredSpan(Record):
    tokens: bytes
    logprobs: bytes
    policy_version: int | None


class Generated(Record, gc=False):
    prompt: int
    index: int
    tokens: int
    size: int
    """The bytes of its blob."""


class Score(Record, gc=False):
    prompt: int
    index: int
    reward: float
    passed: int | None = None
    total: int | None = None
    rewards: dict[str, float] | None = None
    """Null for a reward of one part."""
    detail: str | None = None
    has_stalled: bool = False
    """A limit ended its episode before it had earned anything."""
    answered: bool | None = None
    found_answer: str | None = None


class Fault(Record):
    """A slot that can have no reward. It ends the prompt if the plan comes to need it."""

    prompt: int
    index: int | None
    """Null where the prompt was known to be unservable before the plan began."""
    error: str


class Events(Record):
    """One entry of the `events` log, which is all that the planner needs."""

    generated: list[Generated]
    scores: list[Score]
    faults: list[Fault]
    pieces: list[tuple[int, int]] = []
    """The prompt and index of each slot that gained a piece. They come before all else here."""
    offered: list[tuple[int, int]] = []
    """Of each slot that was offered as an episode."""


class GroupMember(Record, gc=False):
    """A rollout's place in its group."""

    score: Score
    size: int
    round: int
    advantage: float
    train: bool
    audit: bool


class StoredGroup(Record):
    """One entry of the `groups` log. Its position there is its `seq`."""

    prompt: int
    position: int
    prompt_size: int
    outcome: Outcome
    error: str | None
    members: list[GroupMember]


class Ask(Record):
    """One entry of the `asks` log: a rollout that the caller is to score."""

    prompt: int
    prompt_id: str
    index: int
    size: int


class CallerAnswer(Record):
    """The caller's reward for a rollout. One entry of the `answers` log is a list of these."""

    prompt_id: str
    index: int
    reward: float | None
    rewards: dict[str, float] | None = None
    detail: str | None = None


ASK_OPEN, ASK_SETTLED = b"?", b"."


def prompt_blob(prompt: int) -> str:
    return f"p:{prompt}"


def task_blob(prompt: int) -> str:
    return f"t:{prompt}"


def rollout_blob(prompt: int, index: int) -> str:
    return f"r:{prompt}:{index}"


def piece_blob(prompt: int, index: int, piece: int) -> str:
    """One span of an unfinished rollout. It is deleted when the slot has its rollout, or ends."""
    return f"s:{prompt}:{index}:{piece}"


def ask_blob(prompt_id: str, index: int) -> str:
    return f"a:{index}:{prompt_id}"


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    """Raises `OverflowError` for one that does not fit in 32 bits."""
    return array("i", token_ids).tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


def encode_span(span: Span) -> bytes:
    stored = _StoredSpan(span.token_ids.tobytes(), span.logprobs.tobytes(), span.policy_version)
    return encode(stored)


def decode_span(blob: bytes) -> Span:
    stored = decode(blob, type=_StoredSpan)
    return Span(*_arrays(stored), stored.policy_version)


def _arrays(stored: _StoredSpan | _StoredTrajectory) -> "tuple[array[int], array[float]]":
    typecode = "f" if len(stored.logprobs) == len(stored.tokens) else "d"
    return array("i", stored.tokens), array(typecode, stored.logprobs)


def encode_trajectory(trajectory: Trajectory) -> bytes:
    spans = trajectory.spans
    typecode = "f" if all(span.logprobs.typecode == "f" for span in spans) else "d"
    stored = _StoredTrajectory(
        b"".join(span.token_ids for span in spans),
        b"".join(array(typecode, span.logprobs) for span in spans),
        trajectory.text,
        trajectory.finish_reason,
        trajectory.policy_version,
        trajectory.newest_policy_version,
        [(len(span.token_ids), span.policy_version) for span in spans] if len(spans) > 1 else [],
        [(t.parent, t.context_tokens, t.sampled_tokens, t.finish_reason) for t in trajectory.turns],
        trajectory.end,
        trajectory.agent_reward,
    )
    return encode(stored)


def decode_trajectory(blob: bytes) -> Trajectory:
    stored = decode(blob, type=_StoredTrajectory)
    token_ids, logprobs = _arrays(stored)
    spans = cut(token_ids, logprobs, stored.outline or [(len(token_ids), stored.policy_version)])
    return Trajectory(
        spans=spans,
        text=stored.text,
        finish_reason=stored.finish_reason,
        turns=[Turn(**dict(zip(Turn.model_fields, turn, strict=True))) for turn in stored.turns],
        end=stored.end,
        agent_reward=stored.agent_reward,
    )
