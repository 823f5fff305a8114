"""A strategy alone, for callers who generate and score by themselves."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from vigor_core.keys import slot_seed
from vigor_core.planner import ClosedGroup, Planner
from vigor_core.rules import Rules
from vigor_proto.batches import Allocation, Prior, require_distinct
from vigor_proto.errors import VigorError
from vigor_proto.plan import NextRollouts, PlannedGroup, PlanPrompt, PlanReply, PlanRequest
from vigor_proto.rewards import CORRECT, Reward, correctness_from_flag
from vigor_proto.stream import Outcome

T = TypeVar("T")


class Wanted(NamedTuple):
    """One rollout to generate and score."""

    prompt_id: str
    number: int
    """Its index in its group."""
    seed: int


@dataclass(frozen=True)
class ScoredGroup(Generic[T]):
    """A final group. Each list has an entry for each rollout."""

    prompt_id: str
    outcome: Outcome
    rollouts: list[T]
    rewards: list[float]
    correctness: list[float]
    """The part `correct` of each reward, or else the reward."""
    advantages: list[float]
    train: list[bool]
    audit: list[bool]


def allocate(
    prompt_ids: Sequence[str],
    sample: Callable[[list[Wanted]], Sequence[tuple[T, float | Mapping[str, float] | Reward]]],
    allocation: Allocation | None = None,
    priors: Mapping[str, Prior | None] | None = None,
) -> list[ScoredGroup[T]]:
    """Run a whole batch in this process, and return a group for each prompt, in order.

    `sample` is called once a round. For each wanted rollout it returns a pair: the rollout, in
    any form, and its reward: a number, a dict of parts to sum, or a `Reward`.
    """
    allocation = allocation or Allocation()
    require_distinct(prompt_ids)
    seed, step = allocation.seed, allocation.step
    known = [(priors or {}).get(prompt_id) for prompt_id in prompt_ids]
    planner = Planner(Rules.of(allocation), prompt_ids, known, seed=seed, step=step)
    first_seeds = [slot_seed(seed, step, prompt_id, 0) for prompt_id in prompt_ids]
    rollouts: list[list[T]] = [[] for _ in prompt_ids]
    closed: list[ClosedGroup] = []
    while True:
        progress = planner.advance()
        closed += progress.closed
        if planner.done:
            break
        wanted = [Wanted(prompt_ids[p], i, first_seeds[p] + i) for p, i, _ in progress.needed]
        results = sample(wanted)
        if len(results) != len(wanted):
            raise VigorError(f"sample returned {len(results)} results for {len(wanted)} rollouts")
        for slot, (rollout, reward) in zip(progress.needed, results, strict=True):
            rollouts[slot.prompt].append(rollout)
            if isinstance(reward, Mapping | Reward):
                whole = Reward.of(reward)
                parts = whole.parts(allocation.success_threshold) or {}
                planner.record(slot.prompt, slot.number, whole.reward, parts.get(CORRECT))
            else:
                planner.record(slot.prompt, slot.number, reward)
    return [
        ScoredGroup(
            prompt_ids[g.prompt],
            g.outcome,
            rollouts[g.prompt],
            g.rewards,
            g.correctness,
            g.advantages,
            g.train,
            g.audit,
        )
        for g in sorted(closed, key=lambda group: group.prompt)
    ]


def plan(request: PlanRequest) -> PlanReply:
    """What `POST /v1/plan` answers."""
    prompts = request.prompts
    rules = Rules.of(request)
    ids, priors = [prompt.id for prompt in prompts], [prompt.prior for prompt in prompts]
    planner = Planner(rules, ids, priors, seed=request.seed, step=request.step)
    for position, prompt in enumerate(prompts):
        for index, reward in enumerate(prompt.rewards):
            correctness = None
            if prompt.correct:
                correctness = correctness_from_flag(prompt.correct[index], rules.success_threshold)
            planner.record(position, index, reward, correctness)
    progress = planner.advance()
    if planner.done:
        return PlanReply(done=True, next=[], groups=_planned(prompts, progress.closed))
    wanted = sorted(Counter(slot.prompt for slot in progress.needed).items())
    return PlanReply(done=False, next=[NextRollouts(id=ids[p], rollouts=n) for p, n in wanted])


def _planned(prompts: Sequence[PlanPrompt], closed: Sequence[ClosedGroup]) -> list[PlannedGroup]:
    groups = []
    for prompt, group in zip(prompts, sorted(closed, key=lambda g: g.prompt), strict=True):
        unasked = len(prompt.rewards) - len(group.rewards)
        groups.append(
            PlannedGroup(
                id=prompt.id,
                outcome=group.outcome,
                advantages=group.advantages + [0.0] * unasked,
                train=group.train + [False] * unasked,
            )
        )
    return groups
