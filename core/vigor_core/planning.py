"""A strategy alone, for callers who generate and score by themselves."""

from collections import Counter
from collections.abc import Sequence

from vigor_core.replay import ClosedGroup, Replay
from vigor_core.rules import Rules
from vigor_proto.plan import NextRollouts, PlannedGroup, PlanPrompt, PlanReply, PlanRequest


def plan(request: PlanRequest) -> PlanReply:
    """What `POST /v1/plan` answers."""
    prompts = request.prompts
    rules = Rules.of(request)
    ids, priors = [prompt.id for prompt in prompts], [prompt.prior for prompt in prompts]
    replay = Replay(rules, ids, priors, seed=request.seed, step=request.step)
    for position, prompt in enumerate(prompts):
        for index, reward in enumerate(prompt.rewards):
            replay.record(position, index, reward)
    progress = replay.advance()
    if replay.done:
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
