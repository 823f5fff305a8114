"""Checks on what the rollouts give the trainer: whole replies, answers, and rewards that differ."""

from vigor_trainer.diagnosis.finding import Case, Finding, in_last
from vigor_trainer.diagnosis.learning import has_lost_entropy, more_entropy
from vigor_trainer.diagnosis.window import Sums

_MOST = 0.5
_FEW_MIXED = 0.1
_FEW_FAILED = 0.03
_NEARLY_NONE, _NEARLY_ALL = 0.15, 0.85
# A prompt's rollouts are alike, so together they count as no more than so many trials.
_TRIALS_A_PROMPT = 4
_PROMPTS_FOR_ROLLOUTS = 64
_PROMPTS_FOR_NO_GRADIENT = 16
_STEPS_FOR_NO_GRADIENT = 32
# A limit this low is meant to end each turn, as where a move is one word.
_TOKENS_OF_A_MOVE = 4
_FEW_STEPS = 8
_MANY_STEPS = 0.3
_MARKERS = {
    "stated": r"in \boxed{}",
    "boxed": r"in \boxed{}",
    "hash": "after ####",
    "answer_line": "after Answer:",
    "answer_tags": "in <answer> tags",
}
_READ_SAMPLES = "Read the rollouts and the verifier's reasons, in the report or samples.jsonl"


def failed_prompts(case: Case) -> Finding | None:
    sums = case.window.recent
    tried = sums.prompts + sums.failed_prompts
    if case.at_least(sums.failed_prompts / tried, tried) <= _FEW_FAILED:
        return None
    evidence = f"{_of(sums.failed_prompts, tried)} prompts {in_last(sums.steps)} had an error."
    cause = (
        "They are left out of training and of the reward. If a bad reply causes the error, the "
        "model is never penalized for it."
    )
    advice = [
        "Mend the error that the earlier warnings show for each prompt",
        "Have the agent catch what the model's mistakes raise, and return a low reward"
        if case.setting("agent")
        else None,
    ]
    return Finding("Many prompts fail", evidence, cause, advice)


def cut_off(case: Case) -> Finding | None:
    sums, first = case.window.latest(prompts=_PROMPTS_FOR_ROLLOUTS), case.window.first
    # A reward may not need the end of a reply, as with a label of one token.
    is_harmless = sums.cut_off_rewarded > _NEARLY_NONE * sums.cut_off
    # If the run began that way, then a later loss of reward has another cause.
    if first.cut_off >= _NEARLY_ALL * first.rollouts:
        is_harmless |= first.cut_off_rewarded > _NEARLY_NONE * first.cut_off
    # Running out of turns is how many games are lost.
    most = _NEARLY_ALL if sums.out_of_turns > sums.cut_off / 2 else _MOST
    if is_harmless or _share_at_least(case, sums.cut_off, sums.rollouts, sums) <= most:
        return _turns_cut_off(case, sums)
    evidence = f"{_of(sums.cut_off, sums.rollouts)} rollouts {in_last(sums.steps)} were cut off."
    why = _why_episodes_end if case.setting("agent") else _why_replies_end
    return Finding("Most rollouts are cut off", evidence, *why(case, sums))


def _turns_cut_off(case: Case, sums: Sums) -> Finding | None:
    """An agent goes on after a turn that was cut off, so its episode does not count as cut off."""
    is_learnable = max(sums.correct_share, case.window.first.correct_share) > _NEARLY_NONE
    if is_learnable or case.setting("sampling.max_tokens") <= _TOKENS_OF_A_MOVE:
        return None
    if _share_at_least(case, sums.cut_off_turns, sums.rollouts, sums) <= _MOST:
        return None
    evidence = (
        f"{sums.cut_off_turns / sums.rollouts:.0%} of the turns {in_last(sums.steps)} were cut off."
    )
    advice: list[str | None] = [
        case.change("Raise", "sampling.max_tokens") + ", and any max_tokens that the agent sends",
        "If the model writes on after its move, end it with sampling.stop",
        _READ_SAMPLES,
    ]
    cause = "The agent gets replies that stop in the middle."
    return Finding("Most turns are cut off", evidence, cause, advice)


