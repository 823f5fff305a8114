"""Calls a SkyRL generator once for each rollout that the strategy wants.

SkyRL joins rows to prompts by position, except in step-wise mode, where it reads their ids. So the
trainer is put in that mode, and a rollout that is not step-wise becomes a trajectory of one step.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from skyrl.train.generators.base import GeneratorInterface, TrajectoryID
from skyrl.train.generators.utils import concatenate_generator_outputs

from vigor_integrations._allocation import Allocator, RolledOut

Rows = dict[str, Any]


class VigorGenerator(GeneratorInterface):  # type: ignore[misc]
    """Wraps any generator. `n_samples_per_prompt` becomes the mean size of a group.

    It sets `cfg.generator.step_wise_trajectories` for the trainer, on a copy of `cfg.generator`:
    the wrapped generator keeps the settings that it was made with.
    """

    def __init__(self, generator: GeneratorInterface, cfg: Any, **options: Any) -> None:
        self._allocator = checked_allocator(cfg, options)
        self._generator = generator
        self._copies = cfg.generator.n_samples_per_prompt
        has_bar = "disable_tqdm" in inspect.signature(generator.generate).parameters
        self._quietly = {"disable_tqdm": True} if has_bar else {}
        cfg.generator = copy.copy(cfg.generator)
        cfg.generator.step_wise_trajectories = True

    async def generate(self, input_batch: Rows) -> Rows:
        """Evaluation is the wrapped generator's own."""
        metadata = input_batch["batch_metadata"]
        if metadata.training_phase == "eval":
            return _step_wise(await self._generator.generate(input_batch), input_batch)

        async def roll_out(prompt: int, number: int) -> RolledOut[Rows]:
            single = _single(input_batch, prompt * self._copies, number)
            output = _step_wise(await self._generator.generate(single, **self._quietly), single)
            reward = output["rewards"][-1]  # SkyRL's advantage too comes from the last step alone.
            means = _environment_means([output])
            extras = {name.removeprefix("environment/"): value for name, value in means.items()}
            return output, float(sum(reward) if isinstance(reward, list) else reward), extras

        prompts = len(input_batch["prompts"]) // self._copies
        allocated = await self._allocator.run(metadata.global_step, prompts, roll_out)
        outputs = [output for group in allocated.groups for output in group]
        joined: Rows = concatenate_generator_outputs(outputs, step_wise=True)
        joined["rollout_metrics"] |= _environment_means(outputs) | allocated.metrics
        return joined


def checked_allocator(cfg: Any, options: Mapping[str, Any]) -> Allocator:
    allocator = Allocator(options, cfg.generator.n_samples_per_prompt)
    allocator.require_supported("SkyRL", cfg.trainer.train_batch_size, _faults(cfg.trainer))
    return allocator


def _faults(trainer: Any) -> Iterator[str]:
    algorithm = trainer.algorithm
    if trainer.fully_async.enabled:
        yield "trainer.fully_async must be off, since a strategy needs the whole batch"
    if algorithm.dynamic_sampling.type is not None:
        yield "trainer.algorithm.dynamic_sampling must be off, since it assumes equal groups"
    if algorithm.advantage_estimator in ("gae", "reinforce++"):
        yield (
            f"trainer.algorithm.advantage_estimator must not be {algorithm.advantage_estimator}, "
            "since SkyRL's step-wise mode keeps one advantage for a rollout"
        )
    if algorithm.loss_reduction == "token_mean_legacy":
        yield "trainer.algorithm.loss_reduction must not be token_mean_legacy; use token_mean"


def _single(batch: Rows, row: int, number: int) -> Rows:
    """A batch of one rollout. Environments change their prompt and extras, so those are copies."""
    return batch | {
        "prompts": [copy.deepcopy(batch["prompts"][row])],
        "env_classes": [batch["env_classes"][row]],
        "env_extras": [copy.deepcopy(batch["env_extras"][row])],
        "trajectory_ids": [TrajectoryID(batch["trajectory_ids"][row].instance_id, number)],
    }


def _step_wise(output: Rows, batch: Rows) -> Rows:
    if output.get("is_last_step") is not None:
        return output
    ids = batch["trajectory_ids"]
    return output | {"trajectory_ids": ids, "is_last_step": [True] * len(ids)}


def _environment_means(outputs: list[Rows]) -> dict[str, float]:
    """SkyRL's concatenation would add these up."""
    metrics = [output.get("rollout_metrics") or {} for output in outputs]
    names = {name for found in metrics for name in found if name.startswith("environment/")}
    return {name: fmean(found[name] for found in metrics if name in found) for name in names}
