"""From five seeds' curves to tables and a picture, with the intervals of `vigor compare`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np

from benchmarks.learning.policy import Quality
from benchmarks.learning.results import Point
from vigor_cli.compare.analysis import Estimate, Floats, estimate

Runs = Sequence[Sequence[Point]]
"""One set-up's curves, in the order of the seeds."""

MATCHED = ("pass_at_1", "pass_at_8")
_COLOURS = ("#000000", "#009e73", "#d55e00", "#0072b2", "#999999")


def values_at(runs: Runs, field: str, rollouts: float | Floats) -> Floats:
    """Each run's `field` after so many rollouts, interpolated between evaluations."""
    return np.array(
        [
            np.interp(rollouts, [p.rollouts for p in run], [getattr(p, field) for p in run])
            for run in runs
        ]
    )


def rollouts_to_match(runs: Runs, baseline: Runs, budget: int) -> Estimate:
    """When the mean pass@1 and pass@8 are first both as high as the baseline's after `budget`.

    The interval is when the two edges of the 95% band of the differences, paired by seed, are.
    """
    grid = _grid(runs)
    bands = [
        _band(values_at(runs, field, grid) - values_at(baseline, field, budget)[:, None])
        for field in MATCHED
    ]
    mean, low, high = (
        float(grid[met.argmax()]) if met.any() else None for met in np.min(bands, 0) >= 0
    )
    return Estimate(mean, high, low)


def cost_table(by_setup: Mapping[str, Runs], budget: int) -> str:
    """What each set-up spent to match the first one's final quality."""
    (name, baseline), *rivals = by_setup.items()
    rows = [[name, "100%", *_state(baseline, budget)]]
    for name, runs in rivals:
        needed = rollouts_to_match(runs, baseline, budget)
        if needed.mean is None:
            end = _grid(runs)[-1]
            rows.append([name, f"not by {end / budget:.0%}", *_state(runs, end)])
        else:
            rows.append([name, _share(needed, budget), *_state(runs, needed.mean)])
    heads = ["rollouts", "tokens", "updates", "CPU seconds", "pass@1", "pass@8", "entropy"]
    return markdown(["set-up", *heads], rows)


def share_cell(runs: Runs, baseline: Runs, budget: int) -> str:
    needed = rollouts_to_match(runs, baseline, budget)
    return (
        f"not by {_grid(runs)[-1] / budget:.0%}" if needed.mean is None else _share(needed, budget)
    )


def mean_cell(by_seed: Floats) -> str:
    mean, _, high = astuple(estimate(by_seed))
    return f"{mean:.2f} ± {high - mean:.2f}"


def quality_cell(runs: Runs, field: str, rollouts: float) -> str:
    return mean_cell(values_at(runs, field, rollouts))


def difference_cell(runs: Runs, baseline: Runs, field: str, rollouts: float) -> str:
    """Paired by seed."""
    differences = values_at(runs, field, rollouts) - values_at(baseline, field, rollouts)
    mean, _, high = astuple(estimate(differences))
    return f"{round(mean, 2) or 0:+.2f} ± {high - mean:.2f}"


def quality_cells(runs: Runs, rollouts: float) -> list[str]:
    return [quality_cell(runs, field, rollouts) for field in Quality._fields]


def markdown(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def plot(by_regime: Mapping[str, Mapping[str, Runs]], budget: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.4), layout="constrained")
    panels = figure.subplots(len(MATCHED), len(by_regime), sharex=True, squeeze=False)
    for column, (regime, by_setup) in zip(panels.T, by_regime.items(), strict=True):
        for axes, field in zip(column, MATCHED, strict=True):
            for (name, runs), colour in zip(by_setup.items(), _COLOURS, strict=False):
                grid = _grid(runs)
                mean, low, high = _band(values_at(runs, field, grid))
                axes.plot(100 * grid / budget, mean, color=colour, label=name)
                axes.fill_between(100 * grid / budget, low, high, color=colour, alpha=0.12, lw=0)
            target = values_at(next(iter(by_setup.values())), field, budget).mean()
            axes.axhline(target, color="0.3", lw=0.8, ls=":")
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set(title=regime)
        column[-1].set(xlabel="generated rollouts, % of plain GRPO's", xlim=(0, 100))
    for axes, field in zip(panels[:, 0], MATCHED, strict=True):
        axes.set(ylabel=f"held-out {field.replace('_at_', '@')}")
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _grid(runs: Runs) -> Floats:
    return np.linspace(0, min(run[-1].rollouts for run in runs), 401)


def _band(values: Floats) -> Floats:
    """From [seed, point] to [mean, low or high, point]."""
    return np.array([astuple(estimate(column)) for column in values.T]).T


def _share(needed: Estimate, budget: int) -> str:
    mean, low, high = ("more" if n is None else f"{n / budget:.0%}" for n in astuple(needed))
    return f"{mean} ({low} to {high})"


def _state(runs: Runs, rollouts: float) -> list[str]:
    formats = {"tokens": ",.0f", "updates": ".0f", "seconds": ".1f"}
    return [
        format(values_at(runs, field, rollouts).mean(), formats.get(field, ".2f"))
        for field in Point._fields[1:]
    ]