def _why_replies_end(case: Case, sums: Sums) -> tuple[str, list[str | None]]:
    limit, context = case.setting("sampling.max_tokens"), case.setting("engine.context_length")
    if sums.tokens < 0.9 * limit * sums.cut_off:
        return f"The context is full before they reach sampling.max_tokens ({limit}).", [
            case.change("Raise", "engine.context_length") if context else None,
            "Leave out the longest prompts with data.max_prompt_tokens",
        ]
    more_room = case.change("Raise", "sampling.max_tokens")
    if context and context < 2 * limit:
        more_room += f", and engine.context_length from {context}"
    first = case.window.first
    if first.cut_off < _MOST / 2 * first.rollouts:
        lengths = f"{first.tokens / first.rollouts:.0f} to {sums.tokens / sums.rollouts:.0f}"
        parts = (case.setting("rewards") or {}).values()
        has_penalty = any(part.get("overlong_buffer") for part in parts)
        return f"Training has made them longer, from {lengths} tokens on average.", [
            more_room,
            None if has_penalty else "Penalize length with a reward part that has overlong_buffer",
            case.change("If they repeat themselves, lower", "optimizer.lr"),
        ]
    options = case.data_settings("chat_template_kwargs")
    may_think = any((each or {}).get("enable_thinking", True) for each in options)
    no_thinking = "set data.chat_template_kwargs.enable_thinking = false"
    has_stop = case.setting("sampling.stop") or case.setting("sampling.stop_token_ids")
    return "They reach the limit on their length before they can earn a reward.", [
        more_room,
        f"If the model thinks at length, {no_thinking}" if may_think else None,
        None if has_stop else "If it writes on after its answer, end it with sampling.stop",
    ]


def _why_episodes_end(case: Case, sums: Sums) -> tuple[str, list[str | None]]:
    in_last_reply = sums.cut_off - sums.out_of_turns - sums.out_of_tokens - sums.out_of_time
    _, key, cause = max(
        (sums.out_of_turns, "agent.max_turns", "The episodes run out of turns."),
        (sums.out_of_tokens, "agent.max_tokens", "The turns and tools' output fill the context."),
        (sums.out_of_time, "agent.timeout_s", "The agent or its tools are too slow, or hang."),
        (in_last_reply, "sampling.max_tokens", "The last reply reaches the limit for one turn."),
    )
    return cause, [case.change("Raise", key), _READ_SAMPLES]


def no_answer(case: Case) -> Finding | None:
    sums = case.window.latest(prompts=_PROMPTS_FOR_ROLLOUTS)
    finished = sums.rollouts - sums.cut_off
    if _share_at_least(case, sums.unanswered, finished, sums) <= _MOST:
        return None
    evidence = (
        f"The verifier found no answer or program in {_of(sums.unanswered, finished)} finished "
        f"rollouts {in_last(sums.steps)}."
    )
    formats = [(task or {}).get("format") for task in case.data_settings("task")]
    form = next((form for form in formats if form in _MARKERS), None)
    wording = ("instruction", "template", "system_prompt")
    given = next((key for key in wording if any(case.data_settings(key))), None)
    cause = "The replies do not end in an answer that the verifier can read."
    wanted = r"a final answer, such as in \boxed{}, or for a program in a code block"
    if form:
        cause = f'The task\'s format is "{form}", and the model does not write its answer so.'
        wanted = f"the answer {_MARKERS[form]}"
    advice = [
        "Check that sampling.stop does not end a reply before its answer"
        if case.setting("sampling.stop")
        else None,
        f"Make data.{given} ask for {wanted}, with an example"
        if given
        else f"Set data.instruction to ask for {wanted}",
        'Set data.task.format = "any", which also takes an unmarked answer' if form else None,
    ]
    return Finding("No answer is found", evidence, cause, advice)


