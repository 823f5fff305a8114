"""Joins the verdicts of a reward's parts into one."""

import math
from collections.abc import Mapping

from vigor_proto.rewards import CORRECT, Reward
from vigor_proto.tasks import PartsTask
from vigor_proto.verify import Verdict, VerifyItem


def weighted_sum(task: PartsTask, verdicts: Mapping[str, Verdict]) -> Verdict:
    """One completion's verdict. If any part has no reward, the whole has none."""
    if failed := {name: verdict for name, verdict in verdicts.items() if verdict.reward is None}:
        name, worst = max(failed.items(), key=lambda item: _finality(item[1]))
        return worst.model_copy(update={"detail": f"part {name!r}: {worst.detail}"})
    rewards = {name: verdict.reward or 0.0 for name, verdict in verdicts.items()}
    total = sum(task.parts[name].weight * reward for name, reward in rewards.items())
    if not math.isfinite(total):
        return Verdict(status="invalid_task", detail=f"the weighted sum of {rewards} is not finite")
    # A function's own parts stand beside its sum, under their own names where those are free.
    for name, verdict in verdicts.items():
        for inner, value in (verdict.rewards or {}).items():
            rewards[inner if inner == name or inner not in rewards else f"{name}.{inner}"] = value
    main = verdicts.get(CORRECT)
    details = [
        verdict.detail if verdict is main else f"{name}: {verdict.detail}"
        for name, verdict in verdicts.items()
        if verdict.detail
    ]
    return Verdict(
        status="ok",
        reward=total,
        rewards=rewards,
        passed=main.passed if main else None,
        total=main.total if main else None,
        detail="\n".join(details) or None,
        answered=main.answered if main else None,
        found_answer=main.found_answer if main else None,
        paid=any(verdict.paid for verdict in verdicts.values()),
    )


def agents_verdicts(item: VerifyItem) -> list[Verdict]:
    """An agent gives no reward only where a limit stopped it, which is worth 0."""
    if item.agent_rewards is None:
        missing = Verdict(status="invalid_task", detail="only an agent can score this task")
        return [missing] * len(item.completions)
    given = (Reward.of(0 if reward is None else reward) for reward in item.agent_rewards)
    return [Verdict(status="ok", reward=each.reward, rewards=each.rewards) for each in given]


def _finality(verdict: Verdict) -> tuple[bool, ...]:
    """Ranks failures, so that nobody waits out an outage for a reward that can never come."""
    return verdict.failure == "setup", verdict.status == "invalid_task", verdict.failure is not None
