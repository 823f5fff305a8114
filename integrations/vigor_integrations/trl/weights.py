"""Keeps the allocator's engines on the weights that TRL is training."""

import contextlib
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from trl import GRPOTrainer

from vigor_client import Client
from vigor_integrations.trl.processes import receive, run_and_broadcast
from vigor_proto import Canary, Engine
from vigor_trainer.learner.lora import adapter_of, base_weights
from vigor_trainer.learner.placement import whole
from vigor_trainer.publish import Publisher
from vigor_trainer.publish.canary import CanaryMaker, canary_tokens
from vigor_trainer.publish.probe import probing
from vigor_trainer.publish.publisher import Announce

T = TypeVar("T")
_ROUTER = r"\.(gate|router)\."


class WeightSync:
    """Every process makes the same calls. Only the main one writes, and talks to the allocator."""

    def __init__(
        self,
        trainer: GRPOTrainer,
        client: Client,
        engines: Callable[[], list[Engine]],
        folder: Path,
        tolerance: float | None,
    ) -> None:
        self._trainer = trainer
        self._client = client
        self._engines = engines
        self._folder = folder
        self._tolerance = tolerance
        self._is_peft = hasattr(trainer.model, "get_base_model")
        self.model = trainer.model.get_base_model() if self._is_peft else trainer.model
        self._staged: list[Announce] = []
        self._is_holding = False

    @contextlib.contextmanager
    def holding_pool(self) -> Iterator[None]:
        """One run of the allocator's. Between two, the weights and the engines may both change."""
        if self._is_holding:  # An evaluation in the middle of training.
            yield
            return
        run, tokenizer = f"trl-{secrets.token_hex(6)}", self._trainer.processing_class
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._client.end_run)
            tokens = self._on_main(lambda: canary_tokens(tokenizer, self._engines()))
            self._on_main(lambda: self._client.begin_run(run))
            self._canaries = CanaryMaker(tokens, self._compute_dtype(), tolerance=self._tolerance)
            self._publisher = Publisher(
                self._client, self.model, tokenizer, run=run, folder=self._folder
            )
            cleanup.callback(self._publisher.close)
            self._version = -1
            self._published_step: int | None = None
            self._is_holding = True
            cleanup.callback(setattr, self, "_is_holding", False)
            yield

    def current_version(self) -> int:
        """Publishes the weights if they have changed."""
        if self._published_step != self._trainer.state.global_step:
            self._version += 1
            self._staged = []
            if self._version:
                self._stage(self._canaries.make(self.logprobs))
                self._on_main(lambda: self._staged[0]())
            else:
                self._publish_after_probe()
            self._published_step = self._trainer.state.global_step
        return self._version

    @torch.no_grad()
    def logprobs(self, token_ids: list[int]) -> list[float]:
        model, accelerator = self._trainer.model, self._trainer.accelerator
        tokens = torch.tensor(token_ids, device=accelerator.device)
        was_training = model.training
        with accelerator.autocast():
            logits = model.eval()(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        model.train(was_training)
        if hasattr(model, "reshard"):
            model.reshard()  # FSDP2's root keeps whole copies until a backward pass.
        return list(logits.float().log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist())

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)

    def _publish_after_probe(self) -> None:
        # Scaling small float16 weights down would lose digits for good.
        can_scale = all(weight.dtype != torch.float16 for weight in self.model.parameters())
        tokens, staged = self._canaries.token_ids, self._staged
        with probing(self, tokens, base=can_scale, adapter=self._is_peft) as probe:
            self._stage(probe.canary, with_base=True, probe=True)
        self._stage(self._canaries.make(self.logprobs), with_base=True)
        self._on_main(lambda: probe.require_followed(staged[0](), staged[1](), self._tolerance))

    def _compute_dtype(self) -> torch.dtype:
        args = self._trainer.args
        dtype: torch.dtype = self.model.dtype
        return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else dtype

    def _stage(self, canary: Canary, with_base: bool = False, probe: bool = False) -> None:
        publisher, version, keep = self._publisher, self._version, self._staged.append
        if not self._is_peft:
            self._with_weights(lambda t: keep(publisher.stage(t, version, canary, probe=probe)))
            return
        if with_base:
            self._with_weights(lambda tensors: publisher.stage_base(tensors, version))
        adapter = adapter_of(self.model, self._whole)
        self._on_main(lambda: keep(publisher.stage_adapter(adapter, version, canary, probe=probe)))

    def _with_weights(self, write: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        tensors = ((n, self._narrowed(n, t)) for n, t in base_weights(self.model, self._whole))

        def write_all() -> None:
            try:
                write(tensors)
            finally:
                deque(tensors, maxlen=0)  # The other processes may be joining shards with this one.

        if not self._trainer.accelerator.is_main_process:
            deque(tensors, maxlen=0)
        self._on_main(write_all)

    def _narrowed(self, name: str, tensor: Tensor) -> Tensor:
        """Halves the bytes of the large tensors. Those that a model may keep in float32 stay so."""
        exact = [_ROUTER, *(self.model._keep_in_fp32_modules_strict or ())]
        is_exact = tensor.ndim < 2 or any(re.search(pattern, name) for pattern in exact)
        is_wide = self._trainer.args.bf16 and tensor.dtype == torch.float32
        return tensor.bfloat16() if is_wide and not is_exact else tensor

    def _whole(self, tensor: Tensor) -> Tensor:
        return whole(tensor, self._trainer.accelerator.device)

    def _on_main(self, work: Callable[[], T]) -> T:
        result: T = (
            run_and_broadcast(work) if self._trainer.accelerator.is_main_process else receive()
        )
        return result
