"""Both APIs against exchanges captured from real servers, and the built-in engine beside them.

The captures are of vLLM 0.32.0 and SGLang 0.5.23 serving SmolLM2-135M-Instruct.
"""

import asyncio
import json

import pytest
from aiohttp import test_utils, web

from tests.support.pools import Replica, eventually, prompt
from tests.support.processes import ROOT, vigor_server
from vigor_allocator.pool.engines.detect import detect
from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.faults import EngineFault, LoadFailed, UnknownToken
from vigor_allocator.pool.engines.http import Connections
from vigor_allocator.pool.engines.loaded import LoadedWeights
from vigor_allocator.pool.engines.sampling import GenerationRequest
from vigor_allocator.pool.settings import PoolSettings
from vigor_proto.batches import Sampling
from vigor_proto.policy import BroadcastGroup, TensorSpec

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREETING = {"vllm": ["models", "weight_version"], "sglang": ["models", "model_info", "loads"]}
ROUTE = {"vllm": "/v1/completions", "sglang": "/generate"}


def capture(dialect, name):
    return json.loads((ROOT / f"tests/fixtures/engines/{dialect}/{name}.json").read_text())


def request(max_tokens=4, token_ids=(1, 2, 3), temperature=1.0):
    return GenerationRequest(EncodedTokens.of(list(token_ids)), max_tokens, temperature, Sampling())


def loaded(label="default"):
    return LoadedWeights("id", 0, label)


class Replay:
    def __init__(self, dialect):
        self.dialect, self.responses, self.received = dialect, {}, []
        self.play(*GREETING[dialect])

    def play(self, *names, at=None):
        """Answers these captures' routes with their responses, and returns their requests."""
        exchanges = [capture(self.dialect, name) for name in names]
        self.responses |= {at or each["request"]["path"]: each["response"] for each in exchanges}
        self.received.clear()
        return [each["request"] for each in exchanges]

    async def handle(self, request):
        body = json.loads(await request.read() or "null")
        self.received.append({"method": request.method, "path": request.path_qs, "body": body})
        response = self.responses.get(request.path_qs, {"status": 404, "body": ""})
        if response == "hang":
            await asyncio.Future()
        text = (
            response["body"] if isinstance(response["body"], str) else json.dumps(response["body"])
        )
        return web.Response(status=response["status"], text=text)


@pytest.fixture
async def connections():
    connections = Connections(PoolSettings(engine_health_timeout_s=120))
    async with connections.opened():
        yield connections


@pytest.fixture
async def replay(dialect, connections):
    replay = Replay(dialect)
    async with test_utils.RawTestServer(replay.handle) as server:
        replay.api = await detect(connections.to(f"http://127.0.0.1:{server.port}"))
        yield replay


async def test_kind_model_and_context_are_detected(replay, dialect):
    info = replay.api.info
    assert (info.kind, info.model, info.root) == (dialect, "m", "/models/v0")
    assert (info.context_length, info.workers, info.vocab_size) == (1024, 1, None)


async def test_the_sampled_tokens_and_logprobs_are_passed_on_exactly(replay, dialect):
    replay.play({"vllm": "completions_n2", "sglang": "generate_n1"}[dialect])
    sample = await replay.api.generate(request(), 1, loaded(), "id")
    assert (sample.text, sample.ending) == ("The capital of France", "length")
    assert list(sample.span.token_ids) == [504, 3575, 282, 4649]
    assert (
        sample.span.logprobs[0]
        == {"vllm": -0.18493621051311493, "sglang": -0.18494077026844025}[dialect]
    )


async def test_messages_are_tokenized_with_the_generation_prompt(replay):
    replay.play("tokenize_chat")
    token_ids = await replay.api.tokenize(messages=QUESTION, add_generation_prompt=True)
    assert len(token_ids) == 37 and token_ids[-4:] == [1, 520, 9531, 198]


