"""The built-in engine as a real process, over HTTP."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engine_parts import save_adapter
from tests.support.processes import vigor_server, wait_until
from tests.support.tiny_models import save_tiny_model
from vigor_engine.engine import open_engine
from vigor_engine.settings import Settings
from vigor_proto import VigorError

PROMPT = [40, 41, 42, 43]
CONTEXT = 100_000
ENDLESS = {"prompt": PROMPT, "max_tokens": None, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    shape = {"tie_word_embeddings": True, "max_position_embeddings": CONTEXT}
    return [save_tiny_model(tmp_path_factory.mktemp("model"), seed=i, **shape) for i in (0, 1)]


@pytest.fixture(scope="module")
def server(models):
    with vigor_server("engine", "--model", models[0], "--max-queued", 200) as running:
        yield running


@pytest.fixture
def http(server, models):
    with httpx.Client(base_url=server.url, timeout=120, verify=False, trust_env=False) as client:
        yield client
        for route in ("/pause", "/wake_up", "/resume"):
            client.post(route).raise_for_status()
        reload(client, models[0]).raise_for_status()
        for adapter in client.get("/v1/models").json()["data"][1:]:
            unload_adapter(client, adapter["id"]).raise_for_status()


@pytest.fixture
def threads(http):
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)


def complete(http, **options):
    defaults = {"prompt": PROMPT, "max_tokens": 8, "seed": 1, "logprobs": 0, "ignore_eos": True}
    reply = http.post("/v1/completions", json=defaults | {"return_token_ids": True} | options)
    return reply.raise_for_status().json()["choices"]


def reload(http, path):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
    return http.post("/collective_rpc", json=body)


def load_adapter(http, name, folder, **options):
    body = {"lora_name": name, "lora_path": str(folder), **options}
    return http.post("/v1/load_lora_adapter", json=body)


def unload_adapter(http, name):
    return http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def metric(http, name):
    return float(re.search(rf"^vigor_engine_{name} (\S+)", http.get("/metrics").text, re.M)[1])


def own_logprobs(folder, tokens, temperature=1.0):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    return (logits[:-1] / temperature).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def assert_generates_as(http, folder, temperature=1.0, **options):
    (choice,) = complete(http, temperature=temperature, **options)
    expected = own_logprobs(folder, PROMPT + choice["token_ids"], temperature)[len(PROMPT) - 1 :]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_it_describes_its_model(http, models):
    (model,) = http.get("/v1/models").json()["data"]
    assert (model["owned_by"], model["root"]) == ("vigor", str(models[0]))
    assert (model["max_model_len"], model["vocab_size"]) == (CONTEXT, 259)
    assert http.get("/health").is_success
    assert http.get("/version").json()["version"]


def test_logprobs_are_at_the_sampling_temperature(http, models):
    assert_generates_as(http, models[0], temperature=0.6)


def test_prompt_logprobs_ignore_the_temperature(http, models):
    (choice,) = complete(http, prompt_logprobs=0, temperature=0.5)
    first, *entries = choice["prompt_logprobs"]
    scored = [
        entry[str(token)]["logprob"] for entry, token in zip(entries, PROMPT[1:], strict=True)
    ]
    assert first is None
    assert scored == pytest.approx(own_logprobs(models[0], PROMPT), abs=1e-4)


def test_completion_i_uses_seed_plus_i_whatever_else_runs(http, threads):
    together = [choice["token_ids"] for choice in complete(http, n=16, seed=100)]
    apart = threads.map(lambda i: complete(http, seed=100 + i)[0]["token_ids"], range(16))
    assert list(apart) == together
    assert len(set(map(tuple, together))) == 16
    assert complete(http, seed=None) != complete(http, seed=None)


def test_greedy_takes_the_likeliest_of_the_alternatives(http):
    logprobs = complete(http, temperature=0, logprobs=3)[0]["logprobs"]
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]
    assert max(map(len, logprobs["top_logprobs"])) == 3


def test_the_end_token_stays_in_the_ids_and_out_of_the_text(http):
    (choice,) = complete(http, ignore_eos=False, max_tokens=5000, skip_special_tokens=False)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
    assert choice["token_ids"].index(2) == len(choice["logprobs"]["token_logprobs"]) - 1
    assert "</s>" not in choice["text"]


def test_special_tokens_are_kept_in_the_text_on_request(http):
    kept, skipped = (
        complete(http, max_tokens=1000, skip_special_tokens=skip)[0] for skip in (False, True)
    )
    assert "<s>" in kept["text"] and "<s>" not in skipped["text"]
    assert http.post("/detokenize", json={"tokens": kept["token_ids"]}).json() == {
        "prompt": kept["text"]
    }


def test_stop_strings_and_tokens(http):
    (whole,) = complete(http, max_tokens=100)
    stop = re.search(r"[!-~]{2}", whole["text"][3:])[0]
    before = whole["text"].partition(stop)[0]
    (cut,) = complete(http, max_tokens=100, stop=["never said", stop])
    assert (cut["text"], cut["finish_reason"], cut["stop_reason"]) == (before, "stop", stop)
    (kept,) = complete(http, max_tokens=100, stop=stop, include_stop_str_in_output=True)
    assert kept["text"] == before + stop
    assert kept["token_ids"] == whole["token_ids"][: len(kept["token_ids"])]
    token = whole["token_ids"][5]
    (cut,) = complete(http, max_tokens=100, stop_token_ids=[token])
    assert cut["token_ids"] == whole["token_ids"][: whole["token_ids"].index(token) + 1]


def test_text_and_messages_are_tokenized_as_transformers_does(http, models):
    tokenizer = AutoTokenizer.from_pretrained(models[0])
    messages = [{"role": "user", "content": "Héllo {{ 1 + 1 }}"}]
    tokens = http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    rendered = "<s>user\nHéllo {{ 1 + 1 }}</s><s>assistant\n"
    assert tokens == tokenizer.encode(rendered)
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": rendered}
    assert complete(http, prompt="Hi")[0]["prompt_token_ids"] == tokenizer.encode("Hi")


def test_the_last_message_can_be_left_open(http):
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    text = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == "<s>user\nHi</s><s>assistant\nWell,"


HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/completions", {"prompt": []}, "empty"),
        ("/v1/completions", {"prompt": [259]}, "259 is out of the vocabulary"),
        ("/v1/completions", {"prompt": [-1]}, "-1 is out of the vocabulary"),
        ("/v1/completions", {"prompt": [5] * CONTEXT}, "no room"),
        ("/v1/completions", {"prompt": [5] * 3000, "prompt_logprobs": 0}, "at most 2048"),
        ("/v1/completions", {"prompt": [1.5]}, "prompt"),
        ("/v1/completions", {"prompt": [5], "temperature": -1}, "temperature"),
        ("/v1/completions", {"prompt": [5], "stop": [""]}, "stop"),
        ("/v1/completions", {"prompt": [5], "repetition_penalty": 1.2}, "not supported"),
        ("/v1/completions", {"prompt": [5], "n": 201}, "--max-queued"),
        ("/v1/completions", {"prompt": [5] * 90_000, "n": 200}, "n x the prompt"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/none"}, "no such folder"),
        ("/v1/load_lora_adapter", {"lora_name": "", "lora_path": "x"}, "lora_name"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
        ("/tokenize", {}, "one of prompt and messages"),
        ("/tokenize", {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "template"),
        ("/tokenize", {"messages": HI, "continue_final_message": True}, "add_generation_prompt"),
        ("/detokenize", {"tokens": [2**40]}, "out of the vocabulary"),
        ("/collective_rpc", {"method": "exec", "kwargs": {"weights_path": "x"}}, "method"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(http, route, body, cause):
    reply = http.post(route, json=body)
    assert reply.status_code in (400, 422)
    assert cause in reply.json()["detail"]


def test_work_stops_when_the_client_leaves(http, server):
    body = json.dumps(ENDLESS | {"n": 200})
    head = "POST /v1/completions HTTP/1.1\r\nHost: engine\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: metric(http, "completions") == 200, "the work to start")
        full = http.post("/v1/completions", json={"prompt": PROMPT})
        assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: metric(http, "completions") == 0, "the work to stop")
    assert len(complete(http, n=200)) == 200


def test_a_reload_changes_the_weights_and_forgets_cached_prompts(http, models):
    assert_generates_as(http, models[0])
    assert reload(http, models[1]).json() == {"results": [None]}
    assert_generates_as(http, models[1])
    http.post("/update_weight_version", json={"new_version": "7"})
    assert http.get("/weight_info").json() == {"weight_version": "7"}
    assert http.post("/reset_prefix_cache").json() == {"success": True}


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def drop_a_tensor(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


BAD_FOLDERS = {
    "missing": shutil.rmtree,
    "without weights": lambda folder: (folder / "model.safetensors").unlink(),
    "truncated": truncate,
    "a tensor short": drop_a_tensor,
    "wider": lambda folder: save_tiny_model(folder, intermediate_size=96, tie_word_embeddings=True),
    "deeper": lambda folder: save_tiny_model(folder, num_hidden_layers=3, tie_word_embeddings=True),
    "untied": lambda folder: save_tiny_model(folder, seed=1),
}


@pytest.mark.parametrize("spoil", BAD_FOLDERS.values(), ids=BAD_FOLDERS)
def test_a_bad_folder_leaves_the_weights_intact(http, models, tmp_path, spoil):
    folder = shutil.copytree(models[1], tmp_path / "bad")
    spoil(folder)
    reply = reload(http, folder)
    assert reply.status_code == 400
    assert str(folder) in reply.json()["detail"]
    assert_generates_as(http, models[0])


def test_weights_that_give_nan_fail_the_request_and_not_the_engine(http, models, tmp_path):
    tensors = load_file(models[0] / "model.safetensors")
    save_file({name: t * torch.nan for name, t in tensors.items()}, tmp_path / "model.safetensors")
    reload(http, tmp_path).raise_for_status()
    for options in ({}, {"temperature": 0}, {"top_p": 0.5}, {"prompt_logprobs": 0}):
        reply = http.post("/v1/completions", json={"prompt": PROMPT, **options})
        assert (reply.status_code, "not finite" in reply.text) == (500, True)
    reload(http, models[0]).raise_for_status()
    assert_generates_as(http, models[0])


@pytest.mark.parametrize(("stop", "restart"), [("/pause", "/resume"), ("/sleep", "/wake_up")])
def test_stopping_aborts_what_runs_and_holds_what_arrives(http, threads, models, stop, restart):
    running = threads.submit(complete, http, **ENDLESS)
    wait_until(lambda: metric(http, "completions"), "the work to start")
    http.post(stop).raise_for_status()
    assert running.result(120)[0]["finish_reason"] == "abort"
    held = threads.submit(assert_generates_as, http, models[1])
    assert http.get("/is_paused").json() == {"is_paused": stop == "/pause"}
    assert http.get("/is_sleeping").json() == {"is_sleeping": stop == "/sleep"}
    reload(http, models[1]).raise_for_status()
    http.post(restart).raise_for_status()
    held.result(120)


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_a_pause_can_let_running_requests_finish(http, threads, mode):
    expected = complete(http, max_tokens=200)
    generated = metric(http, "generated_tokens_total")
    running = threads.submit(complete, http, max_tokens=200)
    wait_until(lambda: metric(http, "generated_tokens_total") > generated, "the work to start")
    http.post("/pause", params={"mode": mode}).raise_for_status()
    assert mode == "keep" or metric(http, "completions") == 0
    http.post("/resume").raise_for_status()
    assert running.result(120)[0]["token_ids"] == expected[0]["token_ids"]


@pytest.fixture(scope="module")
def adapters(models, tmp_path_factory):
    """Two adapters' folders, each with a folder of the same policy merged in float32."""
    pairs = []
    for seed in (0, 1):
        folder = tmp_path_factory.mktemp("adapter")
        merged = save_adapter(models[0], folder / "adapter", seed).merge_and_unload()
        merged.save_pretrained(folder / "merged")
        pairs.append((folder / "adapter", folder / "merged"))
    return pairs


