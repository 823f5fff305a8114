"""What the checks know of a run's past, in a memory that does not grow with the run."""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from vigor_proto.rewards import correctness_of

Line = Mapping[str, Any]

POOLED_PROMPTS = 128
"""Enough to tell a share of 2% from one of 10%."""
_FIRST_PROMPTS = 64
# Two pools of steps that have one prompt each, and the steps by which an evaluation may lag.
_KEPT_STEPS = 2 * POOLED_PROMPTS + 32
_GAP_STEPS = 3
# For run folders of release 0.1.0, which have neither figure: the most for rewards of 0 and 1.
_ASSUMED_DEVIATION = 0.5
_ASSUMED_HELD_OUT_ERROR = 0.05


class Sums(NamedTuple):
    """Over some steps. The fields from `reward` to `entropy` are summed over prompts."""

    steps: float = 0
    prompts: float = 0
    failed_prompts: float = 0
    """Those with the outcome `error`. They count in no other figure."""
    rollouts: float = 0
    tokens: float = 0
    cut_off: float = 0
    cut_off_rewarded: float = 0
    cut_off_turns: float = 0
    """The share of an agent's turns, times the rollouts."""
    unanswered: float = 0
    out_of_turns: float = 0
    out_of_tokens: float = 0
    out_of_time: float = 0
    mixed_in_reward: float = 0
    mixed_in_correctness: float = 0
    steps_without_gradient: float = 0
    reward: float = 0
    reward_squared: float = 0
    correct: float = 0
    correctness: float = 0
    """The part `correct`, or the reward if it has no such part."""
    entropy: float = 0
    timed_steps: float = 0
    """Those that say how long the engines worked. Only they count in the seconds below."""
    step_s: float = 0
    engines_busy_s: float = 0
    generate_s: float = 0
    train_s: float = 0
    push_s: float = 0

    @classmethod
    def of(cls, line: Line) -> "Sums":
        """A key that release 0.1.0 did not write gets a value that raises no false alarm."""
        rollouts, reward = line["generated_rollouts"], line["reward"]
        prompts = line.get("prompts") or max(1, line.get("groups", 0))
        cut_off, mixed = line.get("truncated", 0), line.get("mixed_groups", 0)
        correct = line.get("correct", min(max(reward, 0), 1))
        deviation = line.get("reward_deviation", _ASSUMED_DEVIATION)
        ends = line.get("ends", {})
        sums = cls(
            steps=1,
            prompts=prompts,
            failed_prompts=line.get("error_groups", 0),
            rollouts=rollouts,
            tokens=line.get("tokens", 0),
            cut_off=cut_off,
            cut_off_rewarded=line.get("truncated_rewarded", min(cut_off, correct * rollouts)),
            cut_off_turns=rollouts * line.get("truncated_turns", 0),
            unanswered=line.get("unanswered", 0),
            out_of_turns=ends.get("max_turns", 0),
            out_of_tokens=ends.get("max_tokens", 0),
            out_of_time=ends.get("timeout", 0),
            mixed_in_reward=mixed,
            mixed_in_correctness=line.get("mixed_prompts", mixed),
            steps_without_gradient=has_no_gradient(line),
            reward=prompts * reward,
            reward_squared=prompts * (reward * reward + deviation * deviation),
            correct=prompts * correct,
            correctness=prompts * correctness_of(reward, line.get("rewards")),
            entropy=prompts * (line["entropy"] if is_number(line.get("entropy")) else 0),
        )
        if line.get("engines_busy_s") is None:
            return sums
        time = line["time"]
        return sums._replace(
            timed_steps=1,
            step_s=line["step_s"],
            engines_busy_s=line["engines_busy_s"],
            generate_s=time.get("generate", 0),
            train_s=time.get("train", 0) + time.get("replay", 0),
            push_s=time.get("push", 0),
        )

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(operator.add, self, other))

    def minus(self, other: "Sums") -> "Sums":
        return Sums(*map(operator.sub, self, other))

    @property
    def mean_reward(self) -> float:
        return self.reward / self.prompts

    @property
    def reward_variance(self) -> float:
        """Among the prompts."""
        return max(0, self.reward_squared / self.prompts - self.mean_reward * self.mean_reward)

    @property
    def correct_share(self) -> float:
        return self.correct / self.prompts

    @property
    def mean_entropy(self) -> float:
        return self.entropy / self.prompts

    def has_more_reward_than(self, earlier: "Sums") -> bool:
        """By two standard errors."""
        variance = sum(each.reward_variance / each.prompts for each in (self, earlier))
        return self.mean_reward - earlier.mean_reward > 2 * math.sqrt(variance) + 1e-9


