"""An engine with no model behind it, in vLLM's or SGLang's dialect, for timing and faults.

    async with SimulatedEngine() as engine: ...                  # on the test's own loop
    with SimulatedEngine().in_thread() as engine: ...            # in a synchronous test
    with simulated_engine_process(**REAL_TIMING) as server: ...  # to be killed, paused or timed

A process reports its counts at `GET /sim/stats`, and takes `{"faults": [...]}` at
`POST /sim/faults`. `simulated_weights.py` has its loads, and how they fail.
"""

import asyncio
import collections
import contextlib
import json
import random
import sys
import threading

import msgspec
from aiohttp import web

from tests.support import simulated_model as model
from tests.support.processes import Server, free_port
from tests.support.simulated_model import ANSWER, VOCAB_SIZE, pass_rate, prompt_logprobs
from tests.support.simulated_weights import Crash, SimulatedWeights, error

__all__ = ["ANSWER", "REAL_TIMING", "TASK", "SimulatedEngine", "pass_rate", "prompt_logprobs"]

TASK = {"type": "math", "answer": ANSWER}
REAL_TIMING = {"step_ms": 8, "step_ms_per_sequence": 0.04, "sigma": 0.8}
LAUNCH_WEIGHTS = "/models/sim"
_VLLM_STOP_STRINGS = 4
_LOAD_ROUTES = ("/collective_rpc", "/update_weights_from_disk", "/load_lora_adapter")


