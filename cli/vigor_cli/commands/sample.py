"""`vigor sample CONFIG --output FILE`: its flags. The work is in `vigor_cli.sampling`."""

import argparse
from pathlib import Path

from vigor_cli.arguments import add_config_arguments


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="JSON Lines: each training row, with pass_rate, rollouts and correct_completions. "
        "Run the command again to resume",
    )
    parser.add_argument(
        "--rollouts", type=int, default=16, metavar="N", help="the most for a row. Default: 16"
    )
    parser.add_argument(
        "--until-correct", type=int, metavar="K", help="stop on a row at K correct completions"
    )
    parser.add_argument(
        "--keep",
        metavar="LOW:HIGH",
        help="write only rows whose pass rate is in this band, ends included, and stop on each as "
        "soon as that is decided",
    )
    parser.add_argument(
        "--confidence",
        type=float,
        metavar="C",
        help="how sure --keep must be that all N rollouts would decide the same. Default: 0.98",
    )
    parser.add_argument(
        "--sft",
        type=Path,
        metavar="FILE",
        help="also write the correct completions as prompt and completion pairs, for fine-tuning",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--model", help="a name, or the folder of a model or an adapter. Default: the config's"
    )
    which.add_argument("--step", type=int, help="sample the run's checkpoint of this step")
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if not args.launched:
        print(f"checking {args.config}, its data and its model", flush=True)
    # Imported late, so that the line above comes at once.
    from vigor_cli import sampling

    return sampling.sample_as_client(args) if args.launched else sampling.launch_sampling(args)
