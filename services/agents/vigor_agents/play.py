"""One run of an agent, as the gateway sees it: its turns, its limits, and what they add up to."""

import asyncio
import contextlib
import logging
import secrets
import time
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from vigor_agents.chat.history import History, PastTurn
from vigor_agents.chat.messages import ChatReply, ChatRequest
from vigor_agents.chat.model import ChatModel
from vigor_agents.clock import AgentClock
from vigor_agents.errors import Refusal
from vigor_agents.upstream import Rejected
from vigor_agents.workers.messages import Ended
from vigor_proto.episodes import Assignment, EpisodeResult, TurnReply, TurnRequest
from vigor_proto.limits import MAX_SEQUENCE_TOKENS
from vigor_proto.rollout import EpisodeEnd

Generate = Callable[[Assignment, TurnRequest], Awaitable[TurnReply]]

_log = logging.getLogger(__name__)
# A reply that an agent dropped sooner than this was not given up for being slow.
_SLOW_S = 0.25
_LIMITS = {
    "max_turns": "the episode has used its max_turns",
    "max_tokens": "the episode has reached its max_tokens, or the model's maximum context length",
    "timeout": "the episode has used its timeout_s",
}


class _Context(NamedTuple):
    """Requests with equal contexts are samples of one thing."""

    parent: str | None
    token_ids: bytes
    max_tokens: int | None
    stop: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Call:
    """A turn, and the agent's requests for it: the first, and any retries."""

    sampling: "asyncio.Task[PastTurn]"
    started: float = field(default_factory=time.monotonic)
    waiting: int = 0
    """Its requests that have not been answered or given up."""
    is_delivered: bool = False
    longest_wait_s: float = 0


