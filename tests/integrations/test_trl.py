"""Real TRL against a real allocator, engine and verifier. Run as a module, this file is a rank."""

import importlib
import json
import shlex
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from statistics import fmean

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from tests.support.docs import examples
from tests.support.processes import vigor_server
from tests.support.ranks import run_ranks
from tests.support.training import PLUGIN
from vigor_cli.commands.serve import parse_settings
from vigor_client import Client
from vigor_core.advantages import Grpo
from vigor_integrations.trl import VigorGRPOTrainer
from vigor_proto import VigorError

PROMPTS = [f"{n} + {n}?" for n in range(8)]
# VIGOR on four prompts with a budget of 32.
SIZES = [2, 2, 6, 22]


@pytest.fixture(scope="module")
def allocator(tiny_model):
    with (
        vigor_server("engine", "--model", tiny_model) as engine,
        vigor_server("verifier", "--workers", 1, "--plugin", PLUGIN) as verifier,
        vigor_server("allocator", "--engine", engine.url, "--verifier", verifier.url) as server,
    ):
        yield server.url


def parity(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]


def size(completion_ids, number, log_extra, **_):
    log_extra("seen", [f"{n}:{ids[0]}" for n, ids in zip(number, completion_ids, strict=True)])
    return [
        None if n == 0 else float(ids[0] > 128)
        for n, ids in zip(number, completion_ids, strict=True)
    ]


class Recording(VigorGRPOTrainer):
    """Keeps the rows that reach TRL's loss, as (prompt, first token, advantage), for each step."""

    def _compute_loss(self, model, inputs):
        rows = zip(
            *(inputs[key] for key in ("prompt_ids", "completion_ids", "advantages", "tool_mask")),
            strict=True,
        )
        self.rows[self.state.global_step if self.model.training else "eval"] += [
            (self.processing_class.decode(prompt, skip_special_tokens=True), int(ids[0]), float(a))
            for prompt, ids, a, mask in rows
            if mask[0]
        ]
        return super()._compute_loss(model, inputs)


def build(model, allocator, folder, prompts=PROMPTS, config=None, **arguments):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 2,
        "learning_rate": 1e-2,
        "generation_batch_size": 32,
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 3,
        "temperature": 0.8,
        "pad_to_multiple_of": None,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    trainer = Recording(
        str(model),
        args=GRPOConfig(str(folder), **settings | (config or {})),
        train_dataset=Dataset.from_dict({"prompt": prompts, "number": range(len(prompts))}),
        allocator=allocator,
        **{"reward_funcs": parity} | arguments,
    )
    trainer.rows = defaultdict(list)
    return trainer


def group_sizes(rows, reward=lambda prompt, token: token % 2):
    """Also checks each row's advantage against its own group."""
    groups = defaultdict(list)
    for prompt, token, advantage in rows:
        groups[prompt].append((reward(prompt, token), advantage))
    for group in groups.values():
        rewards, advantages = zip(*group, strict=True)
        assert advantages == pytest.approx(Grpo().scores(rewards), abs=1e-5)
    assert any(advantage for _, _, advantage in rows)
    return sorted(map(len, groups.values()))


def weighted(prompt, token):
    return token % 2 + (0.5 * (token > 128) if prompt != PROMPTS[0] else 0)


def assert_engines_kept_up(history):
    steps = [line for line in history if "loss" in line]
    assert len(steps) == 2
    assert all(line["sampling/sampling_logp_difference/max"] < 1e-4 for line in steps)
    assert all(line["grad_norm"] > 0 for line in steps)


def assert_table_is_true(logs):
    tokens = [int(seen.split(":")[1]) for seen in logs["extra"]["seen"]]
    assert [PROMPTS[int(seen.split(":")[0])] for seen in logs["extra"]["seen"]] == list(
        logs["prompt"]
    )
    assert list(logs["rewards"]["parity"]) == [token % 2 for token in tokens]
    rows = list(zip(logs["prompt"], tokens, logs["advantages"], strict=True))
    assert group_sizes(rows, weighted) == SIZES


def test_one_function_may_say_what_is_correct(tiny_model, allocator, tmp_path):
    functions = {"reward_funcs": [parity, size], "advantage": {"name": "likelihood"}}
    with pytest.raises(VigorError, match="'odd'"):
        build(tiny_model, allocator, tmp_path, correct_func="odd", **functions)
    config = {"max_steps": 1}
    trainer = build(
        tiny_model, allocator, tmp_path, config=config, correct_func="parity", **functions
    )
    trainer.train()
    assert {(token % 2, advantage > 0) for _, token, advantage in trainer.rows[0]} == {
        (0, False),
        (1, True),
    }