class SimulatedEngine(SimulatedWeights):
    """Each entry of `faults` spoils one generation: an HTTP status, or one of `abort`, `hang`,
    `reset`, `garbage`, `null_logprob`, `nan_logprob` and `short_logprobs`.

    Without `seeds_by_weights`, a seed gives the same tokens whatever the weights.
    """

    def __init__(
        self,
        dialect="vllm",
        *,
        median_tokens=12,
        sigma=0.8,
        step_ms=0,
        step_ms_per_sequence=0,
        prefill_ms_per_token=0,
        load_s=0,
        honours_seeds=True,
        seeds_by_weights=True,
        pass_rate=pass_rate,
        name="sim",
        weights=LAUNCH_WEIGHTS,
        context_length=32_768,
        api_key=None,
        host="127.0.0.1",
        port=0,
        keeps_requests=True,
    ):
        self.dialect, self.name, self.context_length = dialect, name, context_length
        self.honours_seeds, self.api_key, self.host, self.port = honours_seeds, api_key, host, port
        self.load_s, self._seeds_by_weights = load_s, seeds_by_weights
        self.faults = collections.deque()
        self.broken_routes = {}
        """A status for each path that should fail, or `hang` until it is removed."""
        self.withheld_routes = set()
        """These do their work, and answer only once they are removed."""
        self.logprobs_mode = "processed_logprobs"
        self.server_info = {"device": "cuda", "enable_memory_saver": True}
        self.is_warming_up = False
        self.requests = collections.deque(maxlen=None if keeps_requests else 0)
        """Each generation's body, with the `weights` that served it."""
        self.calls = collections.deque(maxlen=10_000)
        """The path and body of each control call."""
        self.counts = collections.Counter()
        self.running = self.most_running = 0
        self.gate = asyncio.Event()
        """Clear it to hold every generation open."""
        self.gate.set()
        self.tokens_while_held = 5
        """What a generation has to show if it is aborted at the gate."""
        self.launch_weights, self._pass_rate = weights, pass_rate
        self._lengths = (median_tokens, sigma)
        self._decoder = model.Decoder(step_ms, step_ms_per_sequence, prefill_ms_per_token)
        self._aborts = {}
        """For each running request's id, a future that aborts it."""
        self._unpaused = asyncio.Event()
        self.relaunch()

    def relaunch(self):
        """A restart so quick that no connection notices."""
        self._reset_weights()
        self._unpaused.set()

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def stats(self):
        return {
            **self.counts,
            "running": self.running,
            "most_running": self.most_running,
            "tokens": round(self._decoder.tokens),
            "weights": self.weights,
            "label": self.label,
        }

    async def start(self):
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._listener = await asyncio.get_running_loop().create_server(
            self._server, self.host, self.port, backlog=4096
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def stop(self):
        """Drops every connection, as a crash does. `start` brings it back as it was."""
        self._listener.close()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)

    __aenter__ = start

    async def __aexit__(self, *_):
        await self.stop()

    @contextlib.contextmanager
    def in_thread(self):
        """`self.loop.call_soon_threadsafe(engine.gate.set)` reaches it from the test."""
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        thread.start()
        try:
            yield asyncio.run_coroutine_threadsafe(self.start(), self.loop).result(60)
            asyncio.run_coroutine_threadsafe(self.stop(), self.loop).result(60)
        finally:
            self.loop.call_soon_threadsafe(self.loop.stop)
            thread.join(60)
            self.loop.close()

    async def _handle(self, request):
        path, raw = request.path, await request.read()
        body = msgspec.json.decode(raw) if raw else {}
        self.counts[path] += 1
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return error(401, "Unauthorized")
        while self.broken_routes.get(path) == "hang":
            await asyncio.sleep(0.02)
        if status := self.broken_routes.get(path):
            return error(status, "broken route")
        if path == ("/generate" if self.dialect == "sglang" else "/v1/completions"):
            return await self._generate(request, body)
        routes = self._sglang_routes() if self.dialect == "sglang" else self._vllm_routes()
        if (route := (self._common_routes() | routes).get(path)) is None:
            return error(404, "Not Found")
        if request.method == "POST" and path != "/detokenize":
            self.calls.append((path, body))
        if self.load_s and path.endswith(_LOAD_ROUTES) and "missing" not in str(body):
            await asyncio.sleep(self.load_s)
        try:
            reply = route(body | dict(request.query))
        except Crash:
            self.counts["crashes"] += 1
            self.relaunch()
            await self.stop()
            return web.Response()
        while path in self.withheld_routes:
            await asyncio.sleep(0.02)
        return reply if isinstance(reply, web.Response) else web.json_response(reply or {})

    def _common_routes(self):
        root = self._served_name if self.dialect == "sglang" else self.launch_weights
        card = {"id": self._served_name, "owned_by": self.dialect, "root": root}
        card["max_model_len"] = self.context_length
        return {
            "/v1/models": lambda _: {"data": [card, *({"id": name} for name in self.loras)]},
            "/tokenize": self._tokenize,
            "/update_weight_version": lambda body: setattr(self, "label", body["new_version"]),
            "/sim/stats": lambda _: self.stats(),
            "/sim/faults": lambda body: self.faults.extend(body["faults"]),
        }

    def _vllm_routes(self):
        config = {"model_config": {"logprobs_mode": self.logprobs_mode}}
        config["parallel_config"] = {"tensor_parallel_size": self.shards}
        return self._vllm_weight_routes() | {
            "/detokenize": lambda body: {"prompt": model.detokenize(body["tokens"])},
            "/weight_info": lambda _: {"weight_version": self.label},
            "/server_info": lambda _: {
                "vllm_config": config,
                "vllm_env": {"VLLM_MAX_STOP_STRINGS": _VLLM_STOP_STRINGS},
                "system_env": {"pip_packages": "numpy==2.3.5\nnvidia-nccl-cu13==2.29.7"},
            },
            "/get_world_size": lambda _: {"world_size": self.shards},
            "/abort_requests": lambda body: self._abort(*body["request_ids"]),
            "/is_paused": lambda _: {"is_paused": not self._unpaused.is_set()},
            "/pause": lambda _: self._unpaused.clear(),
            "/resume": lambda _: self._unpaused.set(),
            "/reset_prefix_cache": lambda _: self._cache.clear() or {"success": True},
        }

    def _sglang_routes(self):
        is_ready = self._unpaused.is_set() and not self.is_warming_up
        return self._sglang_weight_routes() | {
            "/ping": lambda _: web.Response(status=503 if self.is_warming_up else 200),
            "/model_info": lambda _: {
                "weight_version": self.label,
                "model_path": self.weights,
                "tokenizer_path": self.launch_weights,
            },
            "/detokenize": lambda body: {"text": model.detokenize(body["tokens"])},
            "/server_info": lambda _: self.server_info,
            "/ready": lambda _: web.Response(status=200 if is_ready else 503),
            "/pause_generation": lambda _: self._unpaused.clear(),
            "/continue_generation": lambda _: self._unpaused.set(),
            "/flush_cache": lambda _: self._cache.clear() or web.Response(text="Cache flushed."),
            "/abort_request": lambda body: self._abort(body["rid"]),
        }

    def _tokenize(self, body):
        turns = (f"<{turn['role']}>{turn['content']}" for turn in body.get("messages", ()))
        return {"tokens": model.tokenize(body.get("prompt") or "".join(turns))}

    def _abort(self, *ids):
        for id in ids:
            if aborted := self._aborts.pop(id, None):
                aborted.set_result(None)

    async def _generate(self, request, body):
        prompt = body.get("prompt") or body["input_ids"]
        await self._unpaused.wait()
        if self.weights is None or self.is_asleep or max(prompt) >= VOCAB_SIZE:
            self.counts["fatal_requests"] += 1
            return error(500, "EngineCore encountered an issue")
        if (weights := self._weights_for(body)) is None:
            name = body.get("lora_path") or body["model"]
            return error(400 if self.dialect == "sglang" else 404, f"{name} was never loaded")
        if "prompt_logprobs" in body or "logprob_start_len" in body:
            return web.json_response(self._scores(weights, prompt))
        if self.dialect == "vllm" and body.get("temperature", 1) > 2:
            return error(400, "temperature must be in [0, 2]")
        if self.dialect == "vllm" and len(body.get("stop", ())) > _VLLM_STOP_STRINGS:
            return error(400, f"stop: List should have at most {_VLLM_STOP_STRINGS} items")
        fault = self.faults.popleft() if self.faults else None
        if isinstance(fault, int):
            return error(fault, f"injected {fault}")
        if self.dialect == "vllm":
            return await self._complete(request, body, prompt, fault)
        # SGLang goes on for a while after its client has left, unless it is told to abort.
        return await asyncio.shield(self._complete(request, body, prompt, fault))

    async def _complete(self, request, body, prompt, fault):
        label, weights = self.label, self._weights_for(body)
        completion, uncached = self._begin(body, prompt, weights)
        id = body.get("rid") or f"cmpl-{body.get('request_id')}-0"
        self._aborts[id] = aborted = asyncio.Future()
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            if fault == "hang" or not self.gate.is_set():
                await self._hold(asyncio.Event() if fault == "hang" else self.gate, aborted)
            decoded = self.tokens_while_held
            if not aborted.done():
                decoded = await self._decoder.decode(completion.length, uncached, aborted)
        finally:
            self.running -= 1
            self._aborts.pop(id, None)
        if aborted.done():
            completion.abort(decoded, has_unchecked_token=self.dialect == "sglang")
        self.counts["aborts" if aborted.done() else "generations"] += 1
        if fault == "reset" and request.transport:
            request.transport.abort()
        if fault == "abort" and not aborted.done():
            completion.abort(decoded)
        write = _sglang_reply if self.dialect == "sglang" else _vllm_reply
        reply = _spoil(write(completion, prompt, label), completion, fault)
        return web.Response(body=reply.encode(), content_type="application/json")

    def _begin(self, body, token_ids, weights):
        """What it will say, and how many tokens of its prompt are not in the cache."""
        prompt, earlier = model.split_prompt(token_ids)
        key, uncached = model.digest(prompt), len(earlier)
        if key not in self._cache:
            self._cache[key] = (weights, self._pass_rate(prompt))
            self.counts["prefills"] += 1
            uncached += len(prompt)
        self.counts["prefilled_tokens"] += uncached
        cached_weights, rate = self._cache[key]
        self.counts["stale_cache_hits"] += cached_weights != weights
        self.requests.append(body | {"weights": weights})
        params = body.get("sampling_params", body)
        seed = params.get("seed", params.get("sampling_seed"))
        seed = f"{seed} {key} {weights if self._seeds_by_weights else ''}"
        draw = random.Random(seed if self.honours_seeds else None)
        limit = params.get("max_tokens") or params["max_new_tokens"]
        return model.Completion(draw, *self._lengths, limit, rate, key, weights, earlier), uncached

    async def _hold(self, gate, aborted):
        opened = asyncio.create_task(gate.wait())
        try:
            await asyncio.wait([opened, aborted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            opened.cancel()

    def _scores(self, weights, prompt):
        places = list(zip(prompt[1:], prompt_logprobs(weights, prompt), strict=True))
        if self.dialect == "sglang":
            scores = [[None, prompt[0], None], *([value, token, None] for token, value in places)]
            return {"meta_info": {"input_token_logprobs": scores}}
        scores = [None, *({token: {"logprob": value}} for token, value in places)]
        return {"choices": [{"prompt_logprobs": scores}]}


def _vllm_reply(completion, prompt, _label):
    column = completion.column
    return (
        '{"id":"cmpl-954b1da8d02f3940","object":"text_completion","created":1,"model":"sim",'
        f'"choices":[{{"index":0,"text":{completion.text_json()},'
        f'"logprobs":{{"text_offset":[{column("offsets")}],'
        f'"token_logprobs":[{column("logprobs")}],"tokens":[{column("tokens")}],'
        f'"top_logprobs":[{column("top")}]}},"finish_reason":"{completion.finish_reason}",'
        f'"stop_reason":null,"token_ids":[{column("ids")}],"prompt_logprobs":null,'
        f'"prompt_token_ids":{msgspec.json.encode(prompt).decode()}}}],'
        f'"usage":{{"prompt_tokens":{len(prompt)},"completion_tokens":{completion.length}}}}}'
    )


def _sglang_reply(completion, prompt, label):
    column, label = completion.column, json.dumps(label)
    return (
        f'{{"text":{completion.text_json()},"output_ids":[{column("ids")}],"meta_info":{{'
        f'"finish_reason":{{"type":"{completion.finish_reason}"}},"prompt_tokens":{len(prompt)},'
        f'"weight_version":{label},"input_token_logprobs":[],'
        f'"output_token_logprobs":[{column("triples")}],"completion_tokens":{completion.length},'
        f'"weight_versions":[{{"version":{label},"start":0,"end":{completion.length}}}],'
        '"e2e_latency":1.1393593170000713,"request_received_ts":1798187413.4447672}}'
    )


def _spoil(reply, completion, fault):
    if fault == "garbage":
        return reply[: len(reply) // 2]
    if fault == "short_logprobs":
        for name in ("logprobs", "triples"):
            reply = reply.replace(f'logprobs":[{completion.column(name)}]', 'logprobs":[]')
    elif fault in ("null_logprob", "nan_logprob"):
        first = completion.column("logprobs").partition(",")[0]
        reply = reply.replace(first, "null" if fault == "null_logprob" else "NaN")
    return reply


def simulated_engine_process(dialect="vllm", port=None, **options):
    """A `Server`. It takes `SimulatedEngine`'s options, as far as JSON can carry them."""
    port = port or free_port()
    options = json.dumps({"dialect": dialect, "port": port, "keeps_requests": False, **options})
    return Server([sys.executable, "-m", __spec__.name, options], port, ready_path=None)


async def _serve(options):
    async with SimulatedEngine(**options):
        await asyncio.Future()


if __name__ == "__main__":
    import uvloop

    uvloop.run(_serve(json.loads(sys.argv[1])))
