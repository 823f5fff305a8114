"""The engine as the routes see it. Everything that needs the model is handed to its thread."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

import torch

from vigor_engine import weights
from vigor_engine.adapter import NO_ADAPTER, LoadedAdapter
from vigor_engine.adapter_folder import read_adapter
from vigor_engine.choose_runner import choose_runner
from vigor_engine.model_thread import ModelThread
from vigor_engine.sample import FinishReason, Sample
from vigor_engine.sampling import score_tokens
from vigor_engine.scheduler import DecodeScheduler
from vigor_engine.settings import Settings
from vigor_engine.wire import PauseMode
from vigor_service.problems import ProblemError

MEMORY_PARTS = frozenset({"weights", "kv_cache"})
_MOST_ADAPTERS = 64


class BuiltinEngine:
    """Build it with `open_engine`."""

    def __init__(self, settings: Settings, model_thread: ModelThread) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        # cuDNN's attention builds a plan for each new shape, and nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._model, self.tokenizer, self.folder = weights.load(settings)
        self._device = self._model.device
        self._model_thread = model_thread
        self.runner = choose_runner(self._model, settings.context_length, settings.cache_mb)
        self.scheduler = model_thread.scheduler = DecodeScheduler(self.runner, settings.max_running)
        self.name = settings.model
        self.vocab_size: int = self._model.config.get_text_config().vocab_size
        stated = self._model.generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        self.piece = functools.cache(lambda token: str(self.tokenizer.decode([token])))
        """The text of one token."""
        self.weight_version = "default"
        self.is_paused = False
        self.adapters: dict[str, LoadedAdapter] = {}
        self._changing_adapters = asyncio.Lock()
        self._sleeping_parts: frozenset[str] = frozenset()
        self._weights_are_whole = True
        self._weights_are_dropped = False
        self._max_queued = settings.max_queued
        self._queued = 0
        self._admitted = 0
        self._changed = asyncio.Event()

    @property
    def is_asleep(self) -> bool:
        return bool(self._sleeping_parts)

    def fault(self) -> str | None:
        if not self._model_thread.is_alive:
            return "the model's thread has died; see the log"
        return None if self._weights_are_whole else "a reload failed halfway; reload again"

    def why_not_generating(self) -> str | None:
        if self._weights_are_dropped:
            return "sleep level 2 dropped the weights; call reload_weights"
        return self.fault()

    def adapter_named(self, model: str | None) -> LoadedAdapter:
        if model is None or self._is_base(model):
            return NO_ADAPTER
        if model not in self.adapters:
            raise ProblemError(404, f"the model {model!r} does not exist; see /v1/models")
        return self.adapters[model]

    async def load_adapter(self, name: str, folder: Path, *, replace: bool) -> None:
        """Running requests finish with the version that they began with."""
        async with self._changing_adapters:
            if self._is_base(name):
                raise ProblemError(400, f"{name!r} is the name of the base model")
            old = self.adapters.get(name)
            if old and not replace:
                raise ProblemError(400, f"{name!r} is already loaded; set load_inplace")
            if not old and len(self.adapters) >= _MOST_ADAPTERS:
                raise ProblemError(400, f"{_MOST_ADAPTERS} adapters are loaded; unload one")
            await self._model_thread.call(lambda: self._load_adapter(name, folder))

    async def unload_adapter(self, name: str) -> None:
        async with self._changing_adapters:
            if name not in self.adapters:
                raise ProblemError(404, f"the adapter {name!r} is not loaded")
            await self._model_thread.call(lambda: self._set_adapter(name, None))

    @contextlib.contextmanager
    def place_in_queue(self, completions: int) -> Iterator[None]:
        if self._queued + completions > self._max_queued:
            status, wait = (429, 1) if completions <= self._max_queued else (400, None)
            detail = f"at most {self._max_queued} completions can be queued (--max-queued)"
            raise ProblemError(status, detail, retry_after_s=wait)
        self._queued += completions
        try:
            yield
        finally:
            self._queued -= completions

    @contextlib.asynccontextmanager
    async def admission(self) -> AsyncIterator[None]:
        """Holds a request while the engine is paused or asleep. A pause waits for admitted ones."""
        while self.is_paused or self.is_asleep:
            await self._changed.wait()
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1
            self._notify_waiters()

    async def generate(self, samples: Sequence[Sample]) -> list[FinishReason]:
        try:
            await self._model_thread.call(lambda: self.scheduler.add(samples))
            return await asyncio.gather(*(asyncio.wrap_future(s.finished) for s in samples))
        finally:
            for sample in samples:
                sample.finished.cancel()

    async def abort(self, request_ids: Sequence[str]) -> None:
        """Aborts every request if it is given no id."""
        chosen = functools.partial(self.scheduler.abort, set(request_ids))
        await self._model_thread.call(chosen if request_ids else self.scheduler.abort_all)

    async def score(self, tokens: Sequence[int], adapter: LoadedAdapter) -> list[tuple[float, int]]:
        def job() -> list[tuple[float, int]]:
            with adapter.applied():
                return score_tokens(self.runner.logits(tokens), tokens)

        return await self._model_thread.call(job)

    async def pause(self, mode: PauseMode) -> None:
        self.is_paused = True
        await self._stop_running(mode)
        await self.flush()

    async def resume(self) -> None:
        self.is_paused = False
        await self._resume_if_awake()

    async def flush(self) -> None:
        await self._model_thread.call(self.runner.clear_cache)

    async def reload(self, source: str) -> None:
        """`source` is a folder, or the name that the engine started from."""
        folder = self.folder if source == self.name else Path(source)
        await self._model_thread.call(lambda: self._reload(folder))

    async def sleep(self, level: int, mode: PauseMode) -> None:
        self._sleeping_parts = MEMORY_PARTS
        await self._stop_running(mode)
        if level:
            await self._model_thread.call(lambda: self._free_memory(drop_weights=level == 2))

    async def wake(self, parts: frozenset[str]) -> None:
        if "weights" in parts & self._sleeping_parts:
            await self._model_thread.call(lambda: self._move_to(self._device))
        self._sleeping_parts -= parts
        await self._resume_if_awake()

    async def _resume_if_awake(self) -> None:
        if not (self.is_paused or self.is_asleep):
            if self._weights_are_dropped:
                await self._model_thread.call(self.scheduler.abort_all)
            self.scheduler.frozen = False
            self._notify_waiters()
            # An empty job wakes the thread, which then continues the samples that a pause kept.
            await self._model_thread.call(lambda: None)

    async def _stop_running(self, mode: PauseMode) -> None:
        if mode == "keep":
            self.scheduler.frozen = True
        else:
            await self._drain(abort=mode == "abort")

    async def _drain(self, *, abort: bool) -> None:
        if self._weights_are_dropped or self._model.device != self._device:
            abort = True  # Samples that a sleep kept have no weights to finish with.
        self.scheduler.frozen &= abort
        while self._admitted and (self.is_paused or self.is_asleep):
            changed = self._changed
            await self._model_thread.call(self.scheduler.abort_all if abort else lambda: None)
            await changed.wait()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _is_base(self, name: str) -> bool:
        return name in (self.name, str(self.folder))

    def _load_adapter(self, name: str, folder: Path) -> None:
        adapter = read_adapter(self._model, folder)
        adapter.move_to(self._model.device)
        self._set_adapter(name, adapter)

    def _set_adapter(self, name: str, adapter: LoadedAdapter | None) -> None:
        if old := self.adapters.get(name):
            self.runner.evict_adapter(old)
        # A new dict, since routes read the old one on another thread.
        others = {key: held for key, held in self.adapters.items() if key != name}
        self.adapters = others | {name: adapter} if adapter else others

    def _reload(self, folder: Path) -> None:
        new = weights.read_weights(self._model, folder)
        self.runner.clear_cache()
        try:
            weights.replace_weights(self._model, new)
        except BaseException:
            self._weights_are_whole = False
            raise
        self._weights_are_whole, self._weights_are_dropped = True, False

    def _free_memory(self, *, drop_weights: bool) -> None:
        self.runner.clear_cache(free_memory=True)
        if drop_weights:
            self._weights_are_dropped = True
            weights.drop_weights(self._model)
        self._move_to(torch.device("cpu"))
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()

    def _move_to(self, device: torch.device) -> None:
        weights.move_weights(self._model, device)
        for adapter in self.adapters.values():
            adapter.move_to(device)


@contextlib.asynccontextmanager
async def open_engine(settings: Settings) -> AsyncIterator[BuiltinEngine]:
    model_thread = ModelThread()
    try:
        # Loaded on the model's thread too, so that there is one pool of OpenMP threads.
        yield await model_thread.call(lambda: BuiltinEngine(settings, model_thread))
    finally:
        model_thread.stop()
