"""Scores the policy that the engines hold on named sets of held-out prompts."""

import json
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from vigor_client import BatchRestarted, Client
from vigor_proto import Batch, Group, Method, PolicyUpdate, Prompt, Rollout, Sampling, VigorError
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch, patient_client, wait_for_engines
from vigor_trainer.data import Dataset, until_end_of_turn
from vigor_trainer.display import Display, scores_text
from vigor_trainer.episodes import turns_as_text
from vigor_trainer.inputs import Inputs
from vigor_trainer.rewards import prompt_of
from vigor_trainer.store.files import writing

# Enough to keep a large pool busy, and far below the allocator's limits.
_ROLLOUTS_PER_BATCH = 8192


@dataclass(frozen=True)
class Scored:
    """One prompt's rollouts, without their tokens."""

    id: str
    prompt_token_ids: Sequence[int]
    rewards: list[float]
    correctness: list[float]
    completions: list[str]
    """Empty unless they were asked for."""
    turns: list[int]
    """Of each episode, as a count. Empty without an agent."""
    episodes: list[Rollout]
    """With their tokens, if completions were asked for."""
    versions: set[int]
    """The policy versions that wrote them."""
    error: str | None


class Evaluator:
    def __init__(
        self,
        config: Config,
        client: Client,
        sets: Mapping[str, Dataset],
        warn: Callable[[str], None],
        keep_completions: bool = False,
    ) -> None:
        self._config = config
        self._client = client
        self._warn = warn
        self._keep_completions = keep_completions
        self._names, self._sets = list(sets), list(sets.values())
        self._prompts = [
            prompt_of(config, example, name, id=f"{place}/{example.id}")
            for place, (name, dataset) in enumerate(sets.items())
            for example in dataset.examples[: config.eval.max_prompts]
        ]

    def batches(self, version: int | None) -> list[Batch]:
        """With no `version`, they take whatever the engines hold, and make no push wait.

        The seeds are the same each time, so that scores vary less.
        """
        size = max(1, _ROLLOUTS_PER_BATCH // self._config.eval.samples)
        starts = range(0, len(self._prompts), size)
        return [self._batch(self._prompts[start : start + size], version) for start in starts]

    def generate(self, batches: Sequence[Batch], watch: Watch) -> dict[str, list[Scored]]:
        """Each set's prompts."""
        sets: defaultdict[str, list[Scored]] = defaultdict(list)
        for batch in batches:
            watch.batch_id = batch.id
            scored = self._run(batch)
            for prompt in batch.prompts:
                sets[self._names[int(prompt.id.partition("/")[0])]].append(scored[prompt.id])
        return {name: self._served(name, sets[name]) for name in self._names}

    def metrics(self, groups: Mapping[str, Sequence[Scored]]) -> dict[str, Any]:
        """`eval`; `eval_reward`, in which every set counts equally; and `eval_error`, the standard
        error of the sets' mean of mean@k.

        mean@k and pass@k go by the part `correct`. A set whose reward holds more has `reward` too.
        """
        k, threshold = self._config.eval.samples, self._config.batch.success_threshold
        sets, rewards, errors = {}, [], []
        for name, scored in groups.items():
            rewards.append(fmean(fmean(prompt.rewards) for prompt in scored))
            means = [fmean(prompt.correctness) for prompt in scored]
            errors.append(pstdev(means) / math.sqrt(len(means)))
            sets[name] = {
                f"mean@{k}": fmean(means),
                f"pass@{k}": fmean(max(prompt.correctness) >= threshold for prompt in scored),
            }
            if any(prompt.rewards != prompt.correctness for prompt in scored):
                sets[name]["reward"] = rewards[-1]
            if self._config.agent:
                sets[name]["turns"] = fmean(fmean(prompt.turns) for prompt in scored)
        error = math.hypot(*errors) / len(errors)
        return {"eval_reward": fmean(rewards), "eval_error": error, "eval": sets}

    def _run(self, batch: Batch) -> dict[str, Scored]:
        """Streamed, so that only one group's tokens are in memory at a time."""
        prompts = {prompt.id: prompt for prompt in batch.prompts}
        while True:
            with suppress(BatchRestarted), self._client.stream(batch) as groups:
                scored = {g.prompt_id: self._scored(prompts[g.prompt_id], g) for g in groups}
                for warning in groups.summary.warnings if groups.summary else ():
                    self._warn(warning)
                return scored

    def _scored(self, prompt: Prompt, group: Group) -> Scored:
        return Scored(
            id=prompt.id.partition("/")[2],
            prompt_token_ids=prompt.token_ids or [],
            rewards=[rollout.reward for rollout in group.rollouts],
            correctness=[rollout.correctness for rollout in group.rollouts],
            completions=[rollout.text for rollout in group.rollouts if self._keep_completions],
            turns=[len(rollout.turns) for rollout in group.rollouts if rollout.turns],
            episodes=[r for r in group.rollouts if r.turns and self._keep_completions],
            versions={
                version
                for rollout in group.rollouts
                for version in (rollout.policy_version, rollout.newest_policy_version)
            },
            error=str(group.error) if group.outcome == "error" else None,
        )

    def _batch(self, prompts: list[Prompt], version: int | None) -> Batch:
        config = self._config
        own = config.eval.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return Batch(
            id=f"eval-{secrets.token_hex(8)}",
            prompts=prompts,
            seed=config.run.seed,
            min_policy_version=version or 0,
            pin_policy=version is not None,
            strategy=Method.model_validate({"name": "uniform", "rollouts": config.eval.samples}),
            sampling=until_end_of_turn(config.sampling.model_copy(update=own), self._sets),
            episode=config.episode_limits,
            success_threshold=config.batch.success_threshold,
            deadline_s=config.batch.deadline_s,
        )

    def _served(self, name: str, prompts: list[Scored]) -> list[Scored]:
        if failed := [prompt for prompt in prompts if prompt.error]:
            problem = (
                f"{len(failed)} of the {len(prompts)} prompts of the evaluation set {name!r} "
                f"cannot be scored, such as {failed[0].id}: {failed[0].error}"
            )
            if len(failed) == len(prompts):
                raise VigorError(problem)
            self._warn(problem)
        return [prompt for prompt in prompts if not prompt.error]


def versions_of(sets: Mapping[str, Sequence[Scored]]) -> tuple[int, int]:
    """The oldest and the newest policy version that were scored."""
    versions = {v for prompts in sets.values() for prompt in prompts for v in prompt.versions}
    return min(versions), max(versions)


def evaluate_once(
    config: Config, urls: Sequence[str], *, name: str, as_json: bool, output: Path | None
) -> None:
    """`vigor eval`. `name` says what the config's model is, if the engines were started for it.

    Engines that are given by URL get no weights, so a run that shares them keeps its policy.
    Its pushes go on, and the result names the versions that wrote the rollouts.
    """
    if output:
        with writing(output):
            output.touch()  # Fail now, and not after generating.
    with Display() as display, patient_client(config, urls, display.warn) as client:
        display.doing("reading the data")
        inputs = Inputs(config, display.progress)
        sets = inputs.eval_sets()
        evaluator = Evaluator(config, client, sets, display.warn, keep_completions=bool(output))
        display.warn(*inputs.warnings)
        display.doing("waiting for the engines")
        wait_for_engines(config, urls, display.warn)
        if config.starts_engines and (adapter := config.model.adapter):
            # Merged into 16-bit weights, most of a small update would be rounded away.
            run = f"eval-{secrets.token_hex(6)}"
            client.set_policy(PolicyUpdate(version=0, run=run, adapter=str(adapter)))
        display.doing("evaluating")
        with closing(Watch(urls, display.warn)) as watch:
            scored = evaluator.generate(evaluator.batches(version=None), watch)
    if not config.starts_engines:
        oldest, newest = versions_of(scored)
        versions = f"version {oldest}" if oldest == newest else f"versions {oldest} to {newest}"
        name = f"what the engines hold (policy {versions})"
    scores = evaluator.metrics(scored)
    print(
        json.dumps({"model": name, **scores})
        if as_json
        else f"{name}\n{scores_text(scores['eval'])}"
    )
    if output:
        _write_completions(output, scored, inputs.tokenizer, config.batch.success_threshold)


def _write_completions(
    path: Path, sets: Mapping[str, Sequence[Scored]], tokenizer: Any, threshold: float
) -> None:
    with writing(path), path.open("w") as file:
        for name, prompts in sets.items():
            for prompt in prompts:
                line = {
                    "set": name,
                    "id": prompt.id,
                    "prompt": tokenizer.decode(list(prompt.prompt_token_ids)),
                    "completions": prompt.completions,
                    "rewards": prompt.rewards,
                    "correct": [value >= threshold for value in prompt.correctness],
                }
                if episodes := [turns_as_text(each, tokenizer) for each in prompt.episodes]:
                    line |= {"prompt": episodes[0][0]["context"], "turns": episodes}
                file.write(json.dumps(line) + "\n")
