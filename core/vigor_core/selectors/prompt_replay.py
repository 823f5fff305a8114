"""Prompt Replay (github.com/baroian/GRPO_prompt_replay)."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from vigor_core.keys import tie_key
from vigor_core.priors import Visits
from vigor_core.selectors.selector import Pool, Selector
from vigor_core.settings import Share


class PromptReplay(Selector):
    """Fills part of a batch with earlier prompts whose pass rate was near a half."""

    name: ClassVar[str] = "prompt_replay"

    share: Share = 0.5
    """The most of a batch that is replayed."""
    min_pass_rate: Share = 0.24
    max_pass_rate: Share = 0.7
    cooldown: int = Field(5, ge=1)
    """Steps between two uses of a prompt."""
    max_replays: int = Field(5, ge=1)

    def select(self, pool: Pool, count: int) -> list[str]:
        eligible = sorted(
            (round(abs(p - 0.5), 12), p, replays, tie_key(pool.seed, pool.step, key), key)
            for key, (p, last_step, replays) in pool.records.items()
            if self.min_pass_rate <= p <= self.max_pass_rate
            and pool.step - last_step >= self.cooldown
            and replays < self.max_replays
            and not pool.stream.is_retired(key)
        )
        replayed = [entry[-1] for entry in eligible[: int(round(self.share * count, 6))]]
        for prompt_id in replayed:
            p, _, replays = pool.records[prompt_id]
            pool.records[prompt_id] = [p, pool.step, replays + 1]
        return replayed + pool.stream.take(count - len(replayed), without=replayed)

    def observe(self, pool: Pool, visits: Visits) -> None:
        for prompt_id, correct in visits.items():
            _, last_step, replays = pool.records.get(prompt_id, (0, 0, 0))
            p = sum(correct) / len(correct)
            pool.records[prompt_id] = [p, max(last_step, pool.step), replays]

    @model_validator(mode="after")
    def _range_is_not_empty(self) -> Self:
        if self.min_pass_rate > self.max_pass_rate:
            raise ValueError("min_pass_rate must be at most max_pass_rate")
        return self