async def test_a_canary_tells_two_versions_apart(replay, dialect):
    scores = []
    for name in ("prompt_logprobs", "prompt_logprobs_after_push"):
        replay.play(name, at=ROUTE[dialect])
        if dialect == "vllm":
            # Captured on vLLM's token route. `/v1/completions` has the same list in its choice.
            body = replay.responses[ROUTE[dialect]]["body"]
            body["choices"][0]["prompt_logprobs"] = body["prompt_logprobs"]
        scores.append(await replay.api.score([504, 3575, 282, 4649, 314, 7042, 30], None))
    assert [len(each) for each in scores] == [6, 6]
    assert [each[0] for each in scores] == pytest.approx([-10.72305, -13.42988], abs=1e-4)


async def test_a_push_makes_the_captured_calls(replay, dialect):
    steps = {
        "vllm": ["push_1_pause", "push_2_reload", "flush_cache", "push_3_version", "push_4_resume"],
        "sglang": ["push_1_pause", "push_2_reload", "push_3_resume"],
    }[dialect]
    expected = replay.play(*steps, "weight_version")
    await replay.api.pause()
    await replay.api.load("/models/v1", "1")
    await replay.api.resume()
    assert await replay.api.label() == "1"
    assert replay.received == expected
    replay.play("flush_cache")
    await replay.api.flush_cache()


async def test_a_bad_path_is_known_for_what_it_is(replay, dialect):
    replay.play("push_bad_path")
    with pytest.raises(LoadFailed) as raised:
        await replay.api.load("/models/missing", "9")
    assert raised.value.is_bad_path
    assert raised.value.left_weights_intact == (dialect == "sglang")


@pytest.mark.parametrize(
    ("dialect", "name", "cause", "message"),
    [
        ("vllm", "prompt_too_long", "invalid", "1024"),
        ("vllm", "token_out_of_vocabulary", "invalid", "400: Token id 60000 is out of vocabulary"),
        ("vllm", "generate_after_bad_path", "error", "500: EngineCore"),
        ("sglang", "prompt_too_long", "invalid", "1024"),
        ("sglang", "generate_across_push", "stale", "'2', '3'"),
    ],
)
async def test_what_is_not_a_rollout_is_a_fault(replay, dialect, name, cause, message):
    replay.play(name, at=ROUTE[dialect])
    label = "3" if name == "generate_across_push" else "default"
    with pytest.raises(EngineFault, match=message) as raised:
        await replay.api.generate(request(300), 1, loaded(label), "id")
    assert raised.value.cause == cause
    assert isinstance(raised.value, UnknownToken) == (name == "token_out_of_vocabulary")


@pytest.mark.parametrize("dialect", ["sglang"])
class TestSglang:
    async def test_the_end_of_sequence_token_is_kept(self, replay):
        replay.play("generate_eos_stop")
        sample = await replay.api.generate(request(64), 1, loaded(), "id")
        assert (sample.ending, sample.span.token_ids[7:].tolist()) == ("stop_token", [2])

    async def test_an_abort_keeps_all_but_the_token_that_may_have_been_eos(self, replay):
        replay.play("generate_aborted")
        piece = await replay.api.generate(request(300), 1, loaded(), "id")
        assert piece.span.token_ids.tolist() == [504, 3575, 282, 4649, 314, 7042, 30, 7042]
        assert (piece.ending, piece.span.logprobs[-1]) == ("abort", -1.6863692998886108)

    async def test_cancelling_aborts_that_very_request(self, replay):
        replay.play("abort")
        replay.responses["/generate"] = "hang"
        task = asyncio.create_task(replay.api.generate(request(), 1, loaded(), "id"))
        await eventually(lambda: replay.received)
        task.cancel()
        await eventually(lambda: len(replay.received) == 2)
        sent, abort = replay.received
        assert (abort["path"], abort["body"]) == ("/abort_request", {"rid": sent["body"]["rid"]})

    async def test_a_broadcast_makes_the_captured_calls(self, replay):
        expected = replay.play("group_1_init", "group_2_begin", "group_3_update", "group_4_end")
        group = BroadcastGroup(
            name="g", address="127.0.0.1", port=29600, backend="gloo", engines=["e"]
        )
        shapes = {"model.layers.9.self_attn.v_proj.weight": [192, 576], "model.norm.weight": [576]}
        bucket = [TensorSpec(name=k, dtype="float32", shape=v) for k, v in shapes.items()]
        await replay.api.join_group(group, 1, 2)
        await replay.api.receive("g", [bucket], "3")
        assert replay.received == expected

    async def test_a_server_that_a_reload_renamed_is_not_known_by_that_name(self, replay):
        replay.play("weight_version")
        replay.responses["/v1/models"]["body"]["data"][0] |= {"id": "/models/v1"}
        info = (await detect(replay.api.endpoint)).info
        assert (info.names, info.root) == ((), "/models/v0")


