"""verl's own Ray workers, TransferQueue, agent loops, reward functions, replay buffer and advantage
step run here. Only its engine client is a stand-in.
"""

import copy
import tempfile
import uuid
from collections import Counter

import numpy as np
import pytest
import ray
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.experimental.reward_loop import RewardLoopManager
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils import tensordict_utils
from verl.utils.import_utils import load_class_from_fqn

from tests.support import verl_parts
from tests.support.stacks import RATES, ROWS, assert_own_baselines, pasted, question
from tests.support.tiny_models import byte_tokenizer
from vigor_integrations.verl import VigorAgentLoopManager
from vigor_proto import VigorError


@pytest.fixture(scope="module")
def config(tiny_model):
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data.train_batch_size": len(RATES),
        "actor_rollout_ref.model.path": tiny_model,
        "actor_rollout_ref.rollout.name": "vllm",
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.rollout.temperature": 0.5,
        "actor_rollout_ref.rollout.val_kwargs.n": 3,
        "actor_rollout_ref.rollout.agent.num_workers": 2,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": verl_parts.__file__,
        "reward.custom_reward_function.name": "says_yes",
        "transfer_queue.enable": True,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }
    overrides = [f"{name}={value}" for name, value in settings.items()]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides + pasted("verl.trainer.main_ppo"))
    OmegaConf.resolve(config)
    return config


@pytest.fixture(scope="module")
def trainer(config):
    """verl's trainer without its models, set up as its `TaskRunnerV1` does."""
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            "local",
            num_cpus=4,
            include_dashboard=False,
            object_store_memory=2**27,
            _temp_dir=folder,
            _system_config={"prestart_worker_first_driver": False},
        )
        try:
            tq.init(config.transfer_queue)
            trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
            trainer.global_steps, trainer.replay_buffer.poll_interval = 7, 0.1
            trainer.reward_loop_manager = RewardLoopManager(config)
            name = config.actor_rollout_ref.rollout.agent.agent_loop_manager_class
            trainer.agent_loop_manager = load_class_from_fqn(name).create(
                config=config,
                llm_client=verl_parts.EngineClient(byte_tokenizer()),
                teacher_client=None,
                reward_loop_worker_handles=trainer.get_reward_handles(),
            )
            yield trainer
        finally:
            ray.shutdown()


def rows(prompts, **columns):
    """As verl's data loader collates them."""
    same = {"data_source": "test", "reward_model": {"ground_truth": "yes"}, **columns}
    values = {name: [value] * len(prompts) for name, value in same.items()}
    values |= {"raw_prompt": prompts, "index": range(len(prompts))}
    return {name: np.fromiter(column, object) for name, column in values.items()}


def sampled(trainer, batch):
    """One step up to its advantages. Returns the keys, their tags, and what is stored."""
    trainer.train_dataloader_it = iter([batch])
    trainer.prepare_step()
    meta, _ = trainer.replay_buffer.sample(trainer.global_steps, "train", len(RATES))
    fields = tq.kv_batch_get(meta.keys, "train", select_fields=["rollout_log_probs"])
    tq.kv_batch_put(meta.keys, "train", fields.rename_key_("rollout_log_probs", "old_log_probs"))
    trainer._compute_advantage(meta, {})
    stored = tq.kv_batch_get(meta.keys, "train")
    tq.kv_clear(meta.keys, "train")
    assert not tq.kv_list().get("train")
    return meta, stored


def assert_right(stored):
    tokenizer = byte_tokenizer()
    prompts = [tokenizer.decode(ids) for ids in stored["prompts"]]
    assert all(
        raw[0]["content"] in text for raw, text in zip(stored["raw_prompt"], prompts, strict=True)
    )
    rewards = [scores.sum().item() for scores in stored["rm_scores"]]
    assert rewards == [tokenizer.decode(ids) == "yes</s>" for ids in stored["responses"]]
    assert_own_baselines(prompts, rewards, [row[0].item() for row in stored["advantages"]])
    return Counter(prompts)


def test_a_step_has_ragged_groups_with_their_own_baselines(trainer, capsys):
    meta, stored = sampled(trainer, rows([question(*each) for each in enumerate(RATES)]))
    assert sorted(assert_right(stored).values()) == [2, 2, 2, 2, 6, 6, 14, 30]
    assert {(tag["global_steps"], tag["min_global_steps"]) for tag in meta.tags} == {(7, 6)}
    assert {row[0].item() for row in stored["rollout_log_probs"]} == {-1.5}
    assert "vigor/largest_group:30" in capsys.readouterr().out


def test_a_failed_prompt_leaves_nothing_and_gives_up_its_budget(trainer):
    prompts = [question(place or "broken", 50) for place in range(len(RATES))]
    _, stored = sampled(trainer, rows(prompts))
    sizes = assert_right(stored)
    assert (len(sizes), sizes.total()) == (len(RATES) - 1, ROWS)
    assert not any("broken" in prompt for prompt in sizes)


def test_validation_keeps_its_own_group_size_and_sampling(trainer):
    uids = [str(uuid.uuid4()) for _ in RATES]
    columns = rows([question(*each) for each in enumerate(RATES)])
    batch = tensordict_utils.get_tensordict(columns | {"uid": np.array(uids, object)})
    tensordict_utils.assign_non_tensor(batch, global_steps=7, validate=True)
    pending = {"is_prompt": True, "status": "pending", "global_steps": 7}
    tq.kv_batch_put(uids, "val", tags=[pending] * len(uids))
    trainer.agent_loop_manager.generate_sequences(batch)
    meta, _ = trainer.replay_buffer.sample(7, "val", len(uids))
    stored = tq.kv_batch_get(meta.keys, "val")
    assert Counter(stored["uid"]) == dict.fromkeys(uids, 3)
    assert {row[0].item() for row in stored["rollout_log_probs"]} == {-1.0}


def test_a_column_that_fixes_a_prompts_rollouts_is_refused(trainer):
    batch = tensordict_utils.get_tensordict(rows([question(0, 50)], __rollout_n__=4))
    with pytest.raises(VigorError, match="no __rollout_n__"):
        trainer.agent_loop_manager.generate_sequences(batch)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("trainer.use_v1", False, "use_v1 must be True"),
        ("trainer.v1.trainer_mode", "colocate_async", "trainer_mode must be sync"),
        ("algorithm.filter_groups", {"enable": True}, "filter_groups.enable must be False"),
        ("trainer.v1.sampler.sync_refill_failed_groups", True, "groups must be False"),
        ("algorithm.adv_estimator", "remax", "remax"),
        ("vigor.strategy.rounds", 0, "strategy.rounds"),
    ],
)
def test_settings_are_refused(config, name, value, cause):
    changed = copy.deepcopy(config)
    OmegaConf.update(changed, name, value)
    with pytest.raises(VigorError, match=cause):
        VigorAgentLoopManager(config=changed, llm_client=None, reward_loop_worker_handles=[None])


def test_a_colocated_reward_model_is_refused(config):
    with pytest.raises(VigorError, match="enable_resource_pool"):
        VigorAgentLoopManager(config=config, llm_client=None, reward_loop_worker_handles=None)
