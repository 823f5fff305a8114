"""Checks on where training takes the model: its entropy, its scores, its gap to the engines."""

import math
from dataclasses import replace
from statistics import median

from vigor_trainer.diagnosis.finding import Case, Finding, in_last
from vigor_trainer.diagnosis.window import POOLED_PROMPTS, Sums

_ENTROPY_LEFT = 0.25
# A model that starts below this has no entropy to lose, and the figure is mostly noise.
_LEAST_ENTROPY = 0.05
_FEW_MIXED = 0.2
_SOLVED = 0.85
_CORRECT_LEFT = 0.5
_GAP_GROWTH = 2.5
# Rounding in 16 bits alone gives about 0.02.
_HARMLESS_GAP = 0.05
# Only an engine that computes as the trainer does comes this close.
_EXACT_GAP = 1e-4
_SMALLEST_FALL = 0.02


def entropy_collapse(case: Case) -> Finding | None:
    """Entropy also falls in a healthy run, so it counts only once learning has stalled with it."""
    recent = case.window.recent
    before, now = case.window.first.mean_entropy, recent.mean_entropy
    mixed = recent.mixed_in_correctness / recent.prompts
    win = case.likely_win
    solved = recent.correctness / recent.prompts / win if win else recent.correct_share
    if not has_lost_entropy(case, recent) or solved >= _SOLVED:
        return None
    # A model that has settled on what the other parts pay for needs another reward.
    if reward_collapse(replace(case, held=False)) and _has_traded_correctness(case):
        return None
    if (most_mixed := case.at_most(mixed, recent.prompts)) >= _FEW_MIXED:
        return None
    earlier = case.window.latest(prompts=recent.prompts + POOLED_PROMPTS).minus(recent)
    is_rising = earlier.prompts and recent.has_more_reward_than(earlier)
    # With hardly a mixed group left, a rise that has just happened cannot go on.
    if is_rising and most_mixed >= _FEW_MIXED / 2 and not case.held:
        return None
    evidence = (
        f"Entropy fell from {before:.2f} to {now:.2f}. Only {mixed:.0%} of the prompts "
        f"{in_last(recent.steps)} had both better and worse answers, and "
        f"{recent.correct_share:.0%} of the rollouts were correct."
    )
    cause = "The model repeats one answer to each prompt, so it cannot find better ones."
    return Finding("Entropy has collapsed", evidence, cause, more_entropy(case))


def has_lost_entropy(case: Case, sums: Sums) -> bool:
    before = case.window.first.mean_entropy
    return before > _LEAST_ENTROPY and sums.mean_entropy < _ENTROPY_LEFT * before


def more_entropy(case: Case) -> list[str | None]:
    is_contrastive = case.setting("advantage.name") != "likelihood"
    # The clip acts only on an update that is not the first on its batch.
    is_clipped = case.setting("loss.name") == "clipped" and (
        case.setting("batch.mini_batch_prompts") or case.setting("replay.updates")
    )
    return [
        *_smaller_updates(case),
        "Set loss.clip_high = 0.28, which lets unlikely tokens rise faster"
        if is_contrastive and is_clipped and case.setting("loss.clip_high") < 0.28
        else None,
        _stay_near_start(case),
        case.change("Raise", "sampling.temperature"),
    ]


def reward_collapse(case: Case) -> Finding | None:
    # Any other selector moves on to harder prompts, which lowers the reward by design.
    if not case.window.most_correct or case.setting("selector.name") != "shuffle":
        return None
    (step, best), recent = case.window.most_correct, case.window.recent
    reached = case.at_least(best.correct_share, best.prompts)
    if case.at_most(recent.correct_share, recent.prompts) >= _CORRECT_LEFT * reached:
        return None
    evidence = (
        f"The share of correct rollouts fell from {best.correct_share:.0%} at step {step} to "
        f"{recent.correct_share:.0%} {in_last(recent.steps)}."
    )
    cause = "The updates are too large, and have damaged the model."
    advice = [*_smaller_updates(case), _stay_near_start(case), _go_back(step)]
    if _has_traded_correctness(case):
        cause = "The reward rose meanwhile, so its other parts pay more than a right answer does."
        where = "under [rewards]" + ", or in what the agent returns" * bool(case.setting("agent"))
        advice = [f"Lower the weight of the other parts {where}", _go_back(step)]
    return Finding("The model is getting worse", evidence, cause, advice)