def test_a_request_chooses_its_adapter_by_name(http, models, adapters):
    (adapter, merged), _ = adapters
    assert load_adapter(http, "one", adapter).text.startswith("Success")
    base, listed = http.get("/v1/models").json()["data"]
    assert (listed["id"], listed["root"], listed["parent"]) == ("one", str(adapter), base["id"])
    assert_generates_as(http, models[0], model=base["id"])
    assert_generates_as(http, merged, model="one")
    assert_generates_as(http, models[0])
    (choice,) = complete(http, model="one", prompt_logprobs=0)
    scored = [next(iter(entry.values()))["logprob"] for entry in choice["prompt_logprobs"][1:]]
    assert scored == pytest.approx(own_logprobs(merged, PROMPT), abs=1e-4)
    assert load_adapter(http, "one", adapter).status_code == 400
    assert load_adapter(http, base["id"], adapter).status_code == 400
    assert unload_adapter(http, "one").is_success
    assert unload_adapter(http, "one").status_code == 404
    assert http.post("/v1/completions", json={"prompt": PROMPT, "model": "one"}).status_code == 404


def test_a_replaced_adapter_finishes_its_requests_and_serves_no_others(http, threads, adapters):
    (old, _), (new, merged) = adapters
    load_adapter(http, "a", old).raise_for_status()
    expected = complete(http, model="a", max_tokens=300)
    generated = metric(http, "generated_tokens_total")
    running = threads.submit(complete, http, model="a", max_tokens=300)
    wait_until(lambda: metric(http, "generated_tokens_total") > generated, "the work to start")
    http.post("/pause?mode=keep").raise_for_status()
    held = threads.submit(assert_generates_as, http, merged, model="a")
    load_adapter(http, "a", new, load_inplace=True).raise_for_status()
    assert load_adapter(http, "a", merged, load_inplace=True).status_code == 400
    http.post("/resume").raise_for_status()
    held.result(120)
    assert running.result(120)[0]["token_ids"] == expected[0]["token_ids"]


