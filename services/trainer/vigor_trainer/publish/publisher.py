"""A push: move the weights or the adapter, then have the allocator load and check them."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Literal

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vigor_client import Client
from vigor_proto import Canary, Policy, PolicyUpdate
from vigor_trainer.export.adapter import Adapter
from vigor_trainer.export.tensors import NamedTensors, checkpoint_tensors
from vigor_trainer.publish.adapters import require_expert_support, servable
from vigor_trainer.publish.broadcast import Broadcaster
from vigor_trainer.publish.canary import ChangeDetector
from vigor_trainer.publish.folder import VersionFolders

Announce = Callable[[], Policy]
"""The second half of a push. It returns once engines hold the version, and suits any thread."""


class Publisher:
    """Publishes the versions of one run. Use it on one rank only.

    `model` is the transformers model, sharded or not: it gives the config and the tensors' names,
    never their values. `folder` belongs to this run alone. Tensors travel in the types given.
    A broadcast waits `patience_s` for an engine to answer.
    """

    def __init__(
        self,
        client: Client,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        run: str,
        folder: Path,
        transport: Literal["folder", "broadcast"] = "folder",
        broadcast_host: str | None = None,
        patience_s: float = 300,
    ) -> None:
        self._client = client
        self._model = model
        self._run = run
        self._folders = VersionFolders(folder, model, tokenizer)
        self._base: Path | None = None
        self._changes = ChangeDetector()
        self._broadcaster = (
            Broadcaster(client, broadcast_host, patience_s) if transport == "broadcast" else None
        )

    def publish(self, tensors: NamedTensors, version: int, canary: Canary | None = None) -> Policy:
        """Takes the full tensors by their names in the model. Returns once engines hold them."""
        return self.stage(tensors, version, canary)()

    def stage(
        self,
        tensors: NamedTensors,
        version: int,
        canary: Canary | None = None,
        *,
        probe: bool = False,
    ) -> Announce:
        """The first half of `publish`, after which the model may change or leave its GPU."""
        tensors = tensors if probe else self._changes.sampling(tensors)
        if self._broadcaster is None:
            folder = self._folders.write(tensors, version)
            return partial(self._announce, self._update(version, canary, probe), folder, None)
        # The allocator needs every tensor's shape before the first is sent, and a failed
        # broadcast is sent again. So the weights wait in the host's memory.
        copies = [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in tensors]
        update = self._update(version, canary, probe)
        return partial(self._broadcast, self._broadcaster, update, copies)

    def stage_base(self, tensors: NamedTensors, version: int) -> None:
        """The weights beneath the adapters staged from now on. Without them, the engines put
        adapters on the weights that they were started with."""
        self._base = self._folders.write(tensors, version)

    def stage_adapter(
        self, adapter: Adapter, version: int, canary: Canary | None = None, *, probe: bool = False
    ) -> Announce:
        """As `stage`. It always goes by the folder, since engines load adapters only from files."""
        if adapter.config.get("target_parameters"):
            require_expert_support(self._client.engines())
        adapter = servable(adapter, self._model)
        if not probe:
            adapter = Adapter(adapter.config, dict(self._changes.sampling(adapter.tensors.items())))
        folder = self._folders.write_adapter(adapter, version)
        return partial(self._announce, self._update(version, canary, probe), self._base, folder)

    def close(self) -> None:
        """Leaves the newest version, which an engine that restarts will need."""
        self._folders.close()
        if self._broadcaster:
            self._broadcaster.close()

    def _update(self, version: int, canary: Canary | None, probe: bool) -> PolicyUpdate:
        canary = self._changes.marked(canary) if canary and not probe else canary
        return PolicyUpdate(version=version, run=self._run, canary=canary, probe=probe)

    def _announce(self, update: PolicyUpdate, model: Path | None, adapter: Path | None) -> Policy:
        folders = {"path": model, "adapter": adapter}
        named = {field: str(folder) for field, folder in folders.items() if folder}
        policy = self._client.set_policy(update.model_copy(update=named))
        if newest := adapter or model:
            self._folders.retire_before(newest, model)
        return policy

    def _broadcast(
        self, broadcaster: Broadcaster, update: PolicyUpdate, copies: NamedTensors
    ) -> Policy:
        path = cache(lambda: str(self._folders.write(copies, update.version)))
        policy = broadcaster.push(update, checkpoint_tensors(self._model, copies), path)
        if path.cache_info().currsize:
            self._folders.retire_before(Path(path()))
        return policy