class HeldOutScore(NamedTuple):
    step: int
    score: float
    """The mean of the sets' mean@k, which leaves reward shaping out."""
    error: float
    training: Sums | None
    """The steps that led up to it: at most the later half of the run."""
    start: Sums
    """The run's first steps, none of which is among those."""


class Window:
    def __init__(self) -> None:
        self.first = Sums()
        """The first steps."""
        self.recent = Sums()
        """The latest steps that hold `POOLED_PROMPTS`, or else all so far."""
        self.most_correct: tuple[int, Sums] | None = None
        """The best that `recent` has been, and its last step."""
        self.best_correctness = -math.inf
        """Of any rollout so far."""
        self.gaps: deque[tuple[float, int]] = deque(maxlen=_GAP_STEPS)
        """The latest steps' logprob gaps, each with its staleness."""
        self.first_gaps: defaultdict[int, list[float]] = defaultdict(list)
        """By staleness, since older rollouts rightly have a larger gap."""
        self.held_out: HeldOutScore | None = None
        self.best_held_out: HeldOutScore | None = None
        self._totals = deque([(0, Sums())], maxlen=_KEPT_STEPS)
        """After each of the latest steps: its number, and the sums since the start."""

    def add_step(self, line: Line) -> None:
        sums = Sums.of(line)
        self._totals.append((line["step"], self._totals[-1][1].plus(sums)))
        if self.first.prompts < _FIRST_PROMPTS:
            self.first = self.first.plus(sums)
        self.recent = self.latest(prompts=POOLED_PROMPTS)
        best = self.most_correct
        if self.recent.prompts >= _FIRST_PROMPTS and (
            not best or self.recent.correct_share > best[1].correct_share
        ):
            self.most_correct = line["step"], self.recent
        self.best_correctness = max(self.best_correctness, line.get("correctness_max", -math.inf))
        if is_number(gap := line.get("logprob_gap", math.nan)):
            staleness = line.get("staleness", 0)
            self.gaps.append((gap, staleness))
            if len(self.first_gaps[staleness]) < _GAP_STEPS:
                self.first_gaps[staleness].append(gap)

    def add_scores(self, line: Line) -> None:
        sets = line["eval"].values()
        means = [value for each in sets for name, value in each.items() if "mean@" in name]
        if not (means and all(map(is_number, means))):
            return
        step = line["step"]
        so_far = self.latest(prompts=2 * POOLED_PROMPTS, until=step)
        training = self.latest(prompts=min(POOLED_PROMPTS, so_far.prompts / 2), until=step)
        start = min(self.first, so_far.minus(training), key=lambda sums: sums.prompts)
        # A set of equal scores has no spread, yet may be tiny.
        error = line.get("eval_error") or _ASSUMED_HELD_OUT_ERROR
        self.held_out = HeldOutScore(
            step, fmean(means), error, training if training.prompts else None, start
        )
        if not self.best_held_out or self.held_out.score > self.best_held_out.score:
            self.best_held_out = self.held_out

    def latest(self, *, prompts: float = 0, steps: int = 1, until: float = math.inf) -> Sums:
        """The fewest steps up to `until` that reach both amounts, or else all that are kept."""
        last = before = None
        for step, totals in reversed(self._totals):
            if step <= until:
                last, before = last or totals, totals
                if last.prompts - before.prompts >= prompts and last.steps - before.steps >= steps:
                    break
        return last.minus(before) if last and before else Sums()


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def has_no_gradient(line: Line) -> bool:
    """Whether no rollout of the step's own batch had an advantage."""
    return bool(line.get("wasted_rollouts") == line["generated_rollouts"])
