"""SkyRL's own gym generator and trainer run here, from `generate` to advantages and mini-batches.
Its engine client, its workers and the start of Ray are stand-ins.
"""

import asyncio
import sys
import typing
from types import SimpleNamespace
from unittest import mock

import pytest
import typing_extensions

from tests.support.stacks import (
    RATES,
    ROWS,
    Model,
    assert_own_baselines,
    by_group,
    pasted,
    question,
)
from tests.support.tiny_models import byte_tokenizer
from vigor_proto import VigorError

# SkyRL gives pydantic a TypedDict that it takes only from Python 3.12 on.
with mock.patch.object(typing, "TypedDict", typing_extensions.TypedDict):
    import skyrl_gym
    from skyrl.train.entrypoints import main_base
    from skyrl.train.generators.utils import prepare_generator_input
    from skyrl.train.trainer import RayPPOTrainer
    from skyrl_gym.envs.base_text_env import BaseTextEnv

    from vigor_integrations.skyrl import entrypoint

PROMPTS = [
    {"prompt": question(place, rate), "env_class": "yes", "env_extras": {}, "uid": str(place)}
    for place, rate in enumerate(RATES)
]


class SaysYes(BaseTextEnv):
    """Rewards the last turn."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.max_turns = extras["max_turns"]

    def step(self, action):
        self.turns += 1
        done = self.turns == self.max_turns
        again = [] if done else [{"role": "user", "content": "Again."}]
        reward = float(done and action == "yes")
        return {"observations": again, "reward": reward, "done": done, "metadata": {}}

    def get_metrics(self):
        return {"turns": self.turns}


skyrl_gym.register("yes", entry_point=SaysYes)


class EngineClient(Model):
    async def generate(self, request, model):
        answers = [await self.answer(ids) for ids in request["prompt_token_ids"]]
        return {
            "responses": [text for text, _ in answers],
            "response_ids": [ids for _, ids in answers],
            "stop_reasons": ["stop"] * len(answers),
            "response_logprobs": [[-0.5] * len(ids) for _, ids in answers],
        }

    async def finish_session(self, _):
        pass


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs SkyRL's own `main` with the manual's lines, up to a trainer that has no models."""
    trainers = []

    def set_up(experiment, cfg):
        tokenizer = byte_tokenizer()
        client = EngineClient(tokenizer)
        generator = experiment.get_generator(cfg, tokenizer, client)
        trainers.append(RayPPOTrainer(cfg, None, tokenizer, None, client, generator))
        trainers[-1].dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 1)

    def in_this_process(function):
        return SimpleNamespace(remote=function)

    monkeypatch.setattr(main_base.BasePPOExp, "__init__", set_up)
    monkeypatch.setattr(main_base.BasePPOExp, "run", lambda _: None)
    monkeypatch.setattr("skyrl.train.trainer.configure_ray_worker_logging", lambda: None)
    monkeypatch.setattr(entrypoint, "initialize_ray", lambda _: None)
    no_ray = SimpleNamespace(remote=lambda **_: in_this_process, get=lambda _: None)
    monkeypatch.setattr(entrypoint, "ray", no_ray)

    def start(*overrides):
        settings = [
            f"trainer.train_batch_size={len(RATES)}",
            "trainer.policy_mini_batch_size=4",
            "trainer.logger=console",
            "trainer.enable_ray_gpu_monitor=false",
            f"trainer.export_path={tmp_path}",
            "generator.n_samples_per_prompt=8",
            "generator.eval_n_samples_per_prompt=3",
            "generator.inference_engine.enable_ray_prometheus_stats=false",
        ]
        lines = pasted("skyrl.train.entrypoints.main_base")
        monkeypatch.setattr(sys, "argv", ["main_base", *settings, *lines, *overrides])
        main_base.main()
        return trainers[-1]

    return start


MODES = {
    "plain": ([], 1, 1),
    "batched": (["generator.batched=true"], 1, 1),
    "two turns": (["generator.max_turns=2"], 2, 1),
    "step-wise": (["generator.max_turns=2", "generator.step_wise_trajectories=true"], 2, 2),
}


@pytest.mark.parametrize(("overrides", "turns", "steps"), MODES.values(), ids=MODES)
def test_a_step_has_ragged_groups_with_their_own_baselines(start, overrides, turns, steps):
    trainer = start(*overrides)
    assert trainer.cfg.generator.step_wise_trajectories
    batch, _ = prepare_generator_input(PROMPTS, 8, {"logprobs": 0}, "yes", "train", 7)
    output = asyncio.run(trainer.generator.generate(batch))
    metrics = output["rollout_metrics"]
    uids = [trajectory.instance_id for trajectory in output["trajectory_ids"]]
    data = trainer.convert_to_training_input(*trainer.postprocess_generator_output(output, uids))
    data["values"] = None
    data = trainer.compute_advantages_and_returns(data)

    assert len(uids) == ROWS * steps
    prompts = [trainer.tokenizer.decode(ids) for ids in output["prompt_token_ids"]]
    assert all(f"Question {uid}," in prompt for uid, prompt in zip(uids, prompts, strict=True))
    last = slice(steps - 1, None, steps)
    rewards = data["rewards"].sum(1).tolist()[last]
    texts = [trainer.tokenizer.decode(ids) for ids in output["response_ids"][last]]
    assert rewards == [text.endswith("yes</s>") for text in texts]
    assert_own_baselines(uids[last], rewards, data["advantages"][:, -1].tolist()[last])
    assert sorted(map(len, by_group(uids[last], rewards).values())) == [2, 2, 2, 2, 6, 6, 14, 30]
    mini_batches = data.metadata["policy_mini_batch_boundaries"]
    assert [set(uids[a:b]) for a, b in mini_batches] == [set("0123"), set("4567")]
    assert (metrics["environment/turns"], metrics["vigor/largest_group"]) == (turns, 30)
    assert batch["prompts"][0] == question(0, RATES[0])


@pytest.mark.parametrize("overrides", [mode[0] for mode in MODES.values()], ids=MODES)
def test_evaluation_gives_every_prompt_the_same(start, overrides):
    trainer = start(*overrides)
    never, always = PROMPTS[0], PROMPTS[1]
    trainer.eval_dataloader = [[never, always], [always | {"uid": "8"}, always | {"uid": "9"}]]
    metrics = asyncio.run(trainer.eval())
    assert metrics["eval/all/avg_score"] == metrics["eval/all/pass_at_3"] == 0.75


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("trainer.fully_async.enabled=true", "fully_async must be off"),
        ("trainer.algorithm.dynamic_sampling.type=filter", "dynamic_sampling must be off"),
        ("trainer.algorithm.advantage_estimator=reinforce++", "must not be reinforce"),
        ("trainer.algorithm.loss_reduction=token_mean_legacy", "use token_mean"),
        ("vigor.strategy.rounds=0", "strategy.rounds"),
    ],
)
def test_settings_are_refused(start, override, cause):
    with pytest.raises(VigorError, match=cause):
        start(override)