def test_each_row_has_its_own_groups_advantage(tiny_model, allocator, tmp_path):
    config = {"reward_weights": [1, 0.5]}
    trainer = build(tiny_model, allocator, tmp_path, config=config, reward_funcs=[parity, size])
    trainer.train()
    assert [group_sizes(trainer.rows[step], weighted) for step in (0, 1)] == [SIZES, SIZES]
    assert_engines_kept_up(trainer.state.log_history)
    logs, last = trainer._logs, trainer.state.log_history[1]
    assert_table_is_true(logs)
    assert last["frac_reward_zero_std"] == fmean(
        not any(a for p, _, a in trainer.rows[1] if p == prompt) for prompt in logs["prompt"]
    )
    # With one process the table is in slot order, so a prompt's first round is its first two rows.
    starts = [list(logs["prompt"]).index(prompt) for prompt in set(logs["prompt"])]
    first_round = [logs["rewards"]["parity"][start + i] for start in starts for i in (0, 1)]
    assert last["rewards/parity/mean"] == fmean(first_round)
    assert last["vigor/largest_group"] == 22


def test_the_verifier_lora_chats_and_evaluation(tiny_model, allocator, tmp_path):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    trainer = build(
        tiny_model,
        allocator,
        tmp_path,
        chats,
        config={"beta": 0.1, "num_generations_eval": 4, "per_device_eval_batch_size": 12},
        reward_funcs=None,
        task=lambda row: {"type": "custom", "name": "starts_in_ascii"},
        peft_config=LoraConfig(target_modules="all-linear"),
    )

    def is_ascii(_, token):
        return float(trainer.processing_class.decode([token]).isascii())

    trainer.train()
    assert group_sizes(trainer.rows[0], is_ascii) == SIZES
    assert_engines_kept_up(trainer.state.log_history)
    metrics = trainer.evaluate(trainer.train_dataset)
    assert len(trainer.rows["eval"]) == 4 * len(PROMPTS)
    assert metrics["eval_vigor/largest_group"] == 4
    assert metrics["eval_sampling/sampling_logp_difference/max"] < 1e-4
    assert metrics["eval_rewards/verifier/mean"] == pytest.approx(metrics["eval_reward"])


