"""Makes each step's batch from the curriculum, and remembers those not yet trained on."""

from collections.abc import Sequence
from typing import Any

from vigor_core import Curriculum, Visit
from vigor_proto import Batch, Group, Prompt
from vigor_trainer.config import Config
from vigor_trainer.data import Dataset


class Feed:
    def __init__(self, config: Config, dataset: Dataset) -> None:
        self._config = config
        self._examples = {example.id: example for example in dataset.examples}
        recipe = config.recipe()
        self._methods = recipe.rules.resolved()
        self._curriculum = Curriculum(recipe, list(self._examples), seed=config.run.seed)
        # Drawn ahead of training. A checkpoint keeps them, or a resume would skip their prompts.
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
                "seed": config.run.seed,
                "step": step,
                "min_policy_version": max(0, step - 1 - config.trainer.max_staleness),
                "prompts": list(map(self._prompt, self._drawn[step])),
                "sampling": config.sampling,
                "success_threshold": config.batch.success_threshold,
                "truncated_reward": config.batch.truncated_reward,
                "deadline_s": config.batch.deadline_s,
                **self._methods,
            }
        )

    def for_training(self, step: int, group: Group) -> Group:
        return self._curriculum.with_reuse(step, group)

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        self._curriculum.observe(step, map(Visit.of, groups))
        del self._drawn[step]

    def state(self) -> dict[str, Any]:
        return {"curriculum": self._curriculum.state(), "drawn": list(self._drawn.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._curriculum.load_state(state["curriculum"])
        self._drawn = dict(state["drawn"])

    def _prompt(self, choice: dict[str, Any]) -> Prompt:
        example = self._examples[choice["id"]]
        return Prompt(token_ids=example.token_ids, task=example.task, **choice)
