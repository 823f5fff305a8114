"""Weight pushes. The engines load a version in the background, while the trainer may go on."""

import contextlib
import shutil
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from vigor_client import Client
from vigor_proto import Canary, Policy
from vigor_trainer.config import Config
from vigor_trainer.loop.shared_learner import SharedLearner
from vigor_trainer.publish import Publisher
from vigor_trainer.publish.canary import CanaryMaker, canary_tokens
from vigor_trainer.publish.probe import probing
from vigor_trainer.publish.publisher import Announce
from vigor_trainer.publish.shared_memory import shared_memory_folder
from vigor_trainer.publish.threads import in_daemon_thread

_VERSION_FOLDERS = "v[0-9]*-" + "[0-9a-f]" * 8


class Pushes:
    def __init__(
        self, config: Config, client: Client, learner: SharedLearner, tokenizer: Any, run: str
    ) -> None:
        self.run = run
        self._learner = learner
        self._config = config
        tokens, engine = canary_tokens(tokenizer, client.engines()), config.engine
        self._canaries = CanaryMaker(tokens, learner.dtype, engine.dtype, engine.canary_tolerance)
        self.mean_tolerance = self._canaries.mean_tolerance
        self._loading: deque[tuple[int, Future[Policy]]] = deque()
        self._next_push_waits_for: list[Future[Any]] = []
        self._has_probed = False
        self._cleanup = contextlib.ExitStack()
        self._publisher = Publisher(
            client,
            learner.model,
            tokenizer,
            run=self.run,
            folder=self._open_folder(),
            transport=config.engine.transport,
            broadcast_host=config.engine.broadcast_host,
            patience_s=config.batch.deadline_s,
        )
        self._cleanup.callback(self._publisher.close)

    def start(self, version: int) -> None:
        """Publishes the learner's weights, which may change again once this returns.

        The first call also tests the engines with a probe, and waits for them.
        """
        if not self._has_probed:
            self._push_after_probe(version)
            self._has_probed = True
            return
        announce = self._stage(version, self._canaries.make(self._learner.logprobs))
        self._leave_gpus()
        loaded = _in_background(announce, after=self._next_push_waits_for)
        self._loading.append((version, loaded))
        self._next_push_waits_for = [loaded]
        if self.blocks_training:
            self.wait_for(version)

    @property
    def blocks_training(self) -> bool:
        """Whether `start` waits until the engines hold its version."""
        return _broadcasts_beside_fsdp(self._config)

    def hold_until(self, work: Future[Any]) -> None:
        """The engines get no later version until `work` has succeeded."""
        self._next_push_waits_for.append(work)

    def wait_for(self, version: int) -> None:
        """Returns once the engines hold that version."""
        while self._loading and self._loading[0][0] <= version:
            self._loading.popleft()[1].result()

    def close(self) -> None:
        self._cleanup.close()

    def _push_after_probe(self, version: int) -> None:
        has_lora = self._config.trainer.lora is not None
        # Engines that this run started hold the base weights of its adapters already.
        sends_base = not (has_lora and self._config.starts_engines)
        # Both are staged before either is sent, so that only an engine can keep the true
        # weights from following the probe.
        tokens = self._canaries.token_ids
        with probing(self._learner, tokens, base=sends_base, adapter=has_lora) as probe:
            announce_probe = self._stage(version, probe.canary, sends_base, probe=True)
        announce = self._stage(version, self._canaries.make(self._learner.logprobs), sends_base)
        self._leave_gpus()
        probed = announce_probe()
        probe.require_followed(probed, announce(), self._config.engine.canary_tolerance)

    def _stage(
        self, version: int, canary: Canary, with_base: bool = False, probe: bool = False
    ) -> Announce:
        if not self._config.trainer.lora:
            with self._learner.weights() as tensors:
                return self._publisher.stage(tensors, version, canary, probe=probe)
        if with_base:
            with self._learner.weights() as tensors:
                self._publisher.stage_base(tensors, version)
        return self._publisher.stage_adapter(self._learner.adapter(), version, canary, probe=probe)

    def _leave_gpus(self) -> None:
        if self._config.engine.colocate:
            self._learner.release()

    def _open_folder(self) -> Path:
        config = self._config
        folder = config.engine.weights_dir or config.run.dir / "weights"
        # Engines that outlive the run need the last version if they restart.
        if config.engine.weights_dir or not config.starts_engines:
            return folder
        self._cleanup.callback(_remove_versions, folder)
        if config.engine.colocate and not config.trainer.lora:
            # Every GPU is idle while a colocated push is written and read.
            count = sum(parameter.numel() for parameter in self._learner.model.parameters())
            two_versions = 2 * count * self._learner.dtype.itemsize
            return self._cleanup.enter_context(shared_memory_folder(two_versions)) or folder
        return folder


def _remove_versions(folder: Path) -> None:
    for version in folder.glob(_VERSION_FOLDERS):
        shutil.rmtree(version, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _broadcasts_beside_fsdp(config: Config) -> bool:
    """Two NCCL communicators that work at once on one GPU can deadlock, so training must wait."""
    distributed = torch.distributed
    is_sharded = distributed.is_initialized() and distributed.get_world_size() > 1
    is_broadcast = config.engine.transport == "broadcast" and not config.trainer.lora
    return is_broadcast and is_sharded and torch.cuda.is_available()


def _in_background(announce: Announce, after: list[Future[Any]]) -> Future[Policy]:
    def in_turn() -> Policy:
        for work in after:
            work.result()
        return announce()

    return in_daemon_thread(in_turn)
