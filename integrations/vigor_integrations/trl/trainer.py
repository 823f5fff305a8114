"""The subclass. TRL's own code still pads, logs and computes the loss, on rows that we choose."""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from trl import GRPOConfig, GRPOTrainer

from vigor_client import Client
from vigor_integrations.trl.refusals import require_supported, require_supported_settings
from vigor_integrations.trl.rewards import BatchScoring, Example, FunctionRewards, place_of_correct
from vigor_integrations.trl.rows import TrainingRow, training_rows
from vigor_integrations.trl.weights import WeightSync
from vigor_proto import Batch, Engine, Method, VigorError
from vigor_proto.batches import BatchSettings

logger = logging.getLogger(__name__)


def verifier(**_: Any) -> None:
    """Names the verifier's rewards in TRL's logs. TRL wants a function, but this is never run."""


class VigorGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """Takes all that `GRPOTrainer` takes. `num_generations` becomes the mean size of a group.

    `allocator` is its URL, its replicas' URLs, or a client. `strategy` and `advantage` are as in
    its API. `task` maps a dataset row to a task for the verifier, in place of `reward_funcs`.
    `correct_func` names the reward function that strategies go by, where the others only shape.
    The engines must be able to read `weights_dir`, by default `weights` in the output folder.
    `canary_tolerance` is `vigor train`'s `engine.canary_tolerance`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *arguments: Any,
        allocator: str | Sequence[str] | Client,
        strategy: Mapping[str, Any] | None = None,
        advantage: Mapping[str, Any] | None = None,
        task: Callable[[Example], Any] | None = None,
        correct_func: str | None = None,
        weights_dir: str | Path | None = None,
        canary_tolerance: float | None = None,
        **keywords: Any,
    ) -> None:
        if (task is None) == (not reward_funcs):
            raise VigorError("give VigorGRPOTrainer exactly one of reward_funcs and task")
        if args is not None:
            require_supported_settings(args)
        super().__init__(model, reward_funcs or verifier, args, *arguments, **keywords)
        unscaled = self.args.scale_rewards == "none"
        self._strategy = Method(**{"name": "vigor", **(strategy or {})})
        self._advantage = Method(**{"name": "dr_grpo" if unscaled else "grpo", **(advantage or {})})
        require_supported(self, self._strategy, self._advantage)
        self._task = task or (lambda _: {"type": "external"})
        self._correct = place_of_correct(self.reward_func_names, correct_func)
        self._allocator, patience_s = allocator, BatchSettings().deadline_s
        self._client = (
            allocator
            if isinstance(allocator, Client)
            else Client(allocator, patience_s=patience_s, on_wait=logger.warning)
        )
        folder = Path(weights_dir or Path(self.args.output_dir) / "weights")
        self._weights = WeightSync(self, self._client, self._engines, folder, canary_tolerance)
        self._scores: list[FunctionRewards] = []

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        with self._weights.holding_pool():
            return super().train(*arguments, **keywords)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        with self._weights.holding_pool():
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with self._weights.holding_pool():
            return super().predict(*arguments, **keywords)

    def _engines(self) -> list[Engine]:
        """The first call to the allocator. A wrong URL must fail soon, unlike a later outage."""
        if isinstance(self._allocator, Client):
            return self._allocator.engines()
        with Client(self._allocator) as impatient:
            return impatient.engines()

    def _generate_and_score_completions(self, inputs: list[Example]) -> dict[str, Any]:
        # The sampler repeats each prompt, and one prompt's copies may be on several processes.
        repeated = gather_object(inputs)
        examples = repeated[:: self.num_generations if self._trains else self.num_generations_eval]
        batch = self._batch(examples, len(repeated))
        rows = self._collect_rows(batch, examples, len(repeated))
        first = self.accelerator.process_index * len(inputs)
        mine = slice(first, first + len(inputs))
        self.rollout_func = lambda *_: {
            "prompt_ids": [batch.prompts[row.prompt].token_ids for row in rows[mine]],
            "completion_ids": [row.rollout.token_ids for row in rows[mine]],
            "logprobs": [row.rollout.logprobs for row in rows[mine]],
            "env_mask": [row.loss_mask for row in rows[mine]],
        }
        for column in {column for score in self._scores for column in score.extras}:
            self._pending_extra_logs[column] = [s.extras.get(column) for s in self._scores[mine]]
        output: dict[str, Any] = super()._generate_and_score_completions(
            [examples[row.prompt] for row in rows[mine]]
        )
        # TRL took its baselines over equal runs of rows, which are not the groups.
        output["advantages"] = output["advantages"].new_tensor([r.advantage for r in rows[mine]])
        self._correct_logs(rows)
        return output

    def _calculate_rewards(self, *_: Any) -> torch.Tensor:
        """Each rollout was scored once already, while the allocator waited."""
        return torch.tensor([s.by_function for s in self._scores], device=self.accelerator.device)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        # TRL corrects for the engine's logprobs, and logs their gap, only under this flag.
        self.use_vllm = True
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False

    @property
    def _trains(self) -> bool:
        return bool(self.model.training)

    def _batch(self, examples: list[Example], budget: int) -> Batch:
        token_ids, _, _ = self._tokenize_prompts([example["prompt"] for example in examples])
        strategy = self._strategy.model_dump() if self._trains else {"name": "uniform"}
        # Seeds follow from the id, so prompts of one step's evaluation batches need their own.
        prompts = [
            {"id": f"{i}-{zlib.crc32(repr(ids).encode())}", "token_ids": ids, "task": self._task(e)}
            for i, (ids, e) in enumerate(zip(token_ids, examples, strict=True))
        ]
        settings = {
            "seed": self.args.seed,
            "step": self._step,
            "strategy": strategy | {"budget": budget},
            "advantage": self._advantage,
            "min_policy_version": self._weights.current_version(),
            "sampling": {
                "temperature": self.temperature,
                "top_p": self.top_p,
                "max_tokens": self.max_completion_length,
                "stop_token_ids": self.eos_token_ids,
            },
        }
        return Batch.model_validate(settings | {"prompts": prompts})

    def _collect_rows(self, batch: Batch, examples: list[Example], total: int) -> list[TrainingRow]:
        scoring = BatchScoring(self, batch, examples, self._correct)
        groups = scoring.run(self._client)
        rows = training_rows(groups, total, self.accelerator.num_processes)
        failed = [group for group in groups if group.outcome == "error"]
        if failed and self.accelerator.is_main_process:
            logger.warning("%d prompts were left out, such as: %s", len(failed), failed[0].error)
        self._scores = [
            FunctionRewards([math.nan] * len(self.reward_funcs), {})
            if row.is_filler
            else scoring.scores.get((groups[row.prompt].prompt_id, row.rollout.index))
            or FunctionRewards([row.rollout.reward], {})
            for row in rows
        ]
        return rows

    def _correct_logs(self, rows: list[TrainingRow]) -> None:
        logged = self._logs["advantages"]
        for place, row in zip(range(-1, -len(logged) - 1, -1), reversed(rows), strict=False):
            logged[place] = row.advantage
        metrics = self._metrics["train" if self._trains else "eval"]
        real = [row for row in rows if not row.is_filler]
        metrics["frac_reward_zero_std"][-1] = fmean(not row.in_mixed_group for row in real)
        metrics["vigor/largest_group"].append(max(Counter(row.prompt for row in real).values()))
        # Later rounds oversample some prompts, so only the first compares with plain GRPO.
        first = torch.tensor([row.rollout.round == 1 and not row.is_filler for row in rows])
        metrics["reward"][-1] = fmean(r.rollout.reward for r in real if r.rollout.round == 1)
        means = self._calculate_rewards().cpu()[first].nanmean(0).tolist()
        for name, mean in zip(self.reward_func_names, means, strict=True):
            metrics[f"rewards/{name}/mean"][-1] = mean
