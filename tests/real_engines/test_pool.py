"""One allocator over one real vLLM and one real SGLang."""

import contextlib
import copy
import re
import secrets
import shutil
import time

import httpx
import peft
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.episodes import agents_service, assert_trainer_scores_as_engines_did
from tests.support.processes import wait_until
from tests.support.real_engines import Training, counted
from tests.support.spans import assert_true_to_its_versions
from tests.support.tiny_models import save_tiny_model
from vigor_client import AllocatorError
from vigor_proto import Canary
from vigor_trainer.learner.lora import adapter_of
from vigor_trainer.publish import Publisher
from vigor_trainer.publish.groups import EngineProcessGroup

END_TOKEN = 2


@torch.no_grad()
def own_logprobs(model, tokens, temperature=1.0):
    logits = model(torch.tensor([tokens])).logits[0, :-1] / temperature
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def canary_of(model):
    tokens = list(range(40, 60))
    return Canary(token_ids=tokens, logprobs=own_logprobs(model, tokens), tolerance=1e-3)


def ready(client):
    return {engine.kind for engine in client.engines() if engine.state == "ready"}


def batch(rollouts=4, **sampling):
    task = {"type": "custom", "name": "noise"}
    return {
        "seed": 0,
        "prompts": [{"id": f"p{i}", "text": f"Prompt {i}:", "task": task} for i in range(8)],
        "strategy": {"name": "uniform", "rollouts": rollouts},
        "sampling": {"max_tokens": 8, **sampling},
    }


@contextlib.contextmanager
def each_generates(engines):
    def totals():
        return [counted(server, "generation_tokens_total") for server in engines]

    before = totals()
    yield
    assert all(new > old for new, old in zip(totals(), before, strict=True))


def assert_pool_generates_as(client, engines, model):
    with each_generates(engines.values()):
        groups = client.run(batch(temperature=0.6)).groups
    for group in groups:
        for rollout in group.rollouts:
            expected = own_logprobs(model, group.prompt_token_ids + rollout.token_ids, 0.6)
            assert rollout.logprobs == pytest.approx(expected[-len(rollout.token_ids) :], abs=1e-3)


@pytest.fixture
def loaded(models):
    return [AutoModelForCausalLM.from_pretrained(folder) for folder in models]


@pytest.fixture
def run(client, models, loaded):
    """A new run, whose version 0 is the first model, on both engines."""
    wait_until(lambda: all(engine.workers for engine in client.engines()), "both engines")
    name = secrets.token_hex(4)
    client.set_policy(
        {"version": 0, "run": name, "path": str(models[0]), "canary": canary_of(loaded[0])}
    )
    assert ready(client) == {"vllm", "sglang"}, client.engines()
    return name


def test_both_are_detected_and_tokenize_as_transformers_does(client, run, models):
    assert {(e.context_length, e.workers) for e in client.engines()} == {(1024, 1)}
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    request = batch(rollouts=1)
    for prompt in request["prompts"]:
        prompt["messages"] = [{"role": "user", "content": prompt.pop("text")}]
    for prompt, group in zip(request["prompts"], client.run(request).groups, strict=True):
        chat = tokenizer.apply_chat_template(prompt["messages"], add_generation_prompt=True)
        assert group.prompt_token_ids == chat["input_ids"]


def test_rollouts_end_alike_on_both(client, engines, run):
    with each_generates(engines.values()):
        groups = client.run(batch(16, max_tokens=40, stop=["e"], stop_token_ids=[100])).groups
    endings = set()
    for rollout in (rollout for group in groups for rollout in group.rollouts):
        *body, last = rollout.token_ids
        ending = last if last in (END_TOKEN, 100) else "e" if rollout.text.endswith("e") else None
        assert rollout.finish_reason == ("stop" if ending else "length"), rollout
        assert ending or len(rollout.token_ids) == 40
        assert not {END_TOKEN, 100} & set(body)
        assert "e" not in rollout.text[:-1]
        assert "</s>" not in rollout.text
        endings.add(ending)
    assert len(endings) >= 3


def test_prompts_at_the_limits_never_harm_an_engine(client, run):
    request = batch(rollouts=2, max_tokens=64)
    tokens = [[5, 259], [5] * 1024, *([10 + i] * 1015 for i in range(6))]
    for prompt, token_ids in zip(request["prompts"], tokens, strict=True):
        prompt.update(text=None, token_ids=token_ids)
    outcomes = [group.outcome for group in client.run(request).groups]
    assert outcomes == ["error"] * 2 + ["kept"] * 6
    assert ready(client) == {"vllm", "sglang"}


