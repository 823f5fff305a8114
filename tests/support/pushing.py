"""The trainer's pushes by themselves, in bfloat16, with random updates in place of training."""

import contextlib
import secrets

import torch
from transformers import AutoTokenizer

from vigor_trainer.config import Config
from vigor_trainer.learner.ranks import join_ranks
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.shared_learner import SharedLearner


class Pusher(contextlib.ExitStack):
    def __init__(self, model, client, folder, **trainer):
        super().__init__()
        config = Config.model_validate(
            {
                "run": {"dir": folder},
                "model": {"name": str(model)},
                "data": {"train": "unused"},
                "trainer": {"device": "cpu", "precision": "bfloat16", **trainer},
                "engine": {"url": [engine.url for engine in client.engines()]},
            }
        )
        self.learner = SharedLearner(config, self.enter_context(join_ranks(config.trainer)))
        tokenizer, run = AutoTokenizer.from_pretrained(model), secrets.token_hex(4)
        self.pushes = Pushes(config, client, self.learner, tokenizer, run)
        self.callback(self.pushes.close)
        self._draw = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def nudge(self, size):
        """Moves every trained value by `size`, as AdamW's first steps do at that rate."""
        for weight in self.learner.model.parameters():
            if weight.requires_grad:
                signs = torch.randint(2, weight.shape, generator=self._draw, dtype=torch.int8)
                weight.add_(2 * signs - 1, alpha=size)

    def push(self, version):
        self.pushes.start(version)
        self.pushes.wait_for(version)
