"""The table and the plot, with the same intervals as `vigor compare`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.learning.setups import BASELINE, RECOMMENDED
from benchmarks.learning.training import EVALUATIONS, ROLLOUTS, Result
from vigor_cli.compare.analysis import Curve, Estimate, Findings, analyse

_TARGET = "the baseline's final score"
_DRAWN = {
    RECOMMENDED: "#0072b2",
    "uniform, 128 x 4": "#009e73",
    BASELINE: "#000000",
    "VIGOR": "#d55e00",
}


class Tuned(NamedTuple):
    lr: float
    runs: Sequence[Result]


def findings_of(tuned: Mapping[str, Tuned]) -> Findings:
    marks = np.linspace(0, ROLLOUTS, EVALUATIONS + 1).tolist()
    curves = {
        name: [Curve(marks, marks, run.scores, 0) for run in runs]
        for name, (_, runs) in tuned.items()
    }
    return analyse(curves, ROLLOUTS)


def table(tuned: Mapping[str, Tuned], findings: Findings) -> str:
    """Markdown, best first."""
    lines = [
        "| set-up | final score | against the baseline | rollouts to its final score "
        "| in mixed groups | updates | lr |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, found in sorted(findings.variants.items(), key=lambda v: -(v[1].final.mean or 0)):
        lr, runs = tuned[name]
        cells = [
            name,
            _with_interval(found.final, "{:.3f}".format),
            found.differences["final"].verdict if found.differences else "",
            _with_interval(found.reaches[_TARGET].rollouts, lambda n: f"{n / ROLLOUTS:.0%}"),
            f"{fmean(run.mixed_share for run in runs):.0%}",
            f"{fmean(run.steps for run in runs):.0f}",
            f"{lr:g}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _with_interval(estimate: Estimate, shown: Callable[[float], str]) -> str:
    if estimate.mean is None:
        return "not reached"
    low, high = ("more" if edge is None else shown(edge) for edge in (estimate.low, estimate.high))
    return f"{shown(estimate.mean)} ({low} to {high})"


def plot(by_regime: Mapping[str, Findings], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (regime, findings) in zip(
        figure.subplots(1, len(by_regime)), by_regime.items(), strict=True
    ):
        thousands = np.array(findings.grid) / 1000
        for name, found in findings.variants.items():
            mean, low, high = np.array([(p.mean, p.low, p.high) for p in found.curve]).T
            if name in _DRAWN:
                axes.plot(thousands, mean, color=_DRAWN[name], label=name, zorder=3)
                axes.fill_between(thousands, low, high, color=_DRAWN[name], alpha=0.15, lw=0)
            else:
                axes.plot(thousands, mean, color="0.75", lw=0.8)
        axes.plot([], color="0.75", lw=0.8, label="the other set-ups")
        axes.axhline(findings.targets[_TARGET], color="0.3", lw=0.8, ls=":")
        axes.set(title=regime, xlabel="generated rollouts (thousands)", ylabel="held-out pass rate")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
