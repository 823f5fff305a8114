"""vLLM's routes, which the built-in engine also serves."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import msgspec

from vigor_allocator.pool.engines.api import EngineApi, explained_lora_refusal
from vigor_allocator.pool.engines.faults import EngineFault, LoadFailed, NeedsRestart
from vigor_allocator.pool.engines.http import decode, if_served
from vigor_allocator.pool.engines.loaded import RECEIVING_LABEL, LoadedWeights
from vigor_allocator.pool.engines.sampling import (
    GenerationRequest,
    Logprob,
    Piece,
    TokenId,
    checked_piece,
    full_sampling,
)
from vigor_proto.policy import BroadcastGroup, TensorSpec

_LORA_FLAGS = (
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, --enable-mixed-moe-lora-format and a "
    "--max-lora-rank of at least the adapter's"
)
# vLLM refuses a temperature above these, and silently raises one below.
_TEMPERATURES = (0.01, 2)
# Of the failures to load a folder, only these come before the first tensor is read.
_NO_FOLDER_SIGNS = ("repo id", "repository not found", "cannot find")
_WORKER_ERRORS = (400, 422, 500)


class _Logprobs(msgspec.Struct, gc=False):
    token_logprobs: list[Logprob]


class _CompletionChoice(msgspec.Struct, gc=False):
    text: str
    token_ids: list[TokenId]
    logprobs: _Logprobs
    finish_reason: str | None
    stop_reason: str | int | None = None


class _CompletionReply(msgspec.Struct, gc=False):
    choices: Annotated[list[_CompletionChoice], msgspec.Meta(min_length=1)]


class _PromptLogprob(msgspec.Struct):
    logprob: float


class _ScoredChoice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _PromptLogprob] | None]


class _ScoreReply(msgspec.Struct):
    choices: tuple[_ScoredChoice]


class _DetokenizedPrompt(msgspec.Struct):
    prompt: str


class _WeightInfo(msgspec.Struct):
    weight_version: str | int


class _Paused(msgspec.Struct):
    is_paused: bool = False


class _Flushed(msgspec.Struct):
    success: bool = True


def _update_info(bucket: list[TensorSpec]) -> dict[str, object]:
    tensors = {
        "names": [tensor.name for tensor in bucket],
        "dtype_names": [tensor.dtype for tensor in bucket],
        "shapes": [tensor.shape for tensor in bucket],
    }
    return {"update_info": tensors}


class VllmApi(EngineApi):
    replies_name_label = False
    prefill_adds_generation_prompt = False
    can_discard_weights = True
    may_sleep_or_wake_twice = True
    _has_flushed = False

    async def generate(
        self, request: GenerationRequest, seed: int, weights: LoadedWeights, request_id: str
    ) -> Piece:
        if problem := self._why_cannot_sample(request):
            raise EngineFault("refused", problem)
        # vLLM aborts a request whose socket closes, so cancelling needs no call.
        body = full_sampling(request)
        body.update(
            model=weights.lora or self.info.model,
            prompt=request.token_ids.in_body(),
            max_tokens=request.max_tokens,
            seed=seed,
            request_id=request_id,  # For aborting. An X-Request-Id header would replace it.
            include_stop_str_in_output=False,
            logprobs=0,
            return_token_ids=True,
        )
        try:
            reply = await self.endpoint.generate("/v1/completions", body)
        except EngineFault as fault:
            if weights.lora and fault.status == 404:
                raise EngineFault("stale", f"it has lost its adapter: {fault}") from None
            raise
        choice = decode(reply, _CompletionReply).choices[0]
        return checked_piece(
            request,
            choice.token_ids,
            choice.logprobs.token_logprobs,
            choice.text,
            choice.finish_reason,
            choice.stop_reason,
            weights.version,
        )

    def _why_cannot_sample(self, request: GenerationRequest) -> str | None:
        temperature, (lowest, highest) = request.temperature, _TEMPERATURES
        if self.info.has_raw_logprobs and temperature not in (0, 1):
            return (
                f"its logprobs would leave out the temperature of {temperature}; "
                "start it with --logprobs-mode processed_logprobs"
            )
        if self.info.kind == "vllm" and temperature and not lowest <= temperature <= highest:
            return f"vLLM samples at a temperature of 0 or {lowest} to {highest}, not {temperature}"
        stops, most = len(request.sampling.stop), self.info.most_stop_strings
        if most is not None and stops > most:
            return f"it takes {most} stop strings; start it with VLLM_MAX_STOP_STRINGS={stops}"
        return None

    async def abort(self, request_ids: list[str]) -> None:
        if request_ids:  # An empty list would abort every request.
            # Each of vLLM's API processes knows only its own requests. A command takes a new
            # connection, so repeating it reaches them all in time.
            body = {"request_ids": [f"cmpl-{id}-0" for id in request_ids]}
            await self.endpoint.command("/abort_requests", body)

    async def detokenize(self, token_ids: list[int]) -> str:
        reply = await self.endpoint.ask("/detokenize", {"tokens": token_ids})
        return decode(reply, _DetokenizedPrompt).prompt

    async def score(self, token_ids: list[int], lora: str | None) -> list[float]:
        body = {
            "model": lora or self.info.model,
            "prompt": token_ids,
            "max_tokens": 1,
            "temperature": 0,
            "prompt_logprobs": 0,
        }
        reply = decode(await self.endpoint.command("/v1/completions", body), _ScoreReply)
        places = zip(token_ids[1:], reply.choices[0].prompt_logprobs[1:], strict=False)
        return [scores[token].logprob for token, scores in places if scores and token in scores]

    async def label(self) -> str | None:
        reply = await if_served(self.endpoint.ask("/weight_info"))
        return None if reply is None else str(decode(reply, _WeightInfo).weight_version)

    async def set_label(self, label: str) -> None:
        await self.endpoint.command("/update_weight_version", {"new_version": label})

    async def is_paused(self) -> bool:
        reply = await if_served(self.endpoint.ask("/is_paused"))
        return reply is not None and decode(reply, _Paused).is_paused

    async def pause(self) -> None:
        # This flushes the prefix cache too.
        self._has_flushed = await if_served(self.endpoint.command("/pause?mode=wait")) is not None

    async def resume(self) -> None:
        await if_served(self.endpoint.command("/resume"))

    async def flush_cache(self) -> None:
        reply = await if_served(self.endpoint.command("/reset_prefix_cache"))
        if reply and not decode(reply, _Flushed).success:
            raise EngineFault("error", "it did not flush its prefix cache")
        self._has_flushed |= reply is not None

    async def load(self, path: str, label: str) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        try:
            await self.endpoint.command("/collective_rpc", body)
        except EngineFault as fault:
            if fault.is_silence or fault.route != "/collective_rpc":
                raise
            # A reload that stops halfway leaves layers half filled. Later ones then fail, or put
            # those layers in new memory, where CUDA graphs and a tied head do not follow them.
            read_nothing = any(sign in fault.reply.lower() for sign in _NO_FOLDER_SIGNS)
            is_failure = self.info.kind == "vllm" and fault.status in _WORKER_ERRORS
            if is_failure and (self.info.is_sharded or not read_nothing):
                raise NeedsRestart(fault) from None
            # vLLM drops its parameters before it opens the folder, and dies at its next request.
            raise LoadFailed(fault, left_weights_intact=self.info.kind == "builtin") from None
        await self._require_flush()
        await self.set_label(label)

    async def load_lora(self, name: str, path: str) -> None:
        # "3D" is how PEFT saves the adapters of a mixture's experts. Other layers ignore it.
        body = {"lora_name": name, "lora_path": path, "is_3d_lora_weight": True}
        flags = _LORA_FLAGS if self.info.kind == "vllm" else None
        with self._in_all_workers(), explained_lora_refusal(flags):
            await self.endpoint.command("/v1/load_lora_adapter", body)

    async def unload_lora(self, name: str) -> None:
        await self.endpoint.command("/v1/unload_lora_adapter", {"lora_name": name})

    async def _require_flush(self) -> None:
        await self.flush_cache()
        if not self._has_flushed:
            raise EngineFault("refused", "it has neither /pause nor /reset_prefix_cache")

    async def join_group(self, group: BroadcastGroup, rank: int, world_size: int) -> None:
        init_info = {
            "master_address": group.address,
            "master_port": group.port,
            "rank_offset": rank,
            "world_size": world_size,
            "packed": False,
        }
        with self._in_all_workers():
            await self.endpoint.command("/init_weight_transfer_engine", {"init_info": init_info})

    async def leave_group(self, group: str) -> None:
        await self.endpoint.command("/shutdown_weight_transfer_engine")

    async def receive(self, group: str, buckets: list[list[TensorSpec]], label: str) -> None:
        await self.set_label(RECEIVING_LABEL)
        try:
            with self._in_all_workers():
                await self.endpoint.command("/start_weight_update")
                for bucket in buckets:
                    await self.endpoint.command("/update_weights", _update_info(bucket))
                await self.endpoint.command("/finish_weight_update", {"weight_version": label})
        except EngineFault as fault:
            if fault.status in _WORKER_ERRORS and not isinstance(fault, NeedsRestart):
                await self.close_update()
            raise
        await self._require_flush()

    async def close_update(self) -> None:
        # A failed bucket ends the update but leaves its layers half filled, and the next update
        # would count their tensors twice. Only a finish resets them, and that needs a start.
        if not self.info.is_sharded:
            with contextlib.suppress(EngineFault):
                await self.endpoint.command("/start_weight_update")
        try:
            await self.endpoint.command("/finish_weight_update", {})
        except EngineFault as fault:
            if fault.is_silence:
                raise
            raise NeedsRestart(fault) from None

    @contextlib.contextmanager
    def _in_all_workers(self) -> Iterator[None]:
        """vLLM 0.32 reports the first worker's failure, and leaves the others' replies queued.
        Every later call then reads the reply to an earlier one."""
        try:
            yield
        except EngineFault as fault:
            if self.info.is_sharded and fault.status in _WORKER_ERRORS:
                raise NeedsRestart(fault) from None
            raise

    async def sleep(self, keeps_weights: bool) -> None:
        await self.endpoint.command(f"/sleep?level={1 if keeps_weights else 2}")

    async def wake(self) -> None:
        await self.endpoint.command("/wake_up")