def _has_traded_correctness(case: Case) -> bool:
    """Whether the reward is higher now than when the most rollouts were correct."""
    best = case.window.most_correct
    return best is not None and case.window.recent.has_more_reward_than(best[1])


def logprob_gap(case: Case) -> Finding | None:
    window = case.window
    if len(window.gaps) != window.gaps.maxlen:
        return None
    stop_at = case.setting("trainer.max_logprob_gap")
    usual = [median(window.first_gaps[staleness]) for _, staleness in window.gaps]
    are_large = [
        gap > min(_HARMLESS_GAP, stop_at / 2) and gap > _GAP_GROWTH * first
        for (gap, _), first in zip(window.gaps, usual, strict=True)
    ]
    if not (any if case.held else all)(are_large):
        return None
    gap, staleness = window.gaps[-1]
    evidence = (
        f"The mean gap between the engines' logprobs and the trainer's grew from {usual[-1]:.2g} "
        f"to {gap:.2g}. At trainer.max_logprob_gap ({stop_at:g}) the run stops."
    )
    title = "The logprob gap is growing"
    advice: list[str | None]
    if staleness and case.setting("trainer.max_staleness"):
        cause = "The weights change too much between a rollout and the update that uses it."
        advice = [case.change("Lower", "trainer.max_staleness"), *_smaller_updates(case)]
    elif min(window.first_gaps[staleness]) < _EXACT_GAP:
        cause = "They agreed exactly at first, so the engines lack some of the trained weights."
        return Finding(title, evidence, cause, _check_pushes(case))
    else:
        cause = (
            "The engines and the trainer round differently, and training amplifies that. "
            "Or else the engines lack some of the trained weights."
        )
        may_round = case.setting("engine.dtype") != "float32"
        advice = [
            case.change("Lower", "optimizer.lr"),
            "Run the engines in float16 or float32 (engine.dtype)" if may_round else None,
            *_check_pushes(case),
        ]
    if case.setting("loss.correction") == "none":
        advice.insert(0, 'Set loss.correction = "truncated"')
    return Finding(title, evidence, cause, advice)


def _check_pushes(case: Case) -> list[str | None]:
    return [
        "Remove engine.canary_tolerance, which loosens the check of each weight push"
        if case.setting("engine.canary_tolerance")
        else None,
        "Run vigor doctor, which checks that the engines take the trainer's weights",
    ]


def held_out_falling(case: Case) -> Finding | None:
    best, now = case.window.best_held_out, case.window.held_out
    if not (best and now and now.training):
        return None
    noise = max(1, case.errors) * math.hypot(best.error, now.error)
    if best.score - now.score <= max(noise, _SMALLEST_FALL):
        return None
    then = best.training or (now.start if now.start.prompts else now.training)
    evidence = (
        f"The held-out score fell from {best.score:.3f} at step {best.step} to {now.score:.3f} at "
        f"step {now.step}, while the training reward went from {then.mean_reward:.3f} to "
        f"{now.training.mean_reward:.3f}."
    )
    if not now.training.has_more_reward_than(then):
        cause = "The updates are too large, or the training prompts are unlike the held-out ones."
        advice = [*_smaller_updates(case), _stay_near_start(case), _go_back(best.step)]
        return Finding("The held-out score is falling", evidence, cause, advice)
    cause = "The model is memorizing the training prompts, or has found a way to fool the reward."
    advice = [
        "Read the best-rewarded rollouts in the report, and mend the reward if they are bad",
        "Add prompts to data.train that are like the held-out ones",
        _stay_near_start(case),
        _go_back(best.step),
    ]
    return Finding("The reward rises while the held-out score falls", evidence, cause, advice)


def _smaller_updates(case: Case) -> list[str | None]:
    replays = case.setting("replay.updates")
    return [
        case.change("Lower", "optimizer.lr"),
        case.change("Lower", "replay.updates") if replays else None,
    ]


def _stay_near_start(case: Case) -> str:
    if case.setting("loss.kl"):
        return case.change("Raise", "loss.kl")
    return "Set loss.kl = 0.01, which keeps the model near its start"


def _go_back(step: int) -> str | None:
    if not step:
        return None
    return f"Go back to a checkpoint from step {step} or before, if checkpoint.keep has kept one"
