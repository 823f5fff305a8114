"""Which weights `--model` and `--step` name, for `vigor eval` and `vigor sample`."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vigor_cli.exporting import export
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.store import files
from vigor_trainer.store.folder import RunFolder


@dataclass(frozen=True)
class ChosenWeights:
    name: str
    reason: str
    overrides: list[str]
    """Config overrides that select these weights as the model."""


@contextlib.contextmanager
def chosen_weights(
    config: Config, args: argparse.Namespace, scratch: Path
) -> Iterator[ChosenWeights]:
    """With neither flag, the run's latest weights.

    A checkpoint is exported to a folder under `scratch`, which lasts as long as this context.
    """
    folder = RunFolder(config.run.dir)
    if choice := _choice_without_export(config, args, folder):
        yield choice
        return
    step = folder.checkpoints.choose(args.step)
    checkpoint, trained = folder.checkpoints.folder(step), folder.config_of_weights(config)
    with files.writing(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".weights-", dir=scratch)
    with temporary as parent:
        weights, is_lora = Path(parent, checkpoint.name), bool(trained.trainer.lora)
        export(trained, checkpoint, weights, adapter_only=is_lora)
        overrides = _serving(trained.model.name, weights) if is_lora else _serving(weights)
        yield ChosenWeights(str(checkpoint), f"the run's checkpoint of step {step}", overrides)


def _choice_without_export(
    config: Config, args: argparse.Namespace, folder: RunFolder
) -> ChosenWeights | None:
    if not config.starts_engines:
        if args.model or args.step is not None:
            raise VigorError(
                "engines that are given by URL are used as they are, so --model and --step "
                "cannot apply; leave out allocator.url and engine.url to have one started"
            )
        return ChosenWeights(config.model.name, "", [])
    if args.model:
        return ChosenWeights(args.model, "", _serving(args.model))
    if args.step is not None:
        return None
    record = folder.record()
    finished_step = record.finished_step if record else None
    is_named = any(flag.startswith(("--model.name", "--model.adapter")) for flag in args.overrides)
    if not is_named and finished_step and folder.model.is_dir():
        reason = f"the run's final model, of step {finished_step}"
        trained = folder.config_of_weights(config)
        if trained.trainer.lora and folder.adapter.is_dir():
            overrides = _serving(trained.model.name, folder.adapter)
            return ChosenWeights(str(folder.adapter), reason, overrides)
        # A LoRA run without adapter/ has its update rounded in model/, and exact in a checkpoint.
        if not (trained.trainer.lora and finished_step in folder.checkpoints.steps()):
            return ChosenWeights(str(folder.model), reason, _serving(folder.model))
    if not is_named and folder.checkpoints.steps():
        return None
    reason = "" if is_named else f"the untrained model, since {folder.path} holds no weights"
    model = config.model
    return ChosenWeights(
        str(model.adapter or model.name), reason, _serving(model.name, model.adapter)
    )


def _serving(model: str | Path, adapter: str | Path | None = None) -> list[str]:
    # `load_config` takes `trainer.lora` from the adapter, and the engines are started to suit it.
    return [f"--model.name={model}", f"--model.adapter={adapter or 'null'}", "--trainer.lora=null"]