def test_sleep_level_2_serves_nothing_until_the_weights_are_reloaded(http, models, adapters):
    (adapter, merged), _ = adapters
    load_adapter(http, "a", adapter).raise_for_status()
    assert http.post("/sleep?level=2").json() == {"status": "sleeping", "level": 2}
    assert http.post("/wake_up").json()["status"] == "awake"
    reply = http.post("/v1/completions", json={"prompt": PROMPT})
    assert (reply.status_code, "reload_weights" in reply.text) == (503, True)
    assert http.get("/health").is_success
    http.post("/sleep?level=2").raise_for_status()
    assert http.post("/wake_up?tags=weights").json() == {"status": "sleeping", "tags": ["weights"]}
    reload(http, models[0]).raise_for_status()
    assert http.post("/wake_up?tags=kv_cache").json()["status"] == "awake"
    assert_generates_as(http, models[0])
    assert_generates_as(http, merged, model="a")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


async def test_a_models_own_code_runs_only_if_trusted(tmp_path, models):
    folder = shutil.copytree(models[0], tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(VigorError, match="pass --trust-remote-code"):
        async with open_engine(Settings(model=str(folder))):
            pass
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    flags = ["--model", folder, "--trust-remote-code"]
    with (
        vigor_server("engine", *flags, env={"HF_MODULES_CACHE": str(tmp_path)}) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
    ):
        assert_generates_as(http, models[0])
        reload(http, models[1]).raise_for_status()
        assert_generates_as(http, models[1])


async def test_a_model_that_cannot_be_loaded_is_one_message(tmp_path):
    with pytest.raises(VigorError, match=rf"^cannot load the model {tmp_path}: [^\n]+$"):
        async with open_engine(Settings(model=str(tmp_path))):
            pass
