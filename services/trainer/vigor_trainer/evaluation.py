"""Scores the policy that the engines hold on named sets of held-out prompts."""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from vigor_client import Client
from vigor_proto import Batch, Group, Method, Prompt, Sampling, VigorError
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch, wait_for_engines
from vigor_trainer.data import Dataset
from vigor_trainer.display import Display, scores_text
from vigor_trainer.inputs import Inputs
from vigor_trainer.store.files import writing

# Enough to keep a large pool busy, and far below the allocator's limits.
_ROLLOUTS_PER_BATCH = 8192


class Evaluator:
    def __init__(
        self,
        config: Config,
        client: Client,
        sets: Mapping[str, Dataset],
        warn: Callable[[str], None],
    ) -> None:
        self._config = config
        self._client = client
        self._warn = warn
        self._names = list(sets)
        self._prompts = [
            Prompt(id=f"{place}/{example.id}", token_ids=example.token_ids, task=example.task)
            for place, dataset in enumerate(sets.values())
            for example in dataset.examples[: config.eval.max_prompts]
        ]

    def generate(self, version: int, watch: Watch) -> dict[str, list[Group]]:
        """Each set's groups. The seeds are the same each time, so that scores vary less."""
        groups: defaultdict[str, list[Group]] = defaultdict(list)
        size = max(1, _ROLLOUTS_PER_BATCH // self._config.eval.samples)
        for start in range(0, len(self._prompts), size):
            batch = self._batch(self._prompts[start : start + size], version)
            watch.batch_id = batch.id
            for group in self._client.run(batch).groups:
                place, _, row = group.prompt_id.partition("/")
                groups[self._names[int(place)]].append(group.model_copy(update={"prompt_id": row}))
        return {name: self._served(name, groups[name]) for name in self._names}

    def metrics(self, groups: Mapping[str, Sequence[Group]]) -> dict[str, Any]:
        """`eval`, and `eval_reward`, in which every set counts equally."""
        k, threshold = self._config.eval.samples, self._config.batch.success_threshold
        sets = {}
        for name, scored in groups.items():
            rewards = [[rollout.reward for rollout in group.rollouts] for group in scored]
            sets[name] = {
                f"mean@{k}": fmean(map(fmean, rewards)),
                f"pass@{k}": fmean(max(samples) >= threshold for samples in rewards),
            }
        return {"eval_reward": fmean(scores[f"mean@{k}"] for scores in sets.values()), "eval": sets}

    def _batch(self, prompts: list[Prompt], version: int) -> Batch:
        config = self._config
        own = config.eval.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return Batch(
            id=f"eval-{secrets.token_hex(8)}",
            prompts=prompts,
            seed=config.run.seed,
            min_policy_version=version,
            strategy=Method.model_validate({"name": "uniform", "rollouts": config.eval.samples}),
            sampling=config.sampling.model_copy(update=own),
            deadline_s=config.batch.deadline_s,
        )

    def _served(self, name: str, groups: list[Group]) -> list[Group]:
        if failed := [group for group in groups if group.outcome == "error"]:
            problem = (
                f"{len(failed)} of the {len(groups)} prompts of the evaluation set {name!r} "
                f"cannot be scored, such as {failed[0].prompt_id}: {failed[0].error}"
            )
            if len(failed) == len(groups):
                raise VigorError(problem)
            self._warn(problem)
        return [group for group in groups if group.outcome != "error"]


def evaluate_once(config: Config, urls: Sequence[str], as_json: bool, output: Path | None) -> None:
    """`vigor eval`. It pushes no weights, so it cannot disturb a run that shares the engines."""
    if output:
        with writing(output):
            output.touch()  # Fail now, and not after generating.
    with Display() as display, Client(urls) as client:
        display.doing("reading the data")
        inputs = Inputs(config)
        evaluator = Evaluator(config, client, inputs.eval_sets(), display.warn)
        display.warn(*inputs.warnings)
        display.doing("waiting for the engines")
        wait_for_engines(config, urls)
        model = config.model.name
        if not config.starts_engines:
            model = f"what the engines hold (policy version {client.policy().version})"
        display.doing("evaluating")
        with closing(Watch(urls, display.warn)) as watch:
            groups = evaluator.generate(version=0, watch=watch)
    scores = evaluator.metrics(groups)
    print(
        json.dumps({"model": model, **scores})
        if as_json
        else f"{model}\n{scores_text(scores['eval'])}"
    )
    if output:
        _write_completions(output, groups, inputs.tokenizer)


def _write_completions(path: Path, sets: Mapping[str, Sequence[Group]], tokenizer: Any) -> None:
    with writing(path), path.open("w") as file:
        for name, groups in sets.items():
            for group in groups:
                line = {
                    "set": name,
                    "id": group.prompt_id,
                    "prompt": tokenizer.decode(group.prompt_token_ids),
                    "completions": [rollout.text for rollout in group.rollouts],
                    "rewards": [rollout.reward for rollout in group.rollouts],
                }
                file.write(json.dumps(line) + "\n")
