"""SGLang's routes."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from vigor_allocator.concurrency import in_chunks, task_group
from vigor_allocator.pool.engines.api import EngineApi, explained_lora_refusal
from vigor_allocator.pool.engines.faults import EngineFault, LoadFailed
from vigor_allocator.pool.engines.http import decode, if_served
from vigor_allocator.pool.engines.loaded import LoadedWeights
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
    "--enable-lora, --lora-target-modules all and a --max-lora-rank of at least the adapter's"
)
_ABORTS_AT_ONCE = 32
_MOST_TOKENS_IN_A_SPECULATIVE_STEP = 32
# The event loop holds tasks only weakly.
_aborts: set[asyncio.Task[None]] = set()


class _Sampled(msgspec.Struct, array_like=True, gc=False):
    logprob: Logprob


class _Finish(msgspec.Struct, gc=False):
    type: str
    matched: str | int | None = None


class _VersionRange(msgspec.Struct, gc=False):
    version: str


class _Meta(msgspec.Struct, gc=False):
    finish_reason: _Finish
    weight_version: str | None = None
    output_token_logprobs: list[_Sampled] = []
    weight_versions: list[_VersionRange] | None = None
    spec_verify_ct: int = 0


class _GenerateReply(msgspec.Struct, gc=False):
    text: str
    output_ids: list[TokenId]
    meta_info: _Meta


class _InputLogprob(msgspec.Struct, array_like=True):
    logprob: float | None


class _InputLogprobsMeta(msgspec.Struct):
    input_token_logprobs: list[_InputLogprob]


class _InputLogprobsReply(msgspec.Struct):
    meta_info: _InputLogprobsMeta


class _DetokenizedText(msgspec.Struct):
    text: str


class _MemorySettings(msgspec.Struct):
    """Decode only these fields: the reply also holds the server's API keys."""

    device: str
    enable_memory_saver: bool


class ModelInfo(msgspec.Struct):
    weight_version: str
    model_path: str | None = None
    tokenizer_path: str | None = None


def _misread_lora_settings(path: str) -> list[str]:
    """PEFT settings that SGLang accepts and does not follow. Empty if the folder is unreadable."""
    try:
        config = msgspec.json.decode(Path(path, "adapter_config.json").read_bytes(), type=dict)
    except (OSError, ValueError, msgspec.DecodeError):
        return []
    misread = ("use_rslora", "rank_pattern", "alpha_pattern", "target_parameters")
    return [setting for setting in misread if config.get(setting)]


def _lora_field(lora: str | None) -> dict[str, str]:
    return {"lora_path": lora} if lora else {}  # The field takes the adapter's name, not a path.


