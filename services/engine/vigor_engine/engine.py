"""The engine as the routes see it. Everything that needs the model is handed to its thread."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch

from vigor_engine import weights
from vigor_engine.choose_runner import choose_runner
from vigor_engine.sample import FinishReason, Sample
from vigor_engine.sampling import score_tokens
from vigor_engine.scheduler import Scheduler
from vigor_engine.settings import Settings
from vigor_engine.worker import Worker
from vigor_service.problems import ProblemError


class Engine:
    """Build it with `open_engine`."""

    def __init__(self, settings: Settings, worker: Worker) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self._model, self.tokenizer, self.folder = weights.load(settings)
        self._device = self._model.device
        self._worker = worker
        self.runner = choose_runner(self._model, settings.context_length, settings.cache_mb)
        self.scheduler = worker.scheduler = Scheduler(self.runner, settings.max_running)
        self.name = settings.model
        self.vocab_size: int = self._model.config.get_text_config().vocab_size
        stated = self._model.generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        self.piece = functools.cache(lambda token: str(self.tokenizer.decode([token])))
        """The text of one token."""
        self.weight_version = "default"
        self.is_paused = False
        self.is_asleep = False
        self._weights_are_whole = True
        self._max_queued = settings.max_queued
        self._queued = 0
        self._admitted = 0
        self._changed = asyncio.Event()

    def fault(self) -> str | None:
        if not self._worker.is_alive:
            return "the model's thread has died; see the log"
        return None if self._weights_are_whole else "a reload failed halfway; reload again"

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
        """Waits out a pause or a sleep. A pause in turn waits for those inside."""
        while self.is_paused or self.is_asleep:
            await self._changed.wait()
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1
            self._announce()

    async def generate(self, samples: Sequence[Sample]) -> list[FinishReason]:
        try:
            await self._worker.call(lambda: self.scheduler.add(samples))
            return await asyncio.gather(*(asyncio.wrap_future(s.finished) for s in samples))
        finally:
            for sample in samples:
                sample.finished.cancel()

    async def score(self, tokens: Sequence[int]) -> list[tuple[float, int]]:
        return await self._worker.call(lambda: score_tokens(self.runner.logits(tokens), tokens))

    async def pause(self, mode: Literal["abort", "wait", "keep"]) -> None:
        self.is_paused = True
        if mode == "keep":
            self.scheduler.frozen = True
        else:
            await self._drain(abort=mode == "abort")
        await self.flush()

    async def resume(self) -> None:
        self.is_paused = self.scheduler.frozen = False
        self._announce()
        await self._worker.call(lambda: None)  # Wakes the thread for samples that were kept.

    async def flush(self) -> None:
        await self._worker.call(self.runner.forget)

    async def reload(self, folder: Path) -> None:
        await self._worker.call(lambda: self._reload(folder))

    async def sleep(self) -> None:
        self.is_asleep = True
        await self._drain(abort=True)
        await self._worker.call(lambda: self._move_to(torch.device("cpu")))

    async def wake(self) -> None:
        if self.is_asleep:
            await self._worker.call(lambda: self._move_to(self._device))
            self.is_asleep = False
            self._announce()

    async def _drain(self, *, abort: bool) -> None:
        self.scheduler.frozen = False
        while self._admitted and (self.is_paused or self.is_asleep):
            changed = self._changed
            await self._worker.call(self.scheduler.abort_all if abort else lambda: None)
            await changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _reload(self, folder: Path) -> None:
        new = weights.read_weights(self._model, folder)
        self.runner.forget()
        try:
            weights.replace_weights(self._model, new)
        except BaseException:
            self._weights_are_whole = False
            raise
        self._weights_are_whole = True

    def _move_to(self, device: torch.device) -> None:
        self.runner.forget(free_memory=True)
        self._model.to(device)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()


@contextlib.asynccontextmanager
async def open_engine(settings: Settings) -> AsyncIterator[Engine]:
    worker = Worker()
    try:
        # Loaded on the model's thread too, so that there is one pool of OpenMP threads.
        yield await worker.call(lambda: Engine(settings, worker))
    finally:
        worker.stop()
