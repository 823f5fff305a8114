"""One learner across all ranks. Rank 0 runs the loop, and broadcasts each call to its learner.

The other ranks only repeat those calls, so the loop is written as for a single process.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from vigor_proto import Group, VigorError
from vigor_proto.errors import first_line
from vigor_trainer.config import Config
from vigor_trainer.learner.learner import Learner
from vigor_trainer.learner.placement import memory_explained
from vigor_trainer.learner.ranks import Ranks, join_ranks

T = TypeVar("T")
P = ParamSpec("P")

# A rank that fails because of another waits this long, so that the true cause is reported first
# and only once. The launcher ends the waiting ranks as soon as the failed one exits.
_WAIT_FOR_CAUSE_S = 15


class _LearnerCall(NamedTuple):
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _on_all_ranks(
    method: Callable[Concatenate[Learner, P], T],
) -> Callable[Concatenate["SharedLearner", P], T]:
    def call(shared: "SharedLearner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        shared.ranks.broadcast(_LearnerCall(method, args, kwargs))
        return method(shared.local, *args, **kwargs)

    return call


class SharedLearner:
    """`Learner`'s methods, run on every rank. Arguments are pickled, functions by their names."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        ranks.broadcast(config)
        self.ranks = ranks
        self.local = _create(config, ranks)
        """Rank 0's own learner."""
        self.model = self.local.model
        self.dtype = self.local.dtype
        self.warnings = self.local.warnings

    discard = _on_all_ranks(Learner.discard)
    finish = _on_all_ranks(Learner.finish)
    replay = _on_all_ranks(Learner.replay)
    try_largest_pass = _on_all_ranks(Learner.try_largest_pass)
    logprobs = _on_all_ranks(Learner.logprobs)
    apply = _on_all_ranks(Learner.apply)
    adapter = _on_all_ranks(Learner.adapter)
    release = _on_all_ranks(Learner.release)
    save = _on_all_ranks(Learner.save)
    load = _on_all_ranks(Learner.load)
    export = _on_all_ranks(Learner.export)

    def add(self, group: Group, temperature: float) -> None:
        _on_all_ranks(Learner.add_weighed)(self, *self.local.weigh(group, temperature))

    @contextlib.contextmanager
    def weights(self) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
        """`Learner.served_weights`. Each tensor is a collective, so all are read on exit."""
        tensors = _on_all_ranks(Learner.served_weights)(self)
        yield tensors
        _drain(tensors)


def lead_or_follow(config: Config, lead: Callable[[Ranks], int | None]) -> int:
    """Rank 0 calls `lead`, and the others serve its `SharedLearner`. All return its exit status."""
    with join_ranks(config.trainer) as ranks, _lost_rank_explained(), memory_explained():
        return _follow(ranks) if ranks.rank else ranks.broadcast(lead(ranks) or 0)


def _follow(ranks: Ranks) -> int:
    learner = None
    try:
        while True:
            message: Config | _LearnerCall | int = ranks.broadcast(None)
            match message:
                case Config():
                    learner = _create(message, ranks)
                case _LearnerCall(method, args, kwargs):
                    if isinstance(result := method(learner, *args, **kwargs), Iterator):
                        _drain(result)
                case int(exit_status):
                    return exit_status
    except VigorError:
        time.sleep(_WAIT_FOR_CAUSE_S)
        raise


@contextlib.contextmanager
def _lost_rank_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo raises a plain RuntimeError when a peer has gone.
        if not (isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()):
            raise
        time.sleep(_WAIT_FOR_CAUSE_S)
        raise VigorError(
            f"lost touch with another rank, whose output may say why: {first_line(error)}"
        ) from None


def _create(config: Config, ranks: Ranks) -> Learner:
    size = config.batch.mini_batch_prompts
    return Learner(
        config,
        ranks,
        seed=config.run.seed,
        mini_batch_prompts=None if size == config.batch.prompts else size,
        advantage=config.advantage,
    )


def _drain(items: Iterator[Any]) -> None:
    collections.deque(items, maxlen=0)
