"""`vigor export RUN --output DIR`: makes a loadable model of one of a run's checkpoints."""

import argparse
from pathlib import Path

from vigor_cli.exporting import export
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store import files
from vigor_trainer.store.folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder; the run may still be going")
    parser.add_argument("--step", type=int, help="of a checkpoint. Default: the newest")
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument(
        "--adapter-only", action="store_true", help="for a LoRA run: leave out the merged model"
    )
    parser.epilog = "If the run's base model has moved, give its place as --model.name FOLDER."
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> int:
    folder, output = RunFolder(args.run), args.output.expanduser().resolve()
    if folder.record() is None:
        raise VigorError(f"{folder.path} is not a run folder: it has no run.json")
    step = folder.checkpoints.choose(args.step)
    config = load_config(folder.config, args.overrides)
    if args.adapter_only and not config.trainer.lora:
        raise VigorError(f"{folder.path} was trained without trainer.lora, so it has no adapter")
    with files.writing(output):
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise VigorError(f"--output: {output} is not empty; choose another, or remove it")

    print(f"exporting step {step} of {folder.path}", flush=True)
    export(config, folder.checkpoints.folder(step), output, adapter_only=args.adapter_only)
    print(f"the {'adapter' if args.adapter_only else 'model'} of step {step} is in {output}")
    if config.trainer.lora and not args.adapter_only:
        print(f"its adapter is in {output / 'adapter'}")
    return 0
