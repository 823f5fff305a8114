"""What the flags ask for, and the strategy that gets it."""

from fractions import Fraction
from typing import Self

import numpy as np
from pydantic import ValidationError, model_validator

from vigor_core import Strategy
from vigor_core.strategies.band import Band
from vigor_core.strategies.collect import Collect
from vigor_core.strategies.uniform import Uniform
from vigor_core.strategy import MAX_ROUNDS
from vigor_proto import VigorError
from vigor_proto.base import Strict
from vigor_proto.errors import field_faults
from vigor_proto.limits import MAX_ROLLOUTS_PER_PROMPT


class SampleGoal(Strict):
    """Each field is the flag of that name."""

    rollouts: int
    until_correct: int | None = None
    keep: tuple[float, float] | None = None
    confidence: float | None = None

    @classmethod
    def of_flags(
        cls, rollouts: int, until_correct: int | None, keep: str | None, confidence: float | None
    ) -> Self:
        band = None if keep is None else _band(keep)
        if confidence is not None and not (band and 0.5 <= confidence <= 1):
            raise VigorError("--confidence goes with --keep, and is from 0.5 to 1")
        if band == (0, 1):  # Every row is in that band, so it would stop each after one rollout.
            band = confidence = None
        if band and confidence is None:
            confidence = Band().confidence
        try:
            return cls(
                rollouts=rollouts, until_correct=until_correct, keep=band, confidence=confidence
            )
        except ValidationError as error:
            raise VigorError(field_faults(error.errors())[0].cause) from None

    def strategy(self) -> Strategy:
        if self.keep:
            assert self.confidence
            return Band(
                min_pass_rate=self.keep[0],
                max_pass_rate=self.keep[1],
                max_rollouts=self.rollouts,
                confidence=self.confidence,
                min_correct=self.until_correct or 0,
            )
        if self.until_correct:
            return Collect(correct=self.until_correct, max_rollouts=self.rollouts)
        return Uniform(rollouts=self.rollouts)

    def fewest_rollouts(self) -> int:
        """What a row gets in its first round."""
        if isinstance(strategy := self.strategy(), Band):
            return int(strategy.rollouts_before_a_stop(np.zeros(1, np.int64), 0)[0])
        return self.until_correct or self.rollouts

    def __str__(self) -> str:
        flags = self.model_dump(exclude_none=True)
        if self.keep:
            flags["keep"] = "{:g}:{:g}".format(*self.keep)
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        most = MAX_ROUNDS if self.keep else MAX_ROLLOUTS_PER_PROMPT
        if not 1 <= self.rollouts <= most:
            with_keep = " with --keep" if self.keep else ""
            raise ValueError(f"--rollouts must be from 1 to {most:,}{with_keep}")
        if self.until_correct is not None and not 1 <= self.until_correct <= self.rollouts:
            raise ValueError(
                f"--until-correct must be from 1 to --rollouts, which is {self.rollouts}"
            )
        try:
            self.strategy()
        except ValidationError as error:
            raise ValueError(f"--keep: {field_faults(error.errors())[0].cause}") from None
        return self


def _band(text: str) -> tuple[float, float]:
    try:
        low, high = (float(Fraction(end) if "/" in end else end) for end in text.split(":"))
        if 0 <= low <= 1 and 0 <= high <= 1:
            return low, high
    except (ValueError, ArithmeticError):
        pass
    raise VigorError(
        f"--keep takes two pass rates from 0 to 1, as in 0.2:0.8 or 1/16:15/16, not {text!r:.80}"
    )
