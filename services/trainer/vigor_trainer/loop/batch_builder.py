"""Makes each step's batch from the curriculum, and remembers those not yet trained on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vigor_core import Curriculum, Visit
from vigor_core.mix import WeightedSource
from vigor_proto import Batch, Group, Prompt
from vigor_trainer.config import Config
from vigor_trainer.data import Dataset, until_end_of_turn
from vigor_trainer.loop.schedule import Schedule
from vigor_trainer.rewards import prompt_of


class BatchBuilder:
    def __init__(self, config: Config, dataset: Dataset) -> None:
        self._config = config
        self.schedule = Schedule(config.trainer.max_staleness)
        self._examples = {example.id: example for example in dataset.examples}
        self._sampling = until_end_of_turn(config.sampling, [dataset])
        recipe = config.recipe()
        self._methods = recipe.rules.resolved()
        self._curriculum = Curriculum(
            recipe, list(self._examples), seed=config.run.seed, mix=_mix(config, dataset)
        )
        # Prompts drawn for steps not yet trained on. They are saved, or a resume would skip them.
        self._drawn: dict[int, list[dict[str, Any]]] = {}

    def batch(self, step: int, run: str) -> Batch:
        if step not in self._drawn:
            self._drawn[step] = [
                {"id": name, "prior": prior and prior.model_dump(), "temperature": temperature}
                for name, prior, temperature in self._curriculum.select(step)
            ]
        config = self._config
        return Batch.model_validate(
            {
                "id": f"{run}-step{step}",
                "run": run,
                "seed": config.run.seed,
                "step": step,
                "min_policy_version": self.schedule.oldest_version(step),
                "pin_policy": self.schedule.pins_policy,
                "prompts": list(map(self._prompt, self._drawn[step])),
                "sampling": self._sampling,
                "episode": config.episode_limits,
                "success_threshold": config.batch.success_threshold,
                "truncated_reward": config.batch.truncated_reward,
                "mask_truncated": config.batch.mask_truncated,
                "deadline_s": config.batch.deadline_s,
                **self._methods,
            }
        )

    def source_of(self, prompt_id: str) -> str:
        return self._examples[prompt_id].source

    def for_training(self, step: int, group: Group) -> Group:
        reused = self._curriculum.with_reuse(step, group)
        if reused is group or not self._config.batch.mask_truncated:
            return reused
        # Reuse has set every `train` anew, so a rollout that was cut off gets its own back.
        pairs = zip(group.rollouts, reused.rollouts, strict=True)
        rollouts = [old if old.finish_reason == "length" else new for old, new in pairs]
        return reused.model_copy(update={"rollouts": rollouts})

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        self._curriculum.observe(step, map(Visit.of, groups))
        del self._drawn[step]

    def state(self) -> dict[str, Any]:
        return {"curriculum": self._curriculum.state(), "drawn": list(self._drawn.items())}

    def restore(self, state: dict[str, Any]) -> None:
        """The stored run may have had other rows, if an earlier release misread its data."""
        curriculum, usable = state["curriculum"], self._examples
        if stream := curriculum.get("stream"):
            stream = {
                "epoch": stream["epoch"],
                "cursor": stream["cursor"] * len(usable) // curriculum["owner"]["prompts"],
                "waiting": [name for name in stream["waiting"] if name in usable],
                "retired": [name for name in stream["retired"] if name in usable],
            }
        owner = {**curriculum["owner"], "prompts": len(usable)}
        records = curriculum["memory"]["records"]
        memory = {
            **curriculum["memory"],
            "records": {k: records[k] for k in records if k in usable},
        }
        self._curriculum.load_state(
            curriculum | {"owner": owner, "stream": stream, "memory": memory}
        )
        self._drawn = {
            step: choices
            for step, choices in state["drawn"]
            if all(choice["id"] in usable for choice in choices)
        }

    def _prompt(self, choice: dict[str, Any]) -> Prompt:
        return prompt_of(self._config, self._examples[choice["id"]], **choice)


def _mix(config: Config, dataset: Dataset) -> list[WeightedSource]:
    """Empty if no source has a weight."""
    weights = {source.name: source.weight for source in config.data.train_sources if source.weight}
    ids = defaultdict(list)
    for example in dataset.examples if weights else ():
        ids[example.source].append(example.id)
    return [WeightedSource(name, ids[name], weight) for name, weight in weights.items()]