class SglangApi(EngineApi):
    replies_name_label = True
    can_discard_weights = False
    may_sleep_or_wake_twice = False
    prefill_adds_generation_prompt = True

    async def generate(
        self, request: GenerationRequest, seed: int, weights: LoadedWeights, request_id: str
    ) -> Piece:
        params = full_sampling(request)
        params.update(max_new_tokens=request.max_tokens, sampling_seed=seed, no_stop_trim=False)
        body = {
            "rid": request_id,
            "input_ids": request.token_ids.in_body(),
            "sampling_params": params,
            "return_logprob": True,
            **_lora_field(weights.lora),
        }
        try:
            reply = decode(await self.endpoint.generate("/generate", body), _GenerateReply)
        except asyncio.CancelledError:
            # By itself, SGLang takes seconds to notice a closed socket.
            _aborts.add(abort := asyncio.create_task(self._abort_cancelled(request_id)))
            abort.add_done_callback(_aborts.discard)
            raise
        except EngineFault as fault:
            if weights.lora and weights.lora in fault.reply:
                raise EngineFault("stale", f"it has lost its adapter: {fault}") from None
            raise
        meta = reply.meta_info
        labels = {span.version for span in meta.weight_versions or ()}
        if meta.weight_version is not None:
            labels.add(meta.weight_version)
        if not labels:
            self.replies_name_label = False
        elif labels != {weights.label}:
            raise EngineFault("stale", f"it used weights {sorted(labels)}, not {weights.label!r}")
        token_ids, finish = reply.output_ids, meta.finish_reason
        logprobs = [token.logprob for token in meta.output_token_logprobs]
        if finish.type == "abort":
            # SGLang takes one more step after an abort, and does not look in it for EOS, whose id
            # the allocator does not know. So that step is drawn again, whatever it holds: doing so
            # only for some tokens would change their probabilities.
            unchecked = _MOST_TOKENS_IN_A_SPECULATIVE_STEP if meta.spec_verify_ct else 1
            del token_ids[-unchecked:], logprobs[-unchecked:]
        return checked_piece(
            request, token_ids, logprobs, reply.text, finish.type, finish.matched, weights.version
        )

    async def detokenize(self, token_ids: list[int]) -> str:
        body = {"tokens": token_ids, "skip_special_tokens": False}
        return decode(await self.endpoint.ask("/detokenize", body), _DetokenizedText).text

    async def abort(self, request_ids: list[str]) -> None:
        async for some in in_chunks(request_ids, _ABORTS_AT_ONCE):
            async with task_group() as calls:
                for id in some:
                    calls.create_task(self.endpoint.ask("/abort_request", {"rid": id}))

    async def _abort_cancelled(self, request_id: str) -> None:
        # RuntimeError: the pool has stopped. The closed socket frees the engine in either case.
        with contextlib.suppress(EngineFault, RuntimeError):
            await self.abort([request_id])

    async def score(self, token_ids: list[int], lora: str | None) -> list[float]:
        body = {
            "input_ids": token_ids,
            "sampling_params": {"max_new_tokens": 0, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
            **_lora_field(lora),
        }
        reply = decode(await self.endpoint.command("/generate", body), _InputLogprobsReply)
        scores = reply.meta_info.input_token_logprobs[1:]
        return [token.logprob for token in scores if token.logprob is not None]

    async def label(self) -> str:
        return decode(await self.endpoint.ask("/model_info"), ModelInfo).weight_version

    async def set_label(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        await self.endpoint.command("/update_weight_version", body)

    async def is_paused(self) -> bool:
        try:
            await if_served(self.endpoint.ask("/ready"))
        except EngineFault as fault:
            if fault.status == 503:
                return True
            raise
        return False

    async def pause(self) -> None:
        await if_served(self.endpoint.command("/pause_generation", {"mode": "abort"}))

    async def resume(self) -> None:
        await if_served(self.endpoint.command("/continue_generation", {}))

    async def flush_cache(self) -> None:
        await if_served(self.endpoint.command("/flush_cache"))

    async def load(self, path: str, label: str) -> None:
        # This flushes the prefix cache too, as a distributed update does.
        body = {"model_path": path, "weight_version": label}
        try:
            await self.endpoint.command("/update_weights_from_disk", body)
        except EngineFault as fault:
            if fault.status != 400:
                raise
            # SGLang opens the folder before it touches its parameters.
            raise LoadFailed(fault, left_weights_intact=fault.is_bad_path) from None

    async def load_lora(self, name: str, path: str) -> None:
        if settings := await asyncio.to_thread(_misread_lora_settings, path):
            raise EngineFault(
                "refused",
                f"SGLang would serve the adapter wrongly, since it sets {' and '.join(settings)}; "
                "use vLLM or the built-in engine",
            )
        with explained_lora_refusal(_LORA_FLAGS):
            await self.endpoint.command(
                "/load_lora_adapter", {"lora_name": name, "lora_path": path}
            )

    async def unload_lora(self, name: str) -> None:
        await self.endpoint.command("/unload_lora_adapter", {"lora_name": name})

    async def join_group(self, group: BroadcastGroup, rank: int, world_size: int) -> None:
        body = {
            "master_address": group.address,
            "master_port": group.port,
            "rank_offset": rank,
            "world_size": world_size,
            "group_name": group.name,
            "backend": group.backend,
        }
        await self.endpoint.command("/init_weights_update_group", body)

    async def leave_group(self, group: str) -> None:
        await self.endpoint.command("/destroy_weights_update_group", {"group_name": group})

    async def receive(self, group: str, buckets: list[list[TensorSpec]], label: str) -> None:
        try:
            await self.endpoint.command("/begin_weight_update", {})
        except EngineFault as fault:
            if fault.status != 400:
                raise
            await self.close_update()  # An allocator died in the middle of the last one.
            await self.endpoint.command("/begin_weight_update", {})
        try:
            await self._receive_buckets(group, buckets, label)
        except EngineFault as fault:
            if not fault.is_silence:
                with contextlib.suppress(EngineFault):
                    await self.close_update()
            raise
        await self.close_update()

    async def _receive_buckets(
        self, group: str, buckets: list[list[TensorSpec]], label: str
    ) -> None:
        for bucket in buckets:
            body = {
                "names": [tensor.name for tensor in bucket],
                "dtypes": [tensor.dtype for tensor in bucket],
                "shapes": [tensor.shape for tensor in bucket],
                "group_name": group,
            }
            last = {"weight_version": label} if bucket is buckets[-1] else {}
            await self.endpoint.command("/update_weights_from_distributed", body | last)

    async def close_update(self) -> None:
        await self.endpoint.command("/end_weight_update", {})

    async def sleep(self, keeps_weights: bool) -> None:
        if await self._has_memory_to_free():
            await self.endpoint.command("/release_memory_occupation", {})

    async def wake(self) -> None:
        if await self._has_memory_to_free():
            await self.endpoint.command("/resume_memory_occupation", {})

    async def _has_memory_to_free(self) -> bool:
        """The memory routes kill SGLang on a CPU, and do nothing without its memory saver."""
        server = decode(await self.endpoint.ask("/server_info"), _MemorySettings)
        if server.device == "cpu":
            return False
        if not server.enable_memory_saver:
            flags = "--enable-memory-saver --enable-weights-cpu-backup"
            raise EngineFault("refused", f"it frees no memory unless it is started with {flags}")
        return True