def test_a_resumed_run_publishes_the_checkpoints_weights(tiny_model, allocator, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": "constant"}
    first = build(tiny_model, allocator, tmp_path, config=saving)
    first.train()
    resumed = build(tiny_model, allocator, tmp_path, config=saving)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_engines_kept_up(resumed.state.log_history)
    assert dict(resumed.rows).keys() == {1}
    assert sorted(resumed.rows[1]) == sorted(first.rows[1])


def test_chats_reach_reward_functions_as_messages(tiny_model, allocator, tmp_path):
    def reward(prompts, completions, completion_ids, **_):
        seen.extend(zip(prompts, completions, completion_ids, strict=True))
        return parity(completion_ids)

    seen, chats = [], [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    arguments = {"reward_funcs": reward, "strategy": {"name": "uniform"}}
    trainer = build(tiny_model, allocator, tmp_path, chats, {"max_steps": 1}, **arguments)
    trainer.train()
    assert len(seen) == 32
    for prompt, completion, ids in seen:
        text = trainer.processing_class.decode(ids, skip_special_tokens=True)
        assert prompt in chats
        assert completion == [{"role": "assistant", "content": text}]


def test_a_failed_prompt_is_left_out(tiny_model, allocator, tmp_path, caplog):
    def reward(completion_ids, number, **_):
        return [None if n == 1 else r for n, r in zip(number, parity(completion_ids), strict=True)]

    prompts = ["long" * 300, *PROMPTS[:3]]
    arguments = {"reward_funcs": reward, "strategy": {"name": "uniform"}}
    trainer = build(tiny_model, allocator, tmp_path, prompts, {"max_steps": 1}, **arguments)
    trainer.train()
    assert {prompt for prompt, _, _ in trainer.rows[0]} == set(PROMPTS[1:3])
    assert sum(group_sizes(trainer.rows[0])) < 32
    assert "2 prompts were left out" in caplog.text
    with pytest.raises(VigorError, match="every prompt of the batch failed"):
        build(tiny_model, allocator, tmp_path, ["long" * 300] * 4).train()


def test_it_holds_the_pool_only_while_it_trains(tiny_model, allocator, tmp_path):
    def displacing(completion_ids, **_):
        assert other.policy().run_status == "live"
        other.set_policy({"version": 0, "run": "other", "path": str(tiny_model)})
        return parity(completion_ids)

    with Client(allocator) as other:
        trainer = build(tiny_model, allocator, tmp_path, reward_funcs=displacing)
        with pytest.raises(VigorError, match="'other'"):
            trainer.train()
        other.begin_run("other")
        with pytest.raises(VigorError, match="'other' is alive"):
            trainer.train()


def test_a_load_that_is_slightly_off_fails_the_float32_canary(tiny_model, allocator, tmp_path):
    def train(**arguments):
        trainer = build(tiny_model, allocator, tmp_path, config={"max_steps": 1}, **arguments)
        logprobs = trainer._weights.logprobs
        trainer._weights.logprobs = lambda tokens: [x + 0.057 for x in logprobs(tokens)]
        trainer.train()

    with pytest.raises(VigorError, match="failed the canary"):
        train()
    train(canary_tolerance=0.1)


def test_a_strategy_without_a_budget_is_refused(tiny_model, allocator, tmp_path):
    with pytest.raises(VigorError, match="budget"):
        build(tiny_model, allocator, tmp_path, strategy={"name": "dapo"}).train()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"config": {"top_k": 5, "min_p": 0.1}}, "top_k must be 0.*min_p must be None"),
        ({"config": {"repetition_penalty": 1.1}}, "repetition_penalty must be 1.0"),
        ({"config": {"generation_kwargs": {"num_beams": 1}}}, "generation_kwargs must"),
        ({"config": {"top_p": 0.9}}, "top_p below 1"),
        ({"config": {"use_vllm": True}}, "use_vllm must be False"),
        ({"config": {"scale_rewards": "batch"}}, "scale_rewards must"),
        ({"config": {"multi_objective_aggregation": "normalize_then_sum"}}, "one summed reward"),
        ({"strategy": {"budget": 8}}, "no budget"),
        ({"advantage": {"name": "rl_zvp"}}, "rl_zvp needs"),
        ({"rollout_func": print}, "rollout_func"),
        ({"peft_config": LoraConfig(use_dora=True)}, "plain LoRA"),
        ({"peft_config": LoraConfig(target_modules=["embed_tokens"])}, "plain LoRA"),
        ({"task": dict}, "exactly one of"),
        ({"reward_funcs": None}, "exactly one of"),
    ],
)
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_settings_that_would_go_wrong_are_refused(tiny_model, tmp_path, arguments, cause):
    with pytest.raises(VigorError, match=cause):
        build(tiny_model, "http://127.0.0.1:1", tmp_path, **arguments)


def test_another_version_of_trl_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "1.21.0")
    with pytest.raises(VigorError, match=r"supports trl 1\.20, and found 1\.21"):
        importlib.reload(sys.modules["vigor_integrations.trl"])


def test_the_manuals_commands():
    (script,) = examples("docs/integrations.md", "sh")
    commands = [shlex.split(line.removesuffix("&")) for line in script.splitlines()]
    engine, allocator = (parse_settings(words[2], words[3:]) for words in commands)
    assert allocator.engine == [f"http://127.0.0.1:{engine.port}"]


def test_the_manuals_example(tiny_model, allocator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = examples("docs/integrations.md", "python")
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
    exec(code.replace("http://127.0.0.1:8700", allocator), names := {})
    assert names["trainer"].state.global_step == 2


def act_as_a_rank(model, allocator, folder):
    config = {"reward_weights": [1, 0.5], "per_device_train_batch_size": 8}
    trainer = build(model, allocator, folder, config=config, reward_funcs=[parity, size])
    trainer.train()
    assert_engines_kept_up(trainer.state.log_history)
    assert_table_is_true(trainer._logs)
    Path(folder, f"{trainer.accelerator.process_index}.json").write_text(json.dumps(trainer.rows))
    with pytest.raises(VigorError, match="budget"):
        build(
            model,
            allocator,
            folder,
            config=config,
            strategy={"name": "dapo"},
            reward_funcs=[parity, size],
        ).train()


def test_two_processes(tiny_model, allocator, tmp_path):
    run_ranks(
        [sys.executable, "-m", "tests.integrations.test_trl", tiny_model, allocator, tmp_path], 2
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for step in ("0", "1"):
        assert len(first[step]) == len(second[step]) == 16
        assert group_sizes(first[step] + second[step], weighted) == SIZES


if __name__ == "__main__":
    act_as_a_rank(*sys.argv[1:])
