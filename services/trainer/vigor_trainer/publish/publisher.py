"""A push: move the weights, then have the allocator load and check them."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vigor_client import Client
from vigor_proto import Canary, Policy, PolicyUpdate
from vigor_trainer.publish.folder import VersionFolders
from vigor_trainer.publish.tensors import NamedTensors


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

    def publish(self, tensors: NamedTensors, version: int, canary: Canary | None = None) -> Policy:
        """Takes the full tensors by their names in the model. Returns once engines hold them."""
        return self.stage(tensors, version, canary)()

    def stage(
        self, tensors: NamedTensors, version: int, canary: Canary | None = None
    ) -> Callable[[], Policy]:
        """The first half of `publish`, after which the model may change or leave its GPU.

        Returns the second half, which may be called from another thread.
        """
        path = self._folders.write(tensors, version)
        update = PolicyUpdate(version=version, path=str(path), run=self._run, canary=canary)

        def announce() -> Policy:
            policy = self._client.set_policy(update)
            self._folders.retire_before(path)
            return policy

        return announce

    def close(self) -> None:
        """Leaves the newest version, which an engine that restarts will need."""
        self._folders.close()
