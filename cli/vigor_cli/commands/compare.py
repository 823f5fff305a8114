"""`vigor compare CONFIG --variant A --variant B --seeds N`. Run again, it resumes."""

import argparse
from pathlib import Path

from vigor_cli.arguments import add_config_arguments
from vigor_cli.commands.train import launch_training
from vigor_cli.compare.analysis import Curve, analyse
from vigor_cli.compare.presentation import as_text, write_files
from vigor_cli.compare.variants import ComparisonPlan, Variant, default_budget
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store.folder import RunFolder

MAX_SEEDS = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        help="a strategy's name, or 'NAME: section.key=VALUE ...'. The first is the baseline",
    )
    parser.add_argument("--seeds", type=int, default=5, help="runs of each variant. Default: 5")
    parser.add_argument("--evaluations", type=int, default=10, help="of each run. Default: 10")
    parser.add_argument("--out", type=Path, help="Default: run.dir, with -compare appended")
    parser.add_argument(
        "--discard-weights",
        action="store_true",
        help="remove each finished run's model and checkpoints; it then cannot be lengthened",
    )


def run(args: argparse.Namespace) -> int:
    comparison = _comparison(args)
    runs = comparison.runs()
    curves: dict[str, list[Curve]] = {variant.name: [] for variant in comparison.variants}
    for number, planned in enumerate(runs, 1):
        print(f"run {number} of {len(runs)}: {planned.variant}, {planned.folder.name}", flush=True)
        if status := launch_training(comparison.config, planned.overrides):
            return status
        folder = RunFolder(planned.folder)
        if args.discard_weights:
            folder.discard_weights()
        curves[planned.variant].append(Curve.of(folder.metrics.read()))
    findings = analyse(curves, comparison.budget)
    page = write_files(findings, comparison.folder)
    print(f"\n{as_text(findings)}\n\nThe curves are in {page}")
    return 0


def _comparison(args: argparse.Namespace) -> ComparisonPlan:
    config = load_config(args.config, args.overrides)
    if not config.data.eval_sets:
        raise VigorError("variants are compared on held-out reward, so set data.eval")
    if not 1 <= args.seeds <= MAX_SEEDS or args.evaluations < 1:
        raise VigorError(f"--seeds must be 1 to {MAX_SEEDS}, and --evaluations at least 1")
    return ComparisonPlan(
        config=args.config,
        overrides=args.overrides,
        variants=[Variant.parse(text) for text in args.variant],
        seeds=range(config.run.seed, config.run.seed + args.seeds),
        budget=default_budget(config),
        evaluations=args.evaluations,
        folder=(args.out or Path(f"{config.run.dir}-compare")).absolute(),
    )
