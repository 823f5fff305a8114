"""`vigor eval CONFIG`: scores a model on the sets of `data.eval`."""

import argparse
from pathlib import Path

from vigor_cli.arguments import add_config_arguments
from vigor_cli.launching import launch, launched_urls
from vigor_cli.weights import chosen_weights
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.evaluation import evaluate_once
from vigor_trainer.inputs import check_agent_files, check_data, check_files, check_model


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
    if not args.json:
        print(f"checking {args.config} and its data", flush=True)
    check_files(config, training=False)
    check_agent_files(config)
    check_data(config, training=False)
    logs = config.run.dir / "logs" / "eval"
    with chosen_weights(config, args, logs) as choice:
        overrides = [*args.overrides, *choice.overrides]
        config = load_config(args.config, overrides)
        check_model(config.model.name)
        if choice.reason and not args.json:
            print(f"scoring {choice.reason}", flush=True)
        flags = ["--json"] * args.json + ([f"--output={args.output}"] if args.output else [])
        arguments = ["eval", str(args.config.absolute()), f"--scored-as={choice.name}", *flags]
        return launch(config, [*arguments, *overrides], logs, processes=1)