class Play:
    def __init__(
        self, assignment: Assignment, model: ChatModel, generate: Generate, *, keep_reasoning: bool
    ) -> None:
        self.key = f"episode-{secrets.token_urlsafe(24)}"
        self.assignment = assignment
        self.model = model
        self.must_stop = asyncio.Event()
        """Set when the agent is out of time, or its attempt cannot go on."""
        self.clock = AgentClock(assignment.limits.timeout_s, self.expire)
        self.is_lost = False
        self.last_refusal: str | None = None
        self._generate = generate
        self._keep_reasoning = keep_reasoning
        self._history = History()
        self._calls: list[Call] = []
        self._samples: dict[_Context, list[Call]] = {}
        self._by_idempotency_key: dict[str, Call] = {}
        self._last_reply: ChatReply | None = None
        self._tokens = 0
        self._end: EpisodeEnd = "done"
        self._is_at_limit = False
        """No turn has started since the latest refusal for a limit."""
        self._error: str | None = None

    @property
    def has_timed_out(self) -> bool:
        return self._end == "timeout"

    @property
    def has_had_reply(self) -> bool:
        return self._last_reply is not None

    def call(self, request: ChatRequest, *, is_retry: bool, idempotency_key: str | None) -> Call:
        """Starts the request's turn, unless it repeats one. `reply` must follow.

        Raises `Refusal`.
        """
        if self.must_stop.is_set():
            raise Refusal(self._error or _LIMITS["timeout"], "episode_over")
        call = self._by_idempotency_key.get(idempotency_key or "") or self._call(request, is_retry)
        if idempotency_key:
            self._by_idempotency_key[idempotency_key] = call
        # Counted at once, or an equal request made in parallel would take it for a dropped one.
        call.waiting += 1
        return call

    def _call(self, request: ChatRequest, is_retry: bool) -> Call:
        parent, context_ids = self._context(request)
        parent_id = parent.reply.id if parent else None
        packed = array("i", context_ids).tobytes()
        context = _Context(parent_id, packed, request.max_tokens, request.stop)
        samples = self._samples.get(context, [])
        dropped = [call for call in samples if not call.is_delivered and not call.waiting]
        if dropped or (is_retry and samples):
            return (dropped or samples)[-1]
        self._admit(len(context_ids))
        turn = TurnRequest.model_construct(
            attempt=self.assignment.attempt,
            parent=parent_id,
            context_ids=context_ids,
            repeat=len(samples),
            max_tokens=request.max_tokens,
            stop=list(request.stop),
            stop_token_ids=list(self.model.renderer.stop_tokens),
        )
        call = Call(asyncio.create_task(self._sample(request, parent, turn)))
        call.sampling.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._calls.append(call)
        self._samples[context] = [*samples, call]
        return call

    async def reply(self, call: Call, request: ChatRequest) -> ChatReply:
        """Cancelling this leaves the turn running, for a retry. Raises `Refusal`."""
        try:
            with self.clock.paused():
                if self._last_reply is None:
                    self.clock.refill()  # The policy has no part in the time before its first turn.
                await asyncio.wait([call.sampling])
        finally:
            call.waiting -= 1
            call.longest_wait_s = time.monotonic() - call.started
        if call.sampling.cancelled():
            raise Refusal("the episode is over", "episode_over")
        turn = call.sampling.result()
        call.is_delivered = True
        self._history.add(request, turn)
        self._last_reply = turn.reply
        return turn.reply

    async def result(self, ended: Ended | None) -> EpisodeResult:
        """`ended` is what the agent did, or None if it was stopped."""
        result = EpisodeResult(attempt=self.assignment.attempt)
        abandoned = [c for c in self._calls if not c.is_delivered and self._was_slow(c)]
        if abandoned and not self._error:
            # Once these turns are journalled, the next attempt has them at once.
            await asyncio.wait([call.sampling for call in abandoned])
            cause = "the agent stopped waiting for the model; raise its client's timeout"
            return result.model_copy(update={"error": cause, "retry": True})
        if self._end == "max_tokens" and not self._is_at_limit and ended and not ended.error:
            self._end = "done"  # It shortened a history that was too long, and went on to its end.
        if error := self._why_no_reward(ended):
            is_outage = not self._error and (ended is None or ended.is_outage)
            return result.model_copy(update={"error": error[-8192:], "retry": is_outage})
        assert self._last_reply is not None
        reward, text = (ended.reward, ended.text) if ended else (None, None)
        is_last_reply_graded = reward is None and text is None
        is_cut_off = self._end != "done" or (is_last_reply_graded and self._last_reply.is_cut_off)
        return EpisodeResult(
            attempt=self.assignment.attempt,
            end=self._end,
            turns=[call.sampling.result().reply.id for call in self._calls if call.is_delivered],
            reward=reward,
            text=self._last_reply.message.content if text is None else text,
            finish_reason="length" if is_cut_off else "stop",
        )

    def fail(self, cause: str) -> Refusal:
        """Ends the episode with no reward, whatever the agent makes of the refusal."""
        self._error = cause
        self.must_stop.set()
        return Refusal(cause, "episode_over")

    def crash(self, error: Exception) -> Refusal:
        _log.error("a turn failed", exc_info=error, extra={"episode": self.assignment.id})
        return self.fail(f"the agents service failed ({type(error).__name__}); see its log")

    def expire(self) -> None:
        self._end = "timeout"
        self.must_stop.set()

    def overflow(self) -> None:
        """Notes a request that was too large to read."""
        self._limit("max_tokens")

    def close(self) -> None:
        self.clock.stop()
        for call in self._calls:
            call.sampling.cancel()
        # The clock refers back to this object, and the service seldom collects such cycles.
        self._history, self._calls, self._samples, self._by_idempotency_key = History(), [], {}, {}

    def _context(self, request: ChatRequest) -> tuple[PastTurn | None, list[int]]:
        renderer = self.model.renderer
        if request.tools and (cause := self.model.parser.why_no_tools):
            raise self.fail(f"the model cannot be given tools: {cause}")
        parent, added = self._history.parent_of(request)
        new_text = "".join(message.content for message in added)
        if renderer.is_surely_longer(new_text, self.assignment.limits.max_tokens):
            raise self._limit("max_tokens")
        if parent is None:
            return None, renderer.root(request)
        if parent.reasoning_in_context and not self._keep_reasoning:
            whole = msgspec.structs.replace(request, messages=self._history.with_reasoning(request))
            # A template may refuse to write what the policy did, such as an empty reply.
            with contextlib.suppress(Refusal):
                text = renderer.text(whole.messages, whole.tools, whole.template_options)
                if not all(reasoning in text for reasoning in parent.reasoning_in_context):
                    return None, renderer.root(whole)
        return parent, renderer.continuation(request, parent, added)

    def _admit(self, context_tokens: int) -> None:
        limits = self.assignment.limits
        if len(self._calls) >= limits.max_turns:
            raise self._limit("max_turns")
        is_too_long = context_tokens > MAX_SEQUENCE_TOKENS
        if is_too_long or self._tokens + context_tokens >= limits.max_tokens:
            raise self._limit("max_tokens")
        self._tokens += context_tokens
        self._is_at_limit = False

    async def _sample(
        self, request: ChatRequest, parent: PastTurn | None, turn: TurnRequest
    ) -> PastTurn:
        try:
            sampled = await self._generate(self.assignment, turn)
            self._tokens += len(sampled.token_ids)
            return self.model.read(request, parent, turn.context_ids, sampled)
        except Rejected as rejection:
            if rejection.status == 413:
                self._tokens -= len(turn.context_ids)
                raise self._limit("max_tokens") from None
            self.is_lost = rejection.is_attempt_lost
            raise self.fail(f"the allocator refused a turn: {rejection}") from None
        except Exception as error:
            raise self.crash(error) from None

    def _was_slow(self, call: Call) -> bool:
        if call.sampling.done() and call.sampling.exception():
            return False
        waited_s = time.monotonic() - call.started if call.waiting else call.longest_wait_s
        return waited_s > _SLOW_S

    def _limit(self, end: EpisodeEnd) -> Refusal:
        self._is_at_limit = True
        if not self.has_timed_out:
            self._end = end
        return Refusal(_LIMITS[end], end)

    def _why_no_reward(self, ended: Ended | None) -> str | None:
        if self._error:
            return self._error
        # An agent need not catch the refusal that tells it of a limit.
        if ended and ended.error and (self._end == "done" or ended.is_outage):
            return ended.error
        if self._last_reply is None:
            cause = _LIMITS.get(self._end) or self.last_refusal or "it never called its endpoint"
            return f"the agent got no reply from the model: {cause}"
        gave_no_reward = ended is not None and ended.reward is None and self._end == "done"
        if gave_no_reward and self.assignment.needs_reward:
            return "the agent returned no reward, and its prompt has no task that grades a text"
        return None
