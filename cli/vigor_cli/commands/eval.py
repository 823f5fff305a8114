"""`vigor eval CONFIG`: scores a model on the sets of `data.eval`."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vigor_cli.exporting import export
from vigor_cli.launching import add_config_arguments, launch, launched_urls
from vigor_proto import VigorError
from vigor_trainer.config import Config, load_config
from vigor_trainer.evaluation import evaluate_once
from vigor_trainer.inputs import check_agent_files, check_data, check_files, check_model
from vigor_trainer.store import files
from vigor_trainer.store.folder import RunFolder


@dataclass(frozen=True)
class _ScoredWeights:
    """The weights to score."""

    name: str
    reason: str
    overrides: list[str]
    """Config overrides that select these weights as the model."""


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--model",
        help="a name, or the folder of a model or an adapter. Default: the run's latest weights",
    )
    which.add_argument("--step", type=int, help="score the run's checkpoint of this step")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument(
        "--output", type=Path, help="write every completion to this JSON Lines file"
    )
    parser.add_argument("--scored-as", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    if not config.data.eval_sets:
        raise VigorError("there is nothing to score: set data.eval, or give --data.eval FILE")
    if urls := launched_urls(config):
        name = args.scored_as or config.model.name
        evaluate_once(config, urls, name=name, as_json=args.json, output=args.output)
        return 0
    check_files(config, training=False)
    check_agent_files(config)
    check_data(config, training=False)
    logs = config.run.dir / "logs" / "eval"
    with _chosen(config, args, logs) as choice:
        overrides = [*args.overrides, *choice.overrides]
        config = load_config(args.config, overrides)
        check_model(config.model.name)
        if choice.reason and not args.json:
            print(f"scoring {choice.reason}", flush=True)
        flags = ["--json"] * args.json + ([f"--output={args.output}"] if args.output else [])
        arguments = ["eval", str(args.config.absolute()), f"--scored-as={choice.name}", *flags]
        return launch(config, [*arguments, *overrides], logs, processes=1)


@contextlib.contextmanager
def _chosen(config: Config, args: argparse.Namespace, scratch: Path) -> Iterator[_ScoredWeights]:
    """A checkpoint is exported to a folder under `scratch`, which lasts as long as this context."""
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
        yield _ScoredWeights(str(checkpoint), f"the run's checkpoint of step {step}", overrides)


def _choice_without_export(
    config: Config, args: argparse.Namespace, folder: RunFolder
) -> _ScoredWeights | None:
    if not config.starts_engines:
        if args.model or args.step is not None:
            raise VigorError(
                "engines that are given by URL are scored as they are, so --model and --step "
                "cannot apply; leave out allocator.url and engine.url to have one started"
            )
        return _ScoredWeights(config.model.name, "", [])
    if args.model:
        return _ScoredWeights(args.model, "", _serving(args.model))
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
            return _ScoredWeights(str(folder.adapter), reason, overrides)
        # A LoRA run without adapter/ has its update rounded in model/, and exact in a checkpoint.
        if not (trained.trainer.lora and finished_step in folder.checkpoints.steps()):
            return _ScoredWeights(str(folder.model), reason, _serving(folder.model))
    if not is_named and folder.checkpoints.steps():
        return None
    reason = "" if is_named else f"the untrained model, since {folder.path} holds no weights"
    model = config.model
    return _ScoredWeights(
        str(model.adapter or model.name), reason, _serving(model.name, model.adapter)
    )


def _serving(model: str | Path, adapter: str | Path | None = None) -> list[str]:
    # `load_config` takes `trainer.lora` from the adapter, and the engines are started to suit it.
    return [f"--model.name={model}", f"--model.adapter={adapter or 'null'}", "--trainer.lora=null"]
