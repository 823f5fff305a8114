"""Continuous batching: at every token, new samples join and finished or abandoned ones leave."""

import logging
import math
from collections.abc import Container, Iterable
from itertools import islice

from vigor_engine.runner import Runner
from vigor_engine.sample import FinishReason, Sample
from vigor_engine.sampling import draw_tokens

_log = logging.getLogger(__name__)


class GenerationError(Exception):
    """The model failed; the request was sound."""


class DecodeScheduler:
    def __init__(self, runner: Runner, max_running: int) -> None:
        self._runner = runner
        self._max_running = max_running
        self._samples: dict[Sample, None] = {}
        self.frozen = False
        self.generated_tokens = 0

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def has_work(self) -> bool:
        return bool(self._samples) and not self.frozen

    def add(self, samples: Iterable[Sample]) -> None:
        self._samples |= dict.fromkeys(samples)

    def abort(self, request_ids: Container[str | None]) -> None:
        for sample in [sample for sample in self._samples if sample.request_id in request_ids]:
            self._finish(sample, "abort")

    def abort_all(self) -> None:
        for sample in list(self._samples):
            self._finish(sample, "abort")

    def step(self) -> None:
        for sample in [sample for sample in self._samples if sample.finished.cancelled()]:
            self._finish(sample, "abort")
        running = list(islice(self._samples, self._max_running))
        if not running:
            return
        try:
            draws = list(draw_tokens(self._runner.step(running)))
        except Exception as error:  # Such as a GPU out of memory. Later requests may well fit.
            _log.exception("a forward pass failed")
            self._runner.clear_cache()
            for sample in running:
                self._finish(sample, GenerationError(f"the model failed: {error}"))
            return
        self.generated_tokens += len(draws)
        for sample, draw in draws:
            if math.isnan(draw.logprob):
                self._finish(sample, GenerationError("the model's logits are not finite"))
            elif reason := sample.append(draw):
                self._finish(sample, reason)

    def _finish(self, sample: Sample, outcome: FinishReason | GenerationError) -> None:
        del self._samples[sample]
        self._runner.release(sample)
        if not sample.finished.set_running_or_notify_cancel():
            return
        if isinstance(outcome, GenerationError):
            sample.finished.set_exception(outcome)
        else:
            sample.finished.set_result(outcome)
