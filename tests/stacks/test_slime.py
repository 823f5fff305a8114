"""slime's own data source, generation over HTTP, math reward and conversion to training data run
here. Its engine and the `sglang` and `wandb` imports are stand-ins. It is not on PyPI.
"""

import argparse
import importlib
import json
import os
import re
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from tests.support.docs import examples
from tests.support.simulated_engine import ANSWER, SimulatedEngine
from tests.support.stacks import RATES, ROWS, assert_own_baselines, by_group, pasted
from vigor_proto import VigorError

CHECKOUT = os.environ.get("VIGOR_TEST_SLIME")
pytestmark = pytest.mark.skipif(
    not CHECKOUT, reason="slime is not on PyPI; set VIGOR_TEST_SLIME to a checkout of THUDM/slime"
)
ABSENT = [
    *(f"sglang{name}" for name in ("", ".srt", ".srt.constants", ".srt.server_args", ".srt.utils")),
    *("sglang_router", "sglang_router.launch_router", "wandb"),
]


class Router(SimulatedEngine):
    """slime sends no request id, and a seed only for deterministic inference."""

    async def _generate(self, request, body):
        body["sampling_params"].setdefault("sampling_seed", self.counts["/generate"])
        return await super()._generate(request, body | {"rid": uuid.uuid4().hex})


@pytest.fixture(scope="module")
def slime(tmp_path_factory):
    """The checkout, as if installed."""
    version = re.search(r'version="(.+)"', Path(CHECKOUT, "setup.py").read_text())[1]
    record = tmp_path_factory.mktemp("slime") / f"slime-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: slime\nVersion: {version}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT)
        patch.syspath_prepend(record.parent)
        importlib.import_module("slime.rollout.sglang_rollout")
        for name in ABSENT:
            patch.setitem(sys.modules, name, mock.MagicMock())
        for name in ("ray.rollout", "utils.arguments"):
            importlib.import_module(f"slime.{name}")
        yield sys.modules["slime"]


@pytest.fixture(scope="module")
def engine():
    with Router("sglang", pass_rate=lambda _: 0.5).in_thread() as engine:
        yield engine


@pytest.fixture
def start(slime, engine, tiny_model, tmp_path):
    """slime's rollout manager, from its own flags and the manual's lines, with no Ray actor."""
    data = tmp_path / "data.jsonl"
    rows = [{"input": f"Question {place}", "label": ANSWER} for place in range(3 * len(RATES))]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def start(*flags, **values):
        parser = slime.utils.arguments.get_slime_extra_args_provider()(argparse.ArgumentParser())
        own = f"""--hf-checkpoint {tiny_model} --prompt-data {data} --label-key label
            --rm-type math --rollout-batch-size {len(RATES)} --n-samples-per-prompt 8
            --global-batch-size 32 --rollout-max-response-len 999 --save {tmp_path}
            --eval-prompt-data held-out {data} --n-samples-per-eval-prompt 3"""
        args = parser.parse_args([*own.split(), *pasted("train.py"), *flags])
        # What Megatron's and SGLang's parsers, and slime's checks, would add.
        vars(args).update(
            sglang_router_ip=engine.host,
            sglang_router_port=engine.port,
            sglang_server_concurrency=64,
            sglang_dp_size=1,
            rollout_num_engines=1,
            over_sampling_batch_size=args.rollout_batch_size,
            load_debug_rollout_data=None,
            load=tmp_path,
            eval_datasets=slime.utils.arguments._resolve_eval_datasets(args),
            **values,
        )
        slime.utils.http_utils.init_http_client(args)
        load = slime.utils.misc.load_function
        manager = object.__new__(slime.ray.rollout.RolloutManager.__ray_actor_class__)
        vars(manager).update(
            args=args,
            data_source=load(args.data_source_path)(args),
            generate_rollout=load(args.rollout_function_path),
            custom_reward_post_process_func=load(args.custom_reward_post_process_path),
            custom_convert_samples_to_train_data_func=None,
        )
        return manager

    return start


