"""Past batches as the learner trains on them again, in memory and in checkpoints.

Every rank keeps the same batches, so any number of ranks can resume from a checkpoint.
"""

import contextlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vigor_core import ReplayBuffer, replays_with_ratio
from vigor_core.advantages import Advantage
from vigor_proto import VigorError
from vigor_trainer.config.learning import ReplayConfig
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.learner.samples import Logprobs, TrainingSample, WeighedGroup, decode_tokens

_FOLDER = "replay"
_INDEX = "steps.txt"
# What Python spends on a sample's objects, beside the contents of its arrays.
_SAMPLE_BYTES = 512
_SCALARS = ("temperature", "advantage", "zvp_scale", "weight", "has_ratio")


@dataclass(frozen=True)
class MiniBatch:
    """What one update trains on."""

    samples: list[TrainingSample]
    divisor: int


class PastBatches:
    def __init__(self, config: ReplayConfig, advantage: Advantage, seed: int, ranks: Ranks) -> None:
        self._updates, self._advantage, self._ranks = config.updates, advantage, ranks
        self.buffer: ReplayBuffer[list[MiniBatch]] = ReplayBuffer(
            config.updates, config.batches, seed=seed, max_size=round(config.max_gb * 1e9)
        )

    def keep(
        self,
        step: int,
        mini_batches: Sequence[Sequence[WeighedGroup]],
        old_logprobs: Mapping[TrainingSample, Logprobs],
    ) -> None:
        """Keeps a step's batch. `old_logprobs` holds the samples that this rank trained on."""
        samples = [s for groups in mini_batches for group in groups for s in group.samples]
        mine = {place: old_logprobs[s] for place, s in enumerate(samples) if s in old_logprobs}
        olds = {samples[p]: old for part in self._ranks.gather(mine) for p, old in part.items()}
        batch = [
            MiniBatch(
                [self._for_replay(s, olds[s]) for group in groups for s in group.samples],
                sum(group.divisor for group in groups),
            )
            for groups in mini_batches
        ]
        self._add(step, [mini_batch for mini_batch in batch if _is_usable(mini_batch)])

    def draw(self, step: int) -> list[tuple[int, MiniBatch]]:
        """For each further update: a mini-batch, and how many steps old it is."""
        return [
            (step - kept.step, kept.batch[turn % len(kept.batch)])
            for turn, kept in enumerate(self.buffer.draw(step), start=step * self._updates)
        ]

    def save(self, checkpoint: Path, previous: Path | None) -> None:
        """A batch never changes, so its file is a hard link where `previous` already has it."""
        (checkpoint / _FOLDER).mkdir()
        for kept in self.buffer.kept:
            file = _file_of(checkpoint, kept.step)
            if previous:
                with contextlib.suppress(OSError):  # The batch is new, or links are not supported.
                    file.hardlink_to(_file_of(previous, kept.step))
            if not file.exists():
                np.savez(file, **_to_arrays(kept.batch))
        steps = "".join(f"{kept.step}\n" for kept in self.buffer.kept)
        (checkpoint / _FOLDER / _INDEX).write_text(steps)

    def load(self, checkpoint: Path) -> None:
        """A checkpoint of a run without replay leaves the buffer empty."""
        if not (checkpoint / _FOLDER).exists():
            return
        file = checkpoint / _FOLDER / _INDEX
        try:
            for step in map(int, file.read_text().split()):
                file = _file_of(checkpoint, step)
                self._add(step, _from_arrays(np.load(io.BytesIO(file.read_bytes()))))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise VigorError(
                f"{file} is missing or damaged ({error}); restore it, or delete {file.parent} "
                "to go on with no past batches"
            ) from None

    def _for_replay(self, sample: TrainingSample, old_logprobs: Logprobs) -> TrainingSample:
        has_ratio = replays_with_ratio(self._advantage, sample.advantage)
        return replace(sample, old_logprobs=old_logprobs, has_ratio=has_ratio)

    def _add(self, step: int, batch: list[MiniBatch]) -> None:
        if batch:
            self.buffer.add(step, batch, _bytes_of(batch))


def _is_usable(mini_batch: MiniBatch) -> bool:
    """Whether it has a gradient, and no logprob from a forward pass that overflowed."""
    finite = [np.isfinite(sample.old_logprobs).all() for sample in mini_batch.samples]
    return bool(finite) and all(finite)


def _bytes_of(batch: Sequence[MiniBatch]) -> int:
    samples = [sample for mini_batch in batch for sample in mini_batch.samples]
    return sum(map(len, {sample.prompt for sample in samples})) + sum(
        _SAMPLE_BYTES + len(s.completion) + _mask_of(s).nbytes + 2 * s.engine_logprobs.nbytes
        for s in samples
    )


def _file_of(checkpoint: Path, step: int) -> Path:
    return checkpoint / _FOLDER / f"step-{step:06}.npz"


def _mask_of(sample: TrainingSample) -> NDArray[np.bool_]:
    return np.zeros(0, np.bool_) if sample.loss_mask is None else sample.loss_mask


def _to_arrays(batch: Sequence[MiniBatch]) -> dict[str, Any]:
    samples = [sample for mini_batch in batch for sample in mini_batch.samples]
    prompts = {prompt: n for n, prompt in enumerate(dict.fromkeys(s.prompt for s in samples))}
    episodes = {sample.episode: n for n, sample in enumerate(samples, 1) if sample.episode}
    ragged: dict[str, list[NDArray[Any]]] = {
        "prompts": [decode_tokens(prompt) for prompt in prompts],
        "completions": [decode_tokens(sample.completion) for sample in samples],
        "loss_masks": [_mask_of(sample) for sample in samples],
        "engine_logprobs": [sample.engine_logprobs for sample in samples],
        "old_logprobs": [sample.old_logprobs for sample in samples],
    }
    return {
        "mini_batch_sizes": [len(mini_batch.samples) for mini_batch in batch],
        "divisors": [mini_batch.divisor for mini_batch in batch],
        "prompt_numbers": [prompts[sample.prompt] for sample in samples],
        "episode_numbers": [episodes.get(sample.episode, 0) for sample in samples],
        **{name: [getattr(sample, name) for sample in samples] for name in _SCALARS},
        **{name: np.concatenate(rows) for name, rows in ragged.items()},
        **{f"{name}_lengths": list(map(len, rows)) for name, rows in ragged.items()},
    }


def _from_arrays(arrays: Mapping[str, NDArray[Any]]) -> list[MiniBatch]:
    def rows(name: str) -> list[NDArray[Any]]:
        return np.split(arrays[name], arrays[f"{name}_lengths"].cumsum()[:-1])

    prompts = [row.tobytes() for row in rows("prompts")]
    numbers = arrays["episode_numbers"].tolist()
    episodes = {number: object() for number in numbers if number}
    columns: dict[str, list[Any]] = {
        "prompt": [prompts[number] for number in arrays["prompt_numbers"]],
        "completion": [row.tobytes() for row in rows("completions")],
        "loss_mask": [row if len(row) else None for row in rows("loss_masks")],
        "engine_logprobs": rows("engine_logprobs"),
        "old_logprobs": rows("old_logprobs"),
        "episode": list(map(episodes.get, numbers)),
        **{name: arrays[name].tolist() for name in _SCALARS},
    }
    samples = (
        TrainingSample(**dict(zip(columns, values, strict=True)))
        for values in zip(*columns.values(), strict=True)
    )
    return [
        MiniBatch([next(samples) for _ in range(size)], int(divisor))
        for size, divisor in zip(arrays["mini_batch_sizes"], arrays["divisors"], strict=True)
    ]
