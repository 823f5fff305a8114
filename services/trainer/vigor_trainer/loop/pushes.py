"""Weight pushes. The engines load a version in the background, while the trainer may go on."""

import contextlib
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from vigor_client import Client
from vigor_proto import Canary, Policy
from vigor_trainer.config import Config
from vigor_trainer.loop.leading import SharedLearner
from vigor_trainer.publish import Publisher

_CANARY_TEXT = "Check 17 + 25 = 42, then write def area(r): return 3.14 * r ** 2 in plain words."
_CANARY_TOKENS = 32
_FLOAT32_TOLERANCE = 0.01
# Five times the mean gap between two correct implementations in bfloat16.
_MEAN_16_BIT_TOLERANCE = 0.15
_VERSION_FOLDERS = "v[0-9]*-" + "[0-9a-f]" * 8


class Pushes:
    def __init__(
        self, config: Config, client: Client, learner: SharedLearner, tokenizer: Any
    ) -> None:
        # New for each launch, so that the allocator accepts a resume from an older version.
        self.run = secrets.token_hex(6)
        self._learner = learner
        self._config = config
        self._folder = config.engine.weights_dir or config.run.dir / "weights"
        self._canary_ids: list[int] = tokenizer.encode(_CANARY_TEXT)[:_CANARY_TOKENS]
        self._tolerance, self.mean_tolerance = _tolerances(config, learner.dtype)
        self._loading: deque[tuple[int, Future[Policy]]] = deque()
        self._publisher = Publisher(
            client,
            learner.model,
            tokenizer,
            run=self.run,
            folder=self._folder,
            dtype=learner.dtype,
            transport=config.engine.transport,
            broadcast_host=config.engine.broadcast_host,
        )

    def start(self, version: int) -> None:
        """Publishes the learner's weights, which may change again once this returns."""
        logprobs = self._learner.logprobs(self._canary_ids)
        canary = Canary(
            token_ids=self._canary_ids,
            logprobs=logprobs,
            tolerance=self._tolerance,
            mean_tolerance=self.mean_tolerance,
        )
        with self._learner.weights() as tensors:
            announce = self._publisher.stage(tensors, version, canary)
        if self._config.engine.colocate:
            self._learner.release()
        previous = self._loading[-1][1] if self._loading else None
        self._loading.append((version, _in_background(announce, after=previous)))

    def wait_for(self, version: int) -> None:
        """Returns once the engines hold that version."""
        while self._loading and self._loading[0][0] <= version:
            self._loading.popleft()[1].result()

    def close(self) -> None:
        self._publisher.close()
        # Engines that outlive the run need the last version if they restart.
        if self._config.starts_engines and not self._config.engine.weights_dir:
            for version in self._folder.glob(_VERSION_FOLDERS):
                shutil.rmtree(version, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._folder.rmdir()


def _tolerances(config: Config, dtype: torch.dtype) -> tuple[float, float]:
    """For the worst token, and for the mean over tokens."""
    engine = config.engine
    engines_use_float32 = engine.dtype == "float32" or (
        engine.dtype == "auto" and not torch.cuda.is_available()
    )
    if engines_use_float32 and dtype == torch.float32 and not engine.canary_tolerance:
        return _FLOAT32_TOLERANCE, _FLOAT32_TOLERANCE
    # In 16 bits a single token can be far off by rounding alone, so the mean is the sharper test.
    return 2 * config.trainer.max_logprob_gap, engine.canary_tolerance or _MEAN_16_BIT_TOLERANCE


def _in_background(announce: Callable[[], Policy], after: Future[Policy] | None) -> Future[Policy]:
    outcome: Future[Policy] = Future()

    def work() -> None:
        try:
            if after:
                after.result()
            outcome.set_result(announce())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, whose threads would hold up Ctrl-C until the engines answer.
    threading.Thread(target=work, daemon=True).start()
    return outcome