def test_a_step_has_ragged_groups_with_their_own_baselines(start, slime):
    manager = start()
    samples, metrics = manager._get_rollout_data(0)
    data = manager._convert_samples_to_train_data(samples)
    prompts = [sample.prompt for sample in samples]
    assert data["raw_reward"] == [s.response.endswith(f"{{{ANSWER}}}") for s in samples]
    assert_own_baselines(prompts, data["raw_reward"], data["rewards"])
    assert sorted(map(len, by_group(prompts, samples).values())) == [2, 2, 2, 2, 6, 6, 14, 30]
    assert list(map(len, data["rollout_log_probs"])) == data["response_lengths"]
    assert metrics["vigor/largest_group"] == 30

    ranks = {"dp_size": 2, "cp_size": 1, "vpp_size": 1, "microbatch_group_size_per_vp_stage": 1}
    partitions, *_, step_sizes = slime.utils.dp_schedule.build_dp_schedule(
        manager.args,
        ranks,
        [len(tokens) for tokens in data["tokens"]],
        global_batch_size=32,
        rollout_indices=data["rollout_ids"],
    )
    assert step_sizes == [32, 32]
    assert sorted(row for partition in partitions for row in partition) == list(range(ROWS))

    manager.custom_reward_post_process_func = None
    _, slimes_own = manager._post_process_rewards(samples)
    assert slimes_own != pytest.approx(data["rewards"], abs=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--disable-grpo-std-normalization"],
        ["--disable-rewards-normalization"],
        *(["--advantage-estimator", name] for name in ("gspo", "cispo", "ppo")),
        ["--advantage-estimator", "reinforce_plus_plus_baseline"],
    ],
)
def test_equal_groups_get_slimes_own_advantages(start, slime, flags):
    manager = start(*flags)
    samples = [
        slime.utils.types.Sample(group_index=row // 8, reward=row**2 % 7 / 3) for row in range(ROWS)
    ]
    _, ours = manager._post_process_rewards(samples)
    manager.custom_reward_post_process_func = None
    assert ours == pytest.approx(manager._post_process_rewards(samples)[1], abs=1e-5)


def test_a_resumed_step_repeats_itself(start):
    def step(manager, number):
        return [(s.index, s.tokens, s.reward) for s in manager._get_rollout_data(number)[0]]

    first = start(sglang_enable_deterministic_inference=True)
    before = step(first, 0)
    first.save(0)
    resumed = start(sglang_enable_deterministic_inference=True)
    resumed.load(0)
    after = step(first, 1)
    assert step(resumed, 1) == after
    assert len({index for index, *_ in before + after}) == 2 * ROWS
    assert len({tuple(tokens) for _, tokens, _ in after}) == ROWS


def test_options_and_hooks_apply(start, monkeypatch):
    def remove_first(args, groups):
        groups[0][0].remove_sample = True

    hooks = SimpleNamespace(remove_first=remove_first, see_all=mock.Mock())
    monkeypatch.setitem(sys.modules, "hooks", hooks)
    (options,) = examples("docs/integrations.md", "yaml")
    manager = start(
        "--rollout-sample-filter-path=hooks.remove_first",
        "--rollout-all-samples-process-path=hooks.see_all",
        **yaml.safe_load(options),
    )
    samples, _ = manager._get_rollout_data(0)
    assert [sample.remove_sample for sample in samples] == [True] + [False] * (ROWS - 1)
    assert min(map(len, hooks.see_all.call_args.args[1])) >= 4  # The first round of xrpo.


def test_evaluation_gives_every_prompt_the_same(start):
    manager = start()
    output = manager.generate_rollout(manager.args, 0, manager.data_source, evaluation=True)
    samples = output.data["held-out"]["samples"]
    assert set(map(len, by_group([s.prompt for s in samples], samples).values())) == {3}


def test_several_samples_from_one_rollout_are_refused(start, monkeypatch):
    async def fan_out(args, sample, sampling):
        return [sample, sample]

    monkeypatch.setitem(sys.modules, "hooks", SimpleNamespace(fan_out=fan_out))
    with pytest.raises(VigorError, match="not a list"):
        start("--custom-generate-function-path=hooks.fan_out")._get_rollout_data(0)
