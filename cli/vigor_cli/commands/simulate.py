"""`vigor simulate RUN_OR_TRACE [--variant V]...`."""

import argparse
import json
import math
from itertools import islice
from pathlib import Path

import numpy as np

from vigor_cli import simulate
from vigor_cli.compare.presentation import aligned
from vigor_cli.compare.variants import MAX_VARIANTS, Variant
from vigor_cli.simulate.prediction import Predicted, predict
from vigor_cli.simulate.timing import Timing
from vigor_cli.simulate.traces import ASSUMED_LENGTH, read_trace
from vigor_core import Recipe
from vigor_core.selectors import SELECTORS
from vigor_core.simulation.recording import Recording
from vigor_core.simulation.world import worlds
from vigor_core.strategies import FOR_TRAINING
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store.step_log import StepLog

_MOST_DEFAULT_STEPS = 50
_DEFAULT_EPOCHS = 3
_BOUNDS = {
    "steps": (1, 100_000),
    "repeats": (3, 1000),
    "engines": (1, 100_000),
    **dict.fromkeys(("decode_ms", "sequence_ms", "train_ms"), (0, 100_000)),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a run's folder, or a trace of rewards")
    add("--variant", action="append", help="as for `vigor compare`. Default: every method")
    add("--config", type=Path, help="what variants start from. Default: the run's own config")
    add("--steps", type=int, help=f"to simulate. Default: the run's, up to {_MOST_DEFAULT_STEPS}")
    add("--repeats", type=int, default=8, help="simulated runs of each variant. Default: 8")
    add("--engines", type=int, default=1, help="that share the rollouts. Default: 1")
    add("--decode-ms", type=float, default=8.0, help="for a decoding step. Default: 8")
    add("--sequence-ms", type=float, default=0.04, help="more for each sequence. Default: 0.04")
    add("--train-ms", type=float, default=0.05, help="for each trained token. Default: 0.05")
    add("--json", action="store_true", help="print JSON in place of the table")
    parser.epilog = "--section.key VALUE changes the config for every variant."
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    _check_bounds(args)
    is_run = args.source.is_dir()
    observations, lengths_assumed = read_trace(
        args.source / "history.jsonl" if is_run else args.source
    )
    default = (
        args.source / "config.toml" if is_run else Path(simulate.__file__).with_name("trace.toml")
    )
    config = args.config or default
    threshold = load_config(config, args.overrides).batch.success_threshold
    recording = Recording(observations, threshold)
    overrides = _fitted_to(recording, config, args.overrides)
    recipes = _recipes(config, overrides, args.variant, is_run)

    timing = Timing(
        args.decode_ms / 1e3, args.sequence_ms / 1e3 / args.engines, args.train_ms / 1e3
    )
    if is_run:
        timing = timing.fitted(observations, StepLog(args.source / "metrics.jsonl").read())
    epoch = len(recording.ids) / next(iter(recipes.values())).groups
    usual_steps = recording.steps if is_run else math.ceil(_DEFAULT_EPOCHS * epoch)
    steps = args.steps or min(usual_steps, _MOST_DEFAULT_STEPS)
    drawn = list(islice(worlds(recording, np.random.default_rng(0)), args.repeats))
    found = {name: predict(recipe, drawn, steps, timing) for name, recipe in recipes.items()}

    notes = _notes(recording, steps, is_run, lengths_assumed)
    if args.json:
        figures = {name: {k: v._asdict() for k, v in own.items()} for name, own in found.items()}
        print(json.dumps({"steps": steps, "variants": figures, "notes": notes}, indent=2))
    else:
        print(_table(found), "", *notes, sep="\n")


def _check_bounds(args: argparse.Namespace) -> None:
    for name, (least, most) in _BOUNDS.items():
        if (value := getattr(args, name)) is not None and not least <= value <= most:
            raise VigorError(f"--{name.replace('_', '-')} must be from {least} to {most:,}")
    if len(args.variant or []) > MAX_VARIANTS:
        raise VigorError(f"give --variant at most {MAX_VARIANTS} times")


def _fitted_to(recording: Recording, config: Path, overrides: list[str]) -> list[str]:
    """A batch no larger than the trace, unless the user asks for one."""
    prompts = min(load_config(config).batch.prompts, len(recording.ids))
    return [f"--batch.prompts={prompts}", *overrides]


def _recipes(
    config: Path, overrides: list[str], given: list[str] | None, is_run: bool
) -> dict[str, Recipe]:
    by_history = (
        f"uniform+{s}: strategy.name=uniform selector.name={s}" for s in SELECTORS if s != "shuffle"
    )
    usual = [*["recorded:"] * is_run, *FOR_TRAINING, *by_history]
    recipes: dict[str, Recipe] = {}
    for variant in map(Variant.parse, given or usual):
        if variant.name in recipes:
            raise VigorError(f"two variants are named {variant.name}")
        try:
            recipes[variant.name] = load_config(config, [*overrides, *variant.overrides]).recipe()
        except VigorError as error:
            # Some of the usual variants may not go with the config's filter or advantage.
            if given:
                raise VigorError(f"--variant {variant.name}: {error}") from None
    return recipes


def _table(found: dict[str, dict[str, Predicted]]) -> str:
    rows = [["a step of", "rollouts", "tokens", "mixed groups", "seconds", "round by round"]]
    for name, figures in found.items():
        rows.append([name, *map(_shown, figures.values())])
    return aligned(rows)


def _shown(figure: Predicted) -> str:
    form = ",.0f" if figure.mean >= 100 else ".1f"
    return f"{figure.mean:{form}}" + (f" +-{figure.error:{form}}" if figure.error > 1e-9 else "")


def _notes(recording: Recording, steps: int, is_run: bool, lengths_assumed: bool) -> list[str]:
    notes = [
        "This predicts cost, not learning: more mixed groups need not mean faster learning.",
        f"Means over {steps} steps on {len(recording.ids):,} prompts. One run of that length "
        "should fall within +- 19 times in 20.",
        "Seconds are rough, and +- leaves out their model's error. The first column assumes that "
        "look-ahead hides every round; the second, none.",
        "Speeds are fitted to the run's own steps."
        if is_run
        else "Speeds are assumed: see --engines, --decode-ms, --sequence-ms and --train-ms.",
    ]
    if lengths_assumed:
        notes.append(f"The trace lacks lengths: log-normal ones of mean {ASSUMED_LENGTH} stand in.")
    if len(recording.size) < 2 * len(recording.ids) and recording.steps > 1:
        notes.append(
            "Few prompts were seen twice. Selectors here draw on the seen ones alone, so they meet "
            "prompts again sooner, and gain more, than they would on all your data."
        )
    return notes