async def test_the_built_in_engine_keeps_the_same_contract(connections, tiny_model, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.tiny_models import save_tiny_model

    def reference(folder, token_ids, temperature=1.0):
        ids = torch.tensor([token_ids])
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, :-1] / temperature
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()

    pushed = save_tiny_model(tmp_path, seed=1)
    with vigor_server("engine", "--model", tiny_model) as server:
        api = await detect(connections.to(server.url))
        info = api.info
        assert (info.kind, info.context_length, info.vocab_size) == ("builtin", 1024, 259)
        assert (await api.label(), await api.is_paused()) == ("default", False)
        token_ids = await api.tokenize(messages=QUESTION, add_generation_prompt=True)
        before = await api.generate(request(8, token_ids), 1, loaded(), "id")
        assert before == await api.generate(request(8, token_ids), 1, loaded(), "id")
        for bad in ([259], [5] * 1025):
            with pytest.raises(EngineFault) as raised:
                await api.generate(request(token_ids=bad), 1, loaded(), "id")
            assert raised.value.cause == "invalid"

        await api.pause()
        assert await api.is_paused()
        with pytest.raises(EngineFault) as raised:
            await api.load("/models/missing", "1")
        assert raised.value.left_weights_intact
        await api.load(str(pushed), "1")
        await api.sleep(keeps_weights=True)
        await api.wake()
        await api.resume()
        assert await api.label() == "1"
        assert await api.score(token_ids, None) == pytest.approx(
            reference(pushed, token_ids), abs=1e-4
        )

        # The trainer's ratio is 1 only if both sides apply the temperature.
        sample = await api.generate(request(8, token_ids, temperature=0.6), 1, loaded("1"), "id")
        expected = reference(pushed, [*token_ids, *sample.span.token_ids], 0.6)[
            len(token_ids) - 1 :
        ]
        assert list(sample.span.logprobs) == pytest.approx(expected, abs=1e-4)

        await api.set_label("default")
        await assert_pushes_cut_its_rollouts(server, [pushed, tiny_model])


async def assert_pushes_cut_its_rollouts(server, folders):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.spans import assert_true_to_its_versions

    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    tokenizer = AutoTokenizer.from_pretrained(folders[0])
    sampling = {"max_tokens": 300, "temperature": 0.8, "stop": ["ab"]}
    async with Replica(server) as allocator:
        session = await allocator.open(pin_policy=False, sampling=sampling)
        prepared = await session.prepare(prompt(5, 6))
        running = asyncio.gather(*(session.start(prepared, seed) for seed in range(4)))
        for version in range(1, 20):
            if not (await asyncio.wait([running], timeout=0.02 * version))[0]:
                await allocator.put(version, str(folders[version % 2]))
        rollouts = await running
    for rollout in rollouts:
        assert_true_to_its_versions(rollout, [5, 6], lambda v: models[v % 2], tokenizer, sampling)
    assert max(len(rollout.spans) for rollout in rollouts) > 1
