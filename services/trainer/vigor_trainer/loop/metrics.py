"""Summarizes a step's groups as lines of `metrics.jsonl` and `history.jsonl`."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

from vigor_core import audit_of, is_mixed
from vigor_core.advantages import RlZvp
from vigor_proto import Group, Rollout, Summary
from vigor_trainer.config import Config
from vigor_trainer.episodes import episode_metrics
from vigor_trainer.loop.results import StepResults

Line = dict[str, Any]
SourceOf = Callable[[str], str]
"""Gives the name of a prompt's source, from its id."""


class Stopwatch:
    """Seconds by phase. A phase inside another is counted only once, as the inner one."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._started = time.monotonic()

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started, counted = time.monotonic(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[phase] += time.monotonic() - started - inner

    def elapsed(self) -> float:
        return time.monotonic() - self._started


def _without_audit(group: Group) -> list[Rollout]:
    """The group's rollouts, without those of an audit."""
    return [rollout for rollout in group.rollouts if not rollout.audit]


def batch_metrics(
    step: int, results: StepResults, summary: Summary, config: Config, source_of: SourceOf
) -> Line:
    groups = results.groups
    # RL-ZVP gives advantages to tokens, so a rollout is useful even at an advantage of 0.
    trains_all = config.advantage.name == RlZvp.name
    generated = [rollouts for group in groups if (rollouts := _without_audit(group))]
    kept = [_without_audit(group) for group in groups if group.outcome == "kept"]
    every = [rollout for rollouts in generated for rollout in rollouts]
    useful = [r for rs in kept for r in rs if r.train and (r.advantage or trains_all)]
    sizes = Counter(map(len, kept))
    rewards = list(map(_first_round_reward, generated))
    tokens = sum(map(sum, results.lengths.values()))
    cut_off = [rollout for rollout in every if rollout.finish_reason == "length"]
    return {
        "step": step,
        "rollouts": sum(map(len, kept)),
        "reward": fmean(rewards) if rewards else None,
        "reward_deviation": pstdev(rewards) if rewards else None,
        "rewards": _part_means(groups, source_of),
        "correct": fmean(fmean(r.correct for r in _first_round(rs)) for rs in generated)
        if generated
        else None,
        "correctness_max": max((rollout.correctness for rollout in every), default=None),
        "entropy": results.entropy,
        "prompts": len(generated),
        "mixed_prompts": sum(is_mixed([r.correctness for r in rs]) for rs in generated),
        "generated_rollouts": len(every),
        "discarded_rollouts": summary.discarded_rollouts,
        "wasted_rollouts": len(every) - len(useful),
        "tokens": tokens,
        "length": tokens / len(every) if every else None,
        "truncated": len(cut_off),
        "truncated_rewarded": sum(rollout.correctness > 0 for rollout in cut_off),
        "unanswered": sum(r.answered is False and r.finish_reason == "stop" for r in every),
        "engines_busy_s": summary.engines_busy_s,
        "groups": len(kept),
        "mixed_groups": sum(map(_is_mixed, kept)),
        "error_groups": sum(group.outcome == "error" for group in groups),
        "group_sizes": {str(size): sizes[size] for size in sorted(sizes)},
        "staleness": max((step - 1 - rollout.policy_version for rollout in every), default=0),
        "continued_rollouts": sum(r.policy_version != r.newest_policy_version for r in every),
        "sources": source_metrics(groups, source_of),
        **episode_metrics(every),
        **_audit_metrics(groups),
    }


def source_metrics(groups: Sequence[Group], source_of: SourceOf) -> Line:
    """For each source that the step drew on: how many prompts it tried, and their `reward`."""
    rewards = defaultdict(list)
    for group in groups:
        if rollouts := _without_audit(group):
            rewards[source_of(group.prompt_id)].append(_first_round_reward(rollouts))
    return {
        name: {"prompts": len(each), "reward": fmean(each)}
        for name, each in sorted(rewards.items())
    }


def history_line(step: int, results: StepResults) -> Line:
    prompts = [
        {
            "id": group.prompt_id,
            "rewards": [rollout.reward for rollout in rollouts],
            "lengths": results.lengths[group.prompt_id],
            **_correctness_if_shaped(rollouts),
        }
        for group in results.groups
        if (rollouts := _without_audit(group))
    ]
    return {"step": step, "prompts": prompts}


def _first_round(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Later rounds oversample some prompts, and would bias a mean."""
    return [rollout for rollout in rollouts if rollout.round == rollouts[0].round]


def _first_round_reward(rollouts: Sequence[Rollout]) -> float:
    return fmean(rollout.reward for rollout in _first_round(rollouts))


def _part_means(groups: Sequence[Group], source_of: SourceOf) -> dict[str, float]:
    """Each part's mean over the prompts of the sources that have it.

    A rollout without the part earned 0 from it, as when an environment gives it only for a win.
    """
    first_rounds = defaultdict(list)
    for group in groups:
        if rollouts := _without_audit(group):
            first_rounds[source_of(group.prompt_id)].append(_first_round(rollouts))
    means: defaultdict[str, list[float]] = defaultdict(list)
    for of_source in first_rounds.values():
        for name in {name for first in of_source for r in first for name in r.rewards}:
            means[name] += (fmean(r.rewards.get(name, 0) for r in first) for first in of_source)
    return {name: fmean(each) for name, each in sorted(means.items())}


def _correctness_if_shaped(rollouts: Sequence[Rollout]) -> Line:
    is_shaped = any(rollout.correctness != rollout.reward for rollout in rollouts)
    return {"correctness": [rollout.correctness for rollout in rollouts]} if is_shaped else {}


def _is_mixed(rollouts: Sequence[Rollout]) -> bool:
    return is_mixed([rollout.reward for rollout in rollouts])


def _audit_metrics(groups: Sequence[Group]) -> Line:
    audit = audit_of(groups)
    if not audit.prompts:
        return {}
    return {
        "audit_prompts": audit.prompts,
        "audit_mixed": audit.mixed,
        "audit_rollouts": sum(rollout.audit for group in groups for rollout in group.rollouts),
        "audit_correct_by_round": audit.correct_by_round,
    }
