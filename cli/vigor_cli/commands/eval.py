"""`vigor eval CONFIG`: scores a model on the sets of `data.eval`."""

import argparse
from pathlib import Path

from vigor_cli.launching import add_config_arguments, launch, launched_urls
from vigor_proto import VigorError
from vigor_trainer.config import Config, load_config
from vigor_trainer.evaluation import evaluate_once
from vigor_trainer.inputs import check_files, check_model
from vigor_trainer.store.folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--model", help="a name or folder. Default: the run's model, or else the config's"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument(
        "--output", type=Path, help="write every completion to this JSON Lines file"
    )


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    if not config.data.eval_sets:
        raise VigorError("there is nothing to score: set data.eval, or give --data.eval FILE")
    if urls := launched_urls(config):
        evaluate_once(config, urls, as_json=args.json, output=args.output)
        return 0
    overrides = [*args.overrides, *_model_override(config, args)]
    config = load_config(args.config, overrides)
    check_files(config, training=False)
    check_model(config.model.name)
    flags = ["--json"] * args.json + ([f"--output={args.output}"] if args.output else [])
    arguments = ["eval", str(args.config.absolute()), *flags, *overrides]
    return launch(config, arguments, config.run.dir / "logs" / "eval", processes=1)


def _model_override(config: Config, args: argparse.Namespace) -> list[str]:
    if args.model and not config.starts_engines:
        raise VigorError(
            "engines that are given by URL are scored as they are, so --model cannot apply; "
            "leave out allocator.url and engine.url to have one started"
        )
    if args.model:
        return [f"--model.name={args.model}"]
    trained = RunFolder(config.run.dir).model
    is_named = any(override.startswith("--model.name") for override in args.overrides)
    use_trained = config.starts_engines and trained.is_dir() and not is_named
    return [f"--model.name={trained}"] if use_trained else []
