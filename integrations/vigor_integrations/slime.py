"""slime's rollout function, with the rollouts of each training batch allocated by a strategy.

Name `generate_rollout` in `--rollout-function-path`, and `group_advantages` in
`--custom-reward-post-process-path`. `--n-samples-per-prompt` becomes the mean size of a group.
"""

import copy
import uuid
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vigor_core.advantages import DrGrpo, Grpo
from vigor_integrations._allocation import Allocated, Allocator, RolledOut
from vigor_integrations._support import require_version
from vigor_proto import VigorError
from vigor_proto.limits import MAX_ROLLOUTS_PER_BATCH

__all__ = ["generate_rollout", "group_advantages"]

_ADVANTAGES_PATH = f"{__name__}.group_advantages"
_SCALED = ("grpo", "gspo", "cispo")
_CENTRED = (*_SCALED, "reinforce_plus_plus_baseline")
_UNSUPPORTED = {
    "group_rm": "a group's size follows from its rewards",
    "partial_rollout": "all of a batch's rounds must use one policy",
    "dynamic_sampling_filter_path": "the strategy chooses the prompts that go on",
    "log_passrate": "it assumes equal groups",
    "custom_convert_samples_to_train_data_path": "it would bypass the groups' own baselines",
}


def generate_rollout(
    args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False
) -> Any:
    """Evaluation is slime's own."""
    allocator = Allocator(getattr(args, "vigor", None), args.n_samples_per_prompt)
    allocator.require_supported("slime", args.rollout_batch_size, _faults(args))
    require_version("slime", "0.3")
    from slime.rollout import sglang_rollout
    from slime.rollout.base_types import RolloutFnTrainOutput
    from slime.utils.async_utils import run
    from slime.utils.misc import load_function

    if evaluation:
        return sglang_rollout.generate_rollout(args, rollout_id, data_source, evaluation=True)
    prompts = [copies[0] for copies in data_source.get_samples(args.rollout_batch_size)]
    allocated = run(_allocate(allocator, args, rollout_id, prompts))
    if args.rollout_sample_filter_path:
        load_function(args.rollout_sample_filter_path)(args, allocated.groups)
    if args.rollout_all_samples_process_path:
        process = load_function(args.rollout_all_samples_process_path)
        process(args, allocated.groups, data_source.get_samples)
    return RolloutFnTrainOutput(samples=allocated.groups, metrics=allocated.metrics)


def group_advantages(args: Namespace, samples: list[Any]) -> tuple[list[float], list[float]]:
    """The rewards and slime's advantages, over the true groups. slime itself cuts equal rows."""
    rewards = [sample.get_reward_value(args) for sample in samples]
    if args.advantage_estimator not in _CENTRED or not args.rewards_normalization:
        return rewards, rewards
    is_scaled = args.advantage_estimator in _SCALED and args.grpo_std_normalization
    advantage = Grpo(ddof=1) if is_scaled else DrGrpo()
    groups: defaultdict[int, list[float]] = defaultdict(list)
    for sample, reward in zip(samples, rewards, strict=True):
        groups[sample.group_index].append(reward)
    scores = {index: iter(advantage.scores(group)) for index, group in groups.items()}
    return rewards, [next(scores[sample.group_index]) for sample in samples]


async def _allocate(
    allocator: Allocator, args: Namespace, step: int, prompts: list[Any]
) -> Allocated[Any]:
    from slime.rollout.sglang_rollout import GenerateState, generate_and_rm

    async def roll_out(prompt: int, number: int) -> RolledOut[Any]:
        sample = copy.deepcopy(prompts[prompt])
        # Unique over the run and after a resume, since slime checkpoints the group's index.
        sample.index = sample.group_index * MAX_ROLLOUTS_PER_BATCH + number
        sample.session_id = str(uuid.uuid4())
        sampling = dict(GenerateState(args).sampling_params)
        if getattr(args, "sglang_enable_deterministic_inference", False):
            sampling["sampling_seed"] = args.rollout_seed + number
        sample = await generate_and_rm(args, sample, sampling)
        reward = _reward_of(sample, args)
        return sample, reward, sample.reward if isinstance(sample.reward, dict) else {}

    return await allocator.run(step, len(prompts), roll_out)


def _reward_of(sample: Any, args: Namespace) -> float:
    if isinstance(sample, list):
        raise VigorError("the slime adapter needs one Sample from a generate function, not a list")
    if sample.reward is None:
        raise VigorError(f"a rollout has no reward; its status is {sample.status.value}")
    return float(sample.get_reward_value(args))


def _faults(args: Namespace) -> Iterator[str]:
    if args.custom_reward_post_process_path != _ADVANTAGES_PATH:
        yield (
            f"--custom-reward-post-process-path must be {_ADVANTAGES_PATH}, since slime's own "
            "baselines would mix prompts"
        )
    for name, reason in _UNSUPPORTED.items():
        if getattr(args, name, None):
            yield f"--{name.replace('_', '-')} must be unset, since {reason}"
    if args.over_sampling_batch_size > args.rollout_batch_size:
        yield "--over-sampling-batch-size must be unset, since every prompt is trained on"