def test_cancelling_frees_both(client, engines, run):
    # Greedy decoding of a random model falls into a loop, and so runs to the limit.
    submitted = client.submit(batch(rollouts=4, max_tokens=1000, temperature=0))
    wait_until(lambda: all(engine.running for engine in client.engines()), "both to have work")
    before = sum(counted(server, "generation_tokens_total") for server in engines.values())
    client.cancel(submitted.id)
    # A pause waits for whatever vLLM still runs, and aborted tokens count on both.
    client.set_policy({"version": 1, "run": run})
    after = sum(counted(server, "generation_tokens_total") for server in engines.values())
    assert after - before < 4000


def test_a_bad_path_or_canary_costs_no_engine(client, engines, run, models, loaded, tmp_path):
    with pytest.raises(AllocatorError, match="missing"):
        client.set_policy({"version": 1, "run": run, "path": str(tmp_path / "missing")})
    wrong = {"path": str(models[1]), "canary": canary_of(loaded[0])}
    with pytest.raises(AllocatorError, match="failed the canary"):
        client.set_policy({"version": 1, "run": run, **wrong})
    assert client.policy().version == 0
    assert_pool_generates_as(client, engines, loaded[0])


def test_wrong_shapes_reach_neither(client, engines, run, models, loaded, tmp_path):
    wider = save_tiny_model(tmp_path / "wider", intermediate_size=96)
    with pytest.raises(AllocatorError, match="intermediate_size is 96, not 128"):
        client.set_policy({"version": 1, "run": run, "path": str(wider)})
    shutil.copy(models[0] / "config.json", wider)
    with pytest.raises(AllocatorError, match=r"down_proj.weight has the shape \[64, 96\]"):
        client.set_policy({"version": 1, "run": run, "path": str(wider)})
    assert_pool_generates_as(client, engines, loaded[0])


def test_vllm_alone_recovers_from_a_bad_path(client, engines, run, loaded, tmp_path):
    """It drops its parameters before it looks at the path, and would die at the next request."""
    client.remove_engine(next(e.id for e in client.engines() if e.kind == "sglang"))
    try:
        with pytest.raises(AllocatorError, match="no engine took version 1"):
            client.set_policy({"version": 1, "run": run, "path": str(tmp_path / "missing")})
        assert_pool_generates_as(client, {"vllm": engines["vllm"]}, loaded[0])
    finally:
        client.add_engine(engines["sglang"].url)


def test_a_version_that_the_caller_only_declares_is_served(client, engines, run, loaded):
    client.set_policy({"version": 1, "run": run, "canary": canary_of(loaded[0])})
    assert_pool_generates_as(client, engines, loaded[0])


def test_vllm_states_its_settings_where_the_allocator_looks(engines):
    info = httpx.get(f"{engines['vllm'].url}/server_info?config_format=json", timeout=120).json()
    model, parallel = (info["vllm_config"][part] for part in ("model_config", "parallel_config"))
    assert model["logprobs_mode"] == "processed_logprobs"
    assert parallel["tensor_parallel_size"] == parallel["pipeline_parallel_size"] == 1
    assert isinstance(info["vllm_env"]["VLLM_MAX_STOP_STRINGS"], int)
    assert re.search(r"^torch==\d", info["system_env"]["pip_packages"], re.MULTILINE)


def test_sglang_takes_a_broadcast_while_vllm_takes_the_folder(
    client, engines, run, models, loaded, tmp_path, monkeypatch
):
    monkeypatch.setattr("vigor_trainer.publish.broadcast.BUCKET_BYTES", 100_000)
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    options = {"run": run, "folder": tmp_path, "transport": "broadcast"}
    reloads = engines["sglang"].log().count("/update_weights_from_disk")
    groups = []
    # The second publisher is a trainer that was started again.
    for versions in ([1, 2], [3]):
        with contextlib.closing(Publisher(client, loaded[0], tokenizer, **options)) as publisher:
            for version in versions:
                model = loaded[version % 2]
                policy = publisher.publish(model.state_dict().items(), version, canary_of(model))
                groups += [engine.group for engine in policy.engines if engine.kind == "sglang"]
                assert_pool_generates_as(client, engines, model)
    assert groups[0] == groups[1] != groups[2]
    assert engines["sglang"].log().count("/update_weights_from_disk") == reloads


