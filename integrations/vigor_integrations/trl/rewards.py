"""Runs the user's reward functions while the allocator waits, spread over TRL's processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate.utils import gather_object
from trl import GRPOTrainer
from trl.chat_template_utils import parse_response

from vigor_client import BatchResult, Client
from vigor_integrations.trl.processes import broadcast, receive, run_and_broadcast
from vigor_proto import Batch, Group, Reward, VigorError
from vigor_proto.rewards import CORRECT
from vigor_proto.stream import RewardRequest

Example = dict[str, Any]


@dataclass(frozen=True)
class FunctionRewards:
    by_function: list[float]
    """NaN where a function returned None."""
    extras: dict[str, Any]
    """What the functions gave to `log_extra`."""


class BatchScoring:
    """One batch. The main process talks to the allocator, and every process scores."""

    def __init__(
        self, trainer: GRPOTrainer, batch: Batch, examples: Sequence[Example], correct: int | None
    ) -> None:
        """`correct` is the place of the function that says whether a rollout is correct."""
        self._correct = correct
        self._trainer, self._batch = trainer, batch
        self._prompts = {p.id: (p, e) for p, e in zip(batch.prompts, examples, strict=True)}
        self.scores: dict[tuple[str, int], FunctionRewards] = {}
        """By prompt id and rollout index. Empty where the verifier gives the rewards."""

    def run(self, client: Client) -> list[Group]:
        """Every process calls this, and gets every group."""
        if self._trainer.accelerator.is_main_process:
            return run_and_broadcast(lambda: client.run(self._batch, self._answer)).groups
        while not isinstance(message := receive(), BatchResult):
            self._score(message)
        return message.groups

    def _answer(self, requests: list[RewardRequest]) -> list[Reward]:
        broadcast(requests)
        weights = self._trainer.reward_weights.tolist()
        return [_reward(score, weights, self._correct) for score in self._score(requests)]

    def _score(self, requests: list[RewardRequest]) -> list[FunctionRewards]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        # TRL gathers the rewards, so each process must score as many: the last are repeated.
        share = math.ceil(len(requests) / accelerator.num_processes)
        start = share * accelerator.process_index
        mine = [requests[min(start + i, len(requests) - 1)] for i in range(share)]
        examples = [self._prompts[request.prompt_id][1] for request in mine]
        rewards = GRPOTrainer._calculate_rewards(
            trainer,
            examples,
            [example["prompt"] for example in examples],
            [self._completion(request) for request in mine],
            [request.token_ids for request in mine],
        )
        columns = trainer._pending_extra_logs
        extras = gather_object([{k: v[i] for k, v in columns.items()} for i in range(share)])
        columns.clear()
        scores = [FunctionRewards(*pair) for pair in zip(rewards.tolist(), extras, strict=True)]
        del scores[len(requests) :]
        self.scores.update(zip(((r.prompt_id, r.index) for r in requests), scores, strict=True))
        return scores

    def _completion(self, request: RewardRequest) -> str | list[dict[str, Any]]:
        """In the form that TRL gives to reward functions."""
        prompt, example = self._prompts[request.prompt_id]
        tokenizer = self._trainer.processing_class
        text: str = tokenizer.decode(request.token_ids, skip_special_tokens=True)
        if isinstance(example["prompt"], str):
            return text
        if any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
            return [parse_response(tokenizer, request.token_ids, prefix=prompt.token_ids, tools=[])]
        return [{"role": "assistant", "content": text}]


def place_of_correct(names: Sequence[str], chosen: str | None) -> int | None:
    """By default it is the function named `correct`, if there is one."""
    if chosen is not None and chosen not in names:
        raise VigorError(f"correct_func: no reward function is named {chosen!r}, among {names}")
    name = chosen or CORRECT
    return names.index(name) if name in names else None


def _reward(score: FunctionRewards, weights: list[float], correct: int | None) -> Reward:
    given = [w * r for w, r in zip(weights, score.by_function, strict=True) if not math.isnan(r)]
    value = math.nan if correct is None else score.by_function[correct]
    parts = None if math.isnan(value) else {CORRECT: value}
    if not all(map(math.isfinite, given)):
        raise VigorError(f"the reward functions gave {score.by_function}, which is not finite")
    return Reward(reward=sum(given) if given else None, rewards=parts)
