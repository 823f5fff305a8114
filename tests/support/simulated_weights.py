"""The simulated engine's weights, and the ways in which vLLM 0.32 and SGLang 0.5 fail over them.

Weights are known by the path that they came from, and with an adapter as `BASE + ADAPTER`. A path
that contains `missing` does not exist. One that contains `misshapen` has a tensor of the wrong
shape, and a broadcast fails at a tensor named `lost`.
"""

from aiohttp import web


class Crash(Exception):
    """The server dies without an answer."""


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class SimulatedWeights:
    """The part of `SimulatedEngine` that loads, receives, sleeps and wakes."""

    garbles_loads = ignores_loads = forgets_asleep = False
    shards = 1
    """vLLM's tensor parallelism."""

    def _reset_weights(self):
        self.weights, self.label, self.is_asleep = self.launch_weights, "default", False
        self.loras = {}
        self.has_open_update = False
        self._served_name, self._cache = self.name, {}
        self._has_half_filled_layer = self._has_moved_layer = self._is_out_of_step = False

    def _vllm_weight_routes(self):
        in_workers = {
            "/collective_rpc": lambda body: self._reload(body["kwargs"]["weights_path"]),
            "/init_weight_transfer_engine": lambda _: None,
            "/shutdown_weight_transfer_engine": lambda _: self._require_session(False, 500),
            "/start_weight_update": lambda _: self._open_session(500),
            "/update_weights": self._receive_bucket_in_vllm,
            "/finish_weight_update": self._finish_update,
            "/v1/load_lora_adapter": self._load_lora,
        }
        return {path: self._in_workers(route) for path, route in in_workers.items()} | {
            "/v1/unload_lora_adapter": self._unload_lora,
            "/sleep": self._sleep,
            "/wake_up": self._wake,
        }

    def _sglang_weight_routes(self):
        return {
            "/update_weights_from_disk": self._load_from_disk,
            "/load_lora_adapter": self._load_lora,
            "/unload_lora_adapter": self._unload_lora,
            "/release_memory_occupation": self._sleep,
            "/resume_memory_occupation": self._wake,
            "/init_weights_update_group": self._join_group,
            "/destroy_weights_update_group": dict,
            "/begin_weight_update": lambda _: self._open_session(400),
            "/update_weights_from_distributed": self._receive_bucket_in_sglang,
            "/end_weight_update": lambda _: self._close_session(400),
        }

    def _in_workers(self, route):
        """After a failure, each call gets a reply that another worker gave to the one before."""

        def call(body):
            if self._is_out_of_step:
                return error(500, "Worker failed with the error of an earlier call")
            refusal = route(body)
            self._is_out_of_step = refusal is not None and self.shards > 1
            return refusal

        return call

    def _take(self, source):
        if not self.ignores_loads:
            is_wrong = self.garbles_loads or self._has_moved_layer or self._has_half_filled_layer
            self.weights = f"garbled {source}" if is_wrong else source

    def _reload(self, path):
        if "missing" in path:
            self.weights = None
            return _no_such_folder(500, path)
        if "misshapen" in path or self._has_half_filled_layer:
            # The next good load fails too, and those after it succeed with a layer left behind.
            self._has_moved_layer |= self._has_half_filled_layer
            self.weights, self._has_half_filled_layer = None, "misshapen" in path
            return error(500, "Call to collective_rpc method failed: ")
        return self._take(path)

    def _load_from_disk(self, body):
        if "missing" in (path := body["model_path"]):
            return _no_such_folder(400, path)
        if "misshapen" in path:
            raise Crash  # Its rollback reads the same folder again.
        self._take(path)
        self.label, self._served_name = body["weight_version"], self.weights
        return self._cache.clear()

    def _load_lora(self, body):
        if "missing" in body["lora_path"] or body["lora_name"] in self.loras:
            return error(400 if self.dialect == "sglang" else 404, "No adapter found")
        self.loras[body["lora_name"]] = body["lora_path"]
        return None

    def _unload_lora(self, body):
        del self.loras[body["lora_name"]]

    def _weights_for(self, body):
        """None if the request names an adapter that is not loaded."""
        name = body.get("lora_path") or body.get("model", "")
        if name in self.loras:
            return f"{self.weights} + {self.loras[name]}"
        return None if name.startswith("vigor-") else self.weights

    def _join_group(self, _):
        if self.server_info.get("dp_size", 1) > 1:
            return error(500, "data-parallel replicas are not supported")
        return None

    def _require_session(self, is_open, status):
        if self.has_open_update != is_open:
            return error(status, f"{'no' if is_open else 'a'} weight update is open")
        return None

    def _open_session(self, status):
        refusal = self._require_session(False, status)
        self.has_open_update = True
        return refusal

    def _close_session(self, status):
        refusal = self._require_session(True, status)
        self.has_open_update = False
        return refusal

    def _receive_bucket_in_vllm(self, body):
        if (refusal := self._require_session(True, 500)) is not None:
            return refusal
        if "lost" in body["update_info"]["names"]:
            self.weights, self.has_open_update, self._has_half_filled_layer = None, False, True
            return error(500, "NCCL error: remote process exited")
        return self._take("broadcast")

    def _finish_update(self, body):
        if (refusal := self._close_session(500)) is None:
            self.label, self._has_half_filled_layer = body.get("weight_version", self.label), False
        return refusal

    def _receive_bucket_in_sglang(self, body):
        if (refusal := self._require_session(True, 400)) is not None:
            return refusal
        if "lost" in body["names"]:
            self.weights = "half a broadcast"
            return error(400, "Failed to receive weights: connection closed by peer")
        self._take("broadcast")
        self.label = body.get("weight_version", self.label)
        return self._cache.clear()

    def _sleep(self, options):
        if self.is_asleep and self.dialect == "sglang":
            raise Crash
        self.is_asleep = True
        if options.get("level") == "2":
            self.weights = "discarded"

    def _wake(self, _):
        self.counts["needless_wakes"] += not self.is_asleep
        if not self.is_asleep and self.dialect == "sglang":
            raise Crash
        self.is_asleep = False
        if self.forgets_asleep:
            self.weights = "forgotten"


def _no_such_folder(status, path):
    return error(status, f"Repo id must be in the form 'namespace/repo_name': '{path}'")
