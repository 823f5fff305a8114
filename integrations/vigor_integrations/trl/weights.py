"""Keeps the allocator's engines on the weights that TRL is training."""

import secrets
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from trl import GRPOTrainer

from vigor_client import Client
from vigor_integrations.trl.processes import lead, listen
from vigor_proto import Canary
from vigor_trainer.learner.lora import merged_weights
from vigor_trainer.learner.placement import whole
from vigor_trainer.publish import Publisher

_CANARY_TEXT = "Six boxes hold 12 pens each, so there are 6 * 12 = 72 pens in all."
# The engines may run in 16 bits, where two correct implementations differ this much.
_CANARY_TOLERANCE = 0.5


class WeightSync:
    def __init__(self, trainer: GRPOTrainer, client: Client, folder: Path) -> None:
        self._trainer = trainer
        is_peft = hasattr(trainer.model, "get_base_model")
        self._model = trainer.model.get_base_model() if is_peft else trainer.model
        self._publisher = Publisher(
            client,
            self._model,
            trainer.processing_class,
            run=f"trl-{secrets.token_hex(6)}",
            folder=folder,
            dtype=torch.bfloat16 if trainer.args.bf16 else None,
        )
        self._version = -1
        self._published_step: int | None = None

    def current_version(self) -> int:
        """Publishes the weights if they have changed. Every process calls this."""
        if self._published_step != self._trainer.state.global_step:
            # Not TRL's step, which goes back when training starts again.
            self._version += 1
            self._publish()
            self._published_step = self._trainer.state.global_step
        return self._version

    def forget(self) -> None:
        """For when the weights may change without a step, as when a checkpoint is loaded."""
        self._published_step = None

    def close(self) -> None:
        self._publisher.close()

    def _publish(self) -> None:
        canary, device = self._canary(), self._trainer.accelerator.device
        tensors = merged_weights(self._model, lambda tensor: whole(tensor, device))
        if self._trainer.accelerator.is_main_process:
            lead(lambda: self._send(tensors, canary))
        else:
            deque(tensors, maxlen=0)
            listen()

    def _send(self, tensors: Iterator[tuple[str, Tensor]], canary: Canary) -> None:
        try:
            self._publisher.publish(tensors, self._version, canary)
        finally:
            deque(tensors, maxlen=0)  # The other processes may be joining shards with this one.

    @torch.no_grad()
    def _canary(self) -> Canary:
        model, accelerator = self._trainer.model, self._trainer.accelerator
        token_ids = self._trainer.processing_class.encode(_CANARY_TEXT)[:32]
        tokens = torch.tensor(token_ids, device=accelerator.device)
        was_training = model.training
        with accelerator.autocast():
            logits = model.eval()(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        model.train(was_training)
        logprobs = logits.float().log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()
        return Canary(token_ids=token_ids, logprobs=logprobs, tolerance=_CANARY_TOLERANCE)