def unreached_threshold(case: Case) -> Finding | None:
    if case.likely_win is None or case.window.recent.prompts < _PROMPTS_FOR_ROLLOUTS:
        return None
    evidence = (
        f"The best rollout so far scored {case.likely_win:.6g}, and it takes "
        f"batch.success_threshold ({case.setting('batch.success_threshold'):g}) to be correct."
    )
    cause = "So strategies, selectors and pass@k count every rollout as wrong."
    advice: list[str | None] = [
        f"{_lower_threshold(case)} to the least that one earns",
        "Or return the parts of the reward by name, with a part `correct` that is 1 for a right "
        "answer and has no bonus or penalty",
        "If that score is only partial credit, add easier prompts to data.train",
    ]
    return Finding("No rollout counts as correct", evidence, cause, advice)


def too_hard(case: Case) -> Finding | None:
    """Goes by the part `correct`, since shaping makes groups differ although none is solved."""
    sums = case.window.recent
    is_only_logged = case.setting("rewards.correct.weight") == 0
    mixed = _mixed(sums) if is_only_logged else sums.mixed_in_correctness
    if sums.correct_share > _NEARLY_NONE or not _is_few(case, mixed, sums):
        return None
    cause = "The prompts are too hard for this model, or right answers get no reward."
    advice = [
        _READ_SAMPLES,
        _more_turns(case, sums),
        "Add easier prompts to data.train, or start from a stronger model.name",
        _larger_groups(case),
    ]
    if sums.mixed_in_reward > 2 * _FEW_MIXED * sums.prompts:
        cause += " Only the other reward parts differ, so the model learns only those."
    elif sums.reward_variance < 1e-9 and sums.mean_reward > 1e-9:
        cause = f"Every rollout gets the reward {sums.mean_reward:.3g}, and none does better."
    if 0 < case.window.best_correctness < case.setting("batch.success_threshold"):
        advice.insert(1, _lower_threshold(case))
    return Finding("Nearly no prompt is solved", _flat_evidence(mixed, sums), cause, advice)


def too_easy(case: Case) -> Finding | None:
    sums = case.window.recent
    if sums.correct_share < _NEARLY_ALL or not _is_few(case, _mixed(sums), sums):
        return None
    cause = "The prompts are too easy for this model, or wrong answers get the reward too."
    if has_learned := case.window.first.correct_share < _NEARLY_ALL:
        cause = "The model has learned these prompts, or has found a way to fool the reward."
    advice = [
        "Put harder prompts in data.train" + ", or end the run" * has_learned,
        _READ_SAMPLES,
        _skip_flat_prompts(case),
    ]
    title = "Nearly every prompt is solved"
    return Finding(title, _flat_evidence(_mixed(sums), sums), cause, advice)


def flat(case: Case) -> Finding | None:
    sums = case.window.recent
    is_between = _NEARLY_NONE < sums.correct_share < _NEARLY_ALL
    if not (is_between and _is_few(case, _mixed(sums), sums)):
        return None
    cause = "Each prompt is always solved or never: its rollouts are too much alike."
    hotter = case.change("Raise", "sampling.temperature")
    advice = [hotter, _larger_groups(case), _skip_flat_prompts(case)]
    return Finding("Nearly all groups are flat", _flat_evidence(_mixed(sums), sums), cause, advice)