def test_sglang_takes_a_broadcast_after_one_that_failed_halfway(
    client, engines, run, models, loaded, tmp_path, monkeypatch
):
    monkeypatch.setattr("vigor_trainer.publish.broadcast.BUCKET_BYTES", 100_000)
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    options = {"run": run, "folder": tmp_path, "transport": "broadcast"}
    send = EngineProcessGroup.send

    def send_half(group, tensors):
        send(group, tensors[: len(tensors) // 2])
        group.close()

    with contextlib.closing(Publisher(client, loaded[0], tokenizer, **options)) as publisher:
        with monkeypatch.context() as patch:
            patch.setattr(EngineProcessGroup, "send", send_half)
            policy = publisher.publish(loaded[0].state_dict().items(), 1, canary_of(loaded[0]))
        assert "Failed to receive" in next(e.reason for e in policy.engines if e.kind == "sglang")
        policy = publisher.publish(loaded[1].state_dict().items(), 2, canary_of(loaded[1]))
    assert [(engine.state, engine.reason) for engine in policy.engines] == [("ready", None)] * 2
    assert_pool_generates_as(client, engines, loaded[1])


def test_both_sleep_and_wake_with_their_weights(client, engines, run, loaded):
    client.sleep_engines()
    assert {engine.state for engine in client.engines()} == {"asleep"}
    client.wake_engines()
    assert_pool_generates_as(client, engines, loaded[0])


def adapted(model, seed, **settings):
    torch.manual_seed(seed)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.inject_adapter_in_model(peft.LoraConfig(**settings), copy.deepcopy(model))


def push_adapter(publisher, model, version):
    adapter = adapter_of(model, lambda tensor: tensor.detach())
    return publisher.stage_adapter(adapter, version, canary_of(model))()


def loaded_adapters(server):
    return httpx.get(f"{server.url}/v1/models", timeout=60).json()["data"][1:]


def test_both_serve_each_adapter_on_the_right_base(client, engines, run, models, loaded, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    publisher = Publisher(client, loaded[1], tokenizer, run=run, folder=tmp_path)
    publisher.publish(loaded[1].state_dict().items(), 1, canary_of(loaded[1]))
    # What SGLang would crash on or read wrongly, if it were sent as PEFT saves it.
    odd = {"target_modules": ["v_proj", "up_proj"], "use_rslora": True}
    odd |= {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"v_proj": 3}}
    # First on the weights that they were started with, then on a base of the trainer's.
    for version, base, settings in ((2, 0, {}), (3, 0, odd), (4, 1, {})):
        model = adapted(loaded[base], version, **settings)
        publisher = Publisher(client, model, tokenizer, run=run, folder=tmp_path)
        if base:
            publisher.stage_base(loaded[base].state_dict().items(), version)
        push_adapter(publisher, model, version)
        assert_pool_generates_as(client, engines, model)
        assert [len(loaded_adapters(server)) for server in engines.values()] == [1, 1]

    too_wide = adapted(loaded[0], 5, r=32)
    with pytest.raises(AllocatorError, match="--max-lora-rank"):
        push_adapter(Publisher(client, too_wide, tokenizer, run=run, folder=tmp_path), too_wide, 5)
    client.sleep_engines()
    client.wake_engines()
    assert_pool_generates_as(client, engines, model)

    # SGLang unloads an adapter only once it has counted all its requests as ended.
    submitted = client.submit(batch(rollouts=4, max_tokens=1000, temperature=0))
    wait_until(lambda: all(engine.running for engine in client.engines()), "both to have work")
    client.cancel(submitted.id)
    client.set_policy({"version": 6, "run": run, "path": str(models[0])})
    assert_pool_generates_as(client, engines, loaded[0])
    assert not any(map(loaded_adapters, engines.values()))


@pytest.mark.parametrize("transport", ["folder", "adapter"])
def test_each_span_of_an_interrupted_rollout_has_its_versions_logprobs(
    client, allocator, run, models, loaded, tmp_path, transport
):
    tokenizer, held = AutoTokenizer.from_pretrained(models[0]), {0: loaded[0]}

    def push(version):
        if transport == "adapter":
            held[version] = model = adapted(loaded[0], version)
            push_adapter(
                Publisher(client, model, tokenizer, run=run, folder=tmp_path), model, version
            )
        else:
            held[version] = model = loaded[version % 2]
            update = {"path": str(models[version % 2]), "canary": canary_of(model)}
            client.set_policy({"version": version, "run": run, **update})

    def failures():
        lines = httpx.get(f"{allocator.url}/metrics", timeout=60).text.splitlines()
        return [line for line in lines if line.startswith("vigor_allocator_engine_failures_total")]

    before = failures()
    request = batch(max_tokens=160, temperature=0.8, stop=["e", "ab"])
    request |= {"id": f"cut-{run}", "pin_policy": False}
    client.submit(request)
    wait_until(lambda: all(engine.running for engine in client.engines()), "both to have work")
    for version in range(1, 9):
        push(version)
        time.sleep(0.5)
    groups = client.run(request).groups
    gap = max(
        assert_true_to_its_versions(r, g.prompt_token_ids, held.get, tokenizer, request["sampling"])
        for g in groups
        for r in g.rollouts
    )
    spans = [len(rollout.spans) for group in groups for rollout in group.rollouts]
    print(f"{sum(spans)} spans in {len(spans)} rollouts; the largest gap is {gap:.2g}")
    assert max(spans) >= 3 and ready(client) == {"vllm", "sglang"}
    assert failures() == before and "cannot interrupt" not in allocator.log()


def test_the_trainer_scores_episodes_as_both_sampled_them(client, allocator, engines, run, models):
    with agents_service(models[0], allocator.url), each_generates(engines.values()):
        gap = assert_trainer_scores_as_engines_did(client, models[0], tolerance=1e-3)
    print(f"over episodes with forks, the largest logprob gap was {gap:.1e}")


def test_lora_training_matches_both(client, allocator, engines, run, models, tmp_path):
    client.end_run()  # A trainer does not displace a live run.
    sections = {"allocator": {"url": allocator.url}, "trainer": {"lora": {"rank": 8}}}
    with each_generates(engines.values()), Training(tmp_path, models[1], 4, **sections) as training:
        wait_until(training.has_ended, "the run", timeout=300)
    assert training.process.returncode == 0, training.output()
    assert ready(client) == {"vllm", "sglang"}
    print(f"with LoRA, the largest logprob gap was {training.assert_logprobs_matched():.1e}")


def test_training_outlasts_the_death_and_return_of_an_engine(
    client, allocator, engines, run, models, tmp_path
):
    vllm, sglang = engines.values()
    client.end_run()
    with Training(tmp_path, models[0], steps=10**6, allocator={"url": allocator.url}) as training:
        with each_generates([vllm, sglang]):
            training.go_on_for(3)
        wait_until(lambda: client.engines()[0].running or client.engines()[1].running, "a batch")
        vllm.kill()
        with each_generates([sglang]):
            training.go_on_for(3)
        # The trainer stands still meanwhile, only to leave the cores to the starting server.
        with suspended(training.process):
            vllm.start()
        wait_until(lambda: "vllm" in ready(client), "vLLM to be let in again")
        with each_generates([vllm, sglang]):
            training.go_on_for(3)
    gap = training.assert_logprobs_matched()
    print(f"{len(training.steps())} steps; the largest logprob gap was {gap:.1e}")


def test_a_broadcast_to_an_engine_that_has_just_died_is_sent_again_without_it(
    client, engines, run, models, loaded, tmp_path
):
    """Late, since it leaves SGLang dead."""
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    options = {"run": run, "folder": tmp_path, "transport": "broadcast"}
    with contextlib.closing(Publisher(client, loaded[0], tokenizer, **options)) as publisher:
        publisher.publish(loaded[0].state_dict().items(), 1, canary_of(loaded[0]))
        announce = publisher.stage(loaded[1].state_dict().items(), 2, canary_of(loaded[1]))
        engines["sglang"].kill()
        assert announce().version == 2
    assert_pool_generates_as(client, {"vllm": engines["vllm"]}, loaded[1])


def test_vllm_stays_out_after_wrong_shapes_that_could_not_be_checked(client, engines, tmp_path):
    """Last, since it leaves vLLM out. The allocator cannot read shapes from a pickle."""
    engines["sglang"].kill()
    wider = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, hidden_size=128))
    (folder := tmp_path / "pickled").mkdir()
    torch.save(wider.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(AllocatorError, match=r"422.*until it is restarted"):
        client.set_policy({"version": 0, "run": "pickled", "path": str(folder)})
    label = httpx.get(f"{engines['vllm'].url}/weight_info", timeout=120).json()["weight_version"]
    assert (label, ready(client)) == ("restart-needed", set())


@contextlib.contextmanager
def suspended(process):
    children = psutil.Process(process.pid).children()
    for child in children:
        child.suspend()
    try:
        yield
    finally:
        for child in children:
            child.resume()
