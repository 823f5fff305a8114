"""A push: move the weights, then have the allocator load and check them."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vigor_client import Client
from vigor_proto import Canary, Policy, PolicyUpdate
from vigor_trainer.publish.broadcast import Broadcaster
from vigor_trainer.publish.folder import VersionFolders
from vigor_trainer.publish.tensors import NamedTensors, cast, checkpoint_tensors


class Publisher:
    """Publishes the versions of one run. Use it on one rank only.

    `model` is the transformers model, sharded or not: it gives the config and the tensors' names,
    never their values. `folder` belongs to this run alone. Floating tensors travel as `dtype`,
    or as they are given.
    """

    def __init__(
        self,
        client: Client,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        run: str,
        folder: Path,
        dtype: torch.dtype | None = None,
        transport: Literal["folder", "broadcast"] = "folder",
        broadcast_host: str | None = None,
    ) -> None:
        self._client = client
        self._model = model
        self._run = run
        self._dtype = dtype
        self._folders = VersionFolders(folder, model, tokenizer, dtype)
        self._broadcaster = (
            Broadcaster(client, broadcast_host) if transport == "broadcast" else None
        )

    def publish(self, tensors: NamedTensors, version: int, canary: Canary | None = None) -> Policy:
        """Takes the full tensors by their names in the model. Returns once engines hold them."""
        return self.stage(tensors, version, canary)()

    def stage(
        self, tensors: NamedTensors, version: int, canary: Canary | None = None
    ) -> Callable[[], Policy]:
        """The first half of `publish`, after which the model may change or leave its GPU.

        Returns the second half, which may be called from another thread.
        """
        update = PolicyUpdate(version=version, run=self._run, canary=canary)
        if self._broadcaster is None:
            return partial(self._announce, update, self._folders.write(tensors, version))
        # The allocator needs every tensor's shape before the first is sent, and a failed
        # broadcast is sent again. So the weights wait in the host's memory.
        copies = [(name, cast(t, self._dtype).to("cpu", copy=True)) for name, t in tensors]
        return partial(self._broadcast, self._broadcaster, update, copies)

    def close(self) -> None:
        """Leaves the newest folder, which an engine that restarts will need."""
        self._folders.close()
        if self._broadcaster:
            self._broadcaster.close()

    def _announce(self, update: PolicyUpdate, folder: Path) -> Policy:
        policy = self._client.set_policy(update.model_copy(update={"path": str(folder)}))
        self._folders.retire_before(folder)
        return policy

    def _broadcast(
        self, broadcaster: Broadcaster, update: PolicyUpdate, copies: NamedTensors
    ) -> Policy:
        path = cache(lambda: str(self._folders.write(copies, update.version)))
        policy = broadcaster.push(update, checkpoint_tensors(self._model, copies), path)
        if path.cache_info().currsize:
            self._folders.retire_before(Path(path()))
        return policy
