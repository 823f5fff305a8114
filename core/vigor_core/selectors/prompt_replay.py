"""Prompt Replay (github.com/baroian/GRPO_prompt_replay)."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from vigor_core.keys import tie_key
from vigor_core.priors import Visits
from vigor_core.selectors.selector import Selector, SelectorState
from vigor_core.settings import Share


class PromptReplay(Selector):
    """Fills part of a batch with earlier prompts whose pass rate was near a half."""

    name: ClassVar[str] = "prompt_replay"

    share: Share = 0.5
    """The largest share of a batch that is filled with earlier prompts."""
    min_pass_rate: Share = 0.24
    """The lowest pass rate of a prompt that is replayed."""
    max_pass_rate: Share = 0.7
    """The highest pass rate of a prompt that is replayed."""
    cooldown: int = Field(5, ge=1)
    """Steps between two uses of a prompt."""
    max_replays: int = Field(5, ge=1)
    """The most times that one prompt is replayed."""

    def select(self, state: SelectorState, count: int) -> list[str]:
        eligible = sorted(
            (round(abs(p - 0.5), 12), p, replays, tie_key(state.seed, state.step, key), key)
            for key, (p, last_step, replays) in state.records.items()
            if self.min_pass_rate <= p <= self.max_pass_rate
            and state.step - last_step >= self.cooldown
            and replays < self.max_replays
            and key in state.stream
        )
        replayed = [entry[-1] for entry in eligible[: int(round(self.share * count, 6))]]
        for prompt_id in replayed:
            p, _, replays = state.records[prompt_id]
            state.records[prompt_id] = [p, state.step, replays + 1]
        return replayed + state.stream.take(count - len(replayed), without=replayed)

    def observe(self, state: SelectorState, visits: Visits) -> None:
        for prompt_id, correct in visits.items():
            _, last_step, replays = state.records.get(prompt_id, (0, 0, 0))
            p = sum(correct) / len(correct)
            state.records[prompt_id] = [p, max(last_step, state.step), replays]

    @model_validator(mode="after")
    def _range_is_not_empty(self) -> Self:
        if self.min_pass_rate > self.max_pass_rate:
            raise ValueError("min_pass_rate must be at most max_pass_rate")
        return self
