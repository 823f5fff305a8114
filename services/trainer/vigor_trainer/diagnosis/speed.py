"""The check on where the time goes."""

from vigor_trainer.diagnosis.finding import Case, Finding, in_last

_STEPS = 5
_LEAST_STEPS = 3
_IDLE_TO_BEGIN, _IDLE_TO_LAST = 0.6, 0.5
# Below this, fixed delays are most of a step, and no setting would help.
_LEAST_IDLE_S_A_STEP = 5
_OVERLAP = "Set trainer.max_staleness = 1, so that they generate the next batch meanwhile"


def engines_idle(case: Case) -> Finding | None:
    sums = case.window.latest(steps=_STEPS)
    idle_s = sums.step_s - sums.engines_busy_s
    if sums.timed_steps < _LEAST_STEPS or idle_s < _LEAST_IDLE_S_A_STEP * sums.timed_steps:
        return None
    if idle_s < (_IDLE_TO_LAST if case.held else _IDLE_TO_BEGIN) * sums.step_s:
        return None
    # The trainer waits in `generate` for the engines and the verifier alike.
    grading_s = sums.generate_s - sums.engines_busy_s
    is_grading = grading_s > max(sums.train_s, sums.push_s)
    if not (is_grading or _have_own_devices(case)):
        return None
    evidence = (
        f"The engines had no rollout to work on for {idle_s / sums.step_s:.0%} of the time "
        f"{in_last(sums.steps)}."
    )
    can_overlap = _have_own_devices(case) and not case.setting("trainer.max_staleness")
    overlap = [_OVERLAP] if can_overlap else []
    if is_grading:  # A second batch in flight may only queue for the same verifiers.
        cause, advice = "They wait for the rewards.", [*_faster_rewards(case), *overlap]
    elif sums.push_s > sums.train_s:
        cause, advice = "They wait for the weight push.", [*overlap, *_faster_push(case)]
    else:
        cause, advice = "They wait for the trainer.", [*overlap, *_faster_trainer(case)]
    return Finding("The engines are idle", evidence, cause, advice)


def _have_own_devices(case: Case) -> bool:
    """Otherwise the trainer uses what they leave, and their waiting for it costs nothing."""
    keys = ("engine.gpus", "engine.url", "allocator.url")
    is_apart = case.setting("engine.kind") != "builtin" or any(map(case.setting, keys))
    return is_apart and not case.setting("engine.colocate")


def _faster_rewards(case: Case) -> list[str | None]:
    is_given = case.setting("verifier.url") or case.setting("allocator.url")
    return [
        "Raise judge.concurrency, if the judge can take more"
        if case.setting("judge.url")
        else None,
        "Start more verifiers" if is_given else "Raise verifier.workers, if cores are free",
        "Make a reward function that waits, as for a server, an async function",
    ]


def _faster_push(case: Case) -> list[str | None]:
    has_lora = case.setting("trainer.lora")
    if case.setting("engine.transport") == "broadcast" or has_lora:
        return [case.change("Raise", "batch.prompts") + ", so that pushes are rarer"]
    can_broadcast = case.setting("engine.kind") != "builtin" or case.setting("engine.url")
    return [
        'Set engine.transport = "broadcast"' if can_broadcast else None,
        "Put engine.weights_dir on a faster disk",
    ]


def _faster_trainer(case: Case) -> list[str | None]:
    return [
        case.change("Move GPUs from the engines to the trainer: raise", "trainer.processes"),
        case.change("Lower", "replay.updates") if case.setting("replay.updates") else None,
        "Set trainer.offload = false, if memory allows"
        if case.setting("trainer.offload")
        else None,
    ]