def no_gradient(case: Case) -> Finding | None:
    """For several steps in a row, or else for many. One such step among good ones is chance."""
    sums = case.window.latest(prompts=_PROMPTS_FOR_ROLLOUTS)
    if sums.steps_without_gradient < sums.steps or sums.prompts < _PROMPTS_FOR_NO_GRADIENT:
        sums = case.window.latest(steps=_STEPS_FOR_NO_GRADIENT)
        lately = case.window.latest(steps=_FEW_STEPS if case.held else 1)
        share = case.at_least(sums.steps_without_gradient / sums.steps, sums.steps)
        if sums.steps < _FEW_STEPS or share < _MANY_STEPS or not lately.steps_without_gradient:
            return None
    evidence = f"No rollout {in_last(sums.steps)} had an advantage."
    if (count := sums.steps_without_gradient) < sums.steps:
        evidence = f"In {count:.0f} of the last {sums.steps:.0f} steps no rollout had an advantage."
    cause = f"Every group was flat, and {sums.correct_share:.0%} of the rollouts were correct."
    advice = [case.change("Raise", "batch.prompts"), _larger_groups(case)]
    if case.setting("batch.mask_truncated") and sums.cut_off > _MOST * sums.rollouts:
        cause = "Most were cut off, and batch.mask_truncated keeps those out of the loss."
        advice = [case.change("Raise", "sampling.max_tokens"), "Set batch.mask_truncated = false"]
    elif case.setting("advantage.name") == "likelihood" and sums.mixed_in_correctness:
        cause = "The advantage likelihood learns only from rewards above 0, and none was."
        advice = ['Set advantage.name = "grpo", or make good rollouts score above 0']
    elif sums.correct_share >= _NEARLY_ALL:
        advice.insert(0, "Put harder prompts in data.train")
    elif not sums.correct:
        advice.insert(0, _READ_SAMPLES)
    elif has_lost_entropy(case, sums):
        before = case.window.first.mean_entropy
        cause += f" Entropy has fallen from {before:.2f} to {sums.mean_entropy:.2f}."
        advice = more_entropy(case)
    elif count == sums.steps and sums.correct_share > _NEARLY_NONE:
        # Chance cannot make so many groups in a row flat, at a share that is far from 0 and 1.
        advice = [case.change("Raise", "sampling.temperature"), _larger_groups(case)]
    return Finding("Steps have no gradient", evidence, cause, advice)


def _share_at_least(case: Case, count: float, rollouts: float, sums: Sums) -> float:
    trials = min(rollouts, _TRIALS_A_PROMPT * sums.prompts)
    return case.at_least(count / rollouts, trials) if trials else 0


def _is_few(case: Case, mixed: float, sums: Sums) -> bool:
    return case.at_most(mixed / sums.prompts, sums.prompts) < _FEW_MIXED


def _mixed(sums: Sums) -> float:
    return max(sums.mixed_in_reward, sums.mixed_in_correctness)


def _of(count: float, total: float) -> str:
    return f"{count:,.0f} of {total:,.0f}"


def _flat_evidence(mixed: float, sums: Sums) -> str:
    return (
        f"{_of(mixed, sums.prompts)} prompts {in_last(sums.steps)} had both better and worse "
        f"answers, and {sums.correct_share:.0%} of the rollouts were correct."
    )


def _lower_threshold(case: Case) -> str:
    verb = f"If a right answer earns only {case.window.best_correctness:.6g}, lower"
    return case.change(verb, "batch.success_threshold")


def _larger_groups(case: Case) -> str | None:
    keys = ["budget", "rollouts", "initial_rollouts", "pilot_rollouts"]
    if case.setting("strategy.name") == "until_correct":
        keys = ["max_rollouts"]
    elif case.setting("strategy.name") == "vigor":  # It drops flat prompts after their first round.
        keys = ["initial_rollouts"]
    key = next((f"strategy.{key}" for key in keys if case.setting(f"strategy.{key}")), None)
    return key and case.change("Raise", key)


def _skip_flat_prompts(case: Case) -> str | None:
    if case.setting("selector.name") != "shuffle":
        return None
    return 'Set selector.name = "thompson", which after one epoch prefers prompts solved at times'


def _more_turns(case: Case, sums: Sums) -> str | None:
    if not (case.setting("agent") and sums.out_of_turns > _MOST * sums.rollouts):
        return None
    return case.change("Raise", "agent.max_turns") + ", at which most episodes end"
