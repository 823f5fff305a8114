"""Turns runs into what the page shows: a summary, curves and shares."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from vigor_trainer.report.charts import Chart, Series, colour, line_chart
from vigor_trainer.report.runs import Line, Run

_PHASES = ("generate", "train", "push", "eval", "checkpoint", "replay")
_MOST_SIZE_BANDS = 8
LineValue = Callable[[Line], float | None]


@dataclass(frozen=True)
class Shares:
    """One stacked bar for each run."""

    title: str
    legend: list[str]
    bars: dict[str, list[tuple[float, str]]]
    """For each entry of the legend, its share and its amount in words."""


def summary(run: Run) -> dict[str, str]:
    last = run.lines[-1] if run.lines else {}
    rollouts = last.get("total_rollouts", 0)
    columns = {
        "strategy": run.config.get("strategy", {}).get("name", ""),
        "steps": f"{last.get('step', 0):,}",
        "rollouts": f"{rollouts:,}",
        "time in steps": duration(last.get("total_s", 0)),
        "training reward": _first_to_last(run.values("reward")),
        "held-out reward": _first_to_last(run.values("eval_reward")),
        "wasted rollouts": f"{sum(run.values('wasted_rollouts')) / rollouts:.0%}"
        if rollouts
        else "",
    }
    if audited := sum(run.values("audit_prompts")):
        columns["pruned, yet mixed"] = (
            f"{sum(run.values('audit_mixed')) / audited:.0%} of {audited:,}"
        )
    return columns


def duration(seconds: float) -> str:
    unit, size = _time_unit(seconds)
    return f"{seconds / size:.3g} {unit}"


def reward_charts(runs: Sequence[Run]) -> list[Chart]:
    unit, size = _time_unit(max(max(run.values("total_s"), default=0) for run in runs))
    axes: dict[str, LineValue] = {
        "steps": _key("step"),
        "generated rollouts": _key("total_rollouts"),
        f"time ({unit})": lambda line: line["total_s"] / size,
    }
    charts = (
        line_chart(
            f"Against {label}",
            label,
            _series(runs, x, _key("reward")) + _series(runs, x, _key("eval_reward"), marked=True),
        )
        for label, x in axes.items()
    )
    return [chart for chart in charts if chart]


def part_charts(runs: Sequence[Run]) -> list[Chart]:
    """A chart for each part of the reward. None if it has only one."""
    names = dict.fromkeys(name for run in runs for parts in run.values("rewards") for name in parts)
    values = {f"Part: {name}": _part(name) for name in names}
    return _by_step(runs, values) if len(values) > 1 else []


def evaluation_charts(runs: Sequence[Run]) -> list[Chart]:
    """A chart for each set and measure. None for one set at @1, which the reward charts show."""
    scored = (sets for run in runs for sets in run.values("eval"))
    pairs = {(name, measure): None for sets in scored for name in sets for measure in sets[name]}
    if all(measure.endswith("@1") for _, measure in pairs) and len(dict(pairs.keys())) <= 1:
        return []
    values = {f"{name}: {measure}": _score(name, measure) for name, measure in pairs}
    return _by_step(runs, values, marked=True)


def rollout_charts(runs: Sequence[Run]) -> list[Chart]:
    values = {
        "Wasted rollouts (%)": _percent("wasted_rollouts", "generated_rollouts"),
        "Mixed groups (%)": _percent("mixed_groups", "groups"),
        "Tokens in a rollout": _ratio("tokens", "generated_rollouts"),
        "Turns in an episode": _key("turns"),
        "Episodes ended by a limit (%)": _ended_by_limits,
        "Audit: pruned, yet mixed (%)": _percent("audit_mixed", "audit_prompts"),
    }
    return _by_step(runs, values)


def health_charts(runs: Sequence[Run]) -> list[Chart]:
    values = {
        "Seconds a step": _key("step_s"),
        "Engine–trainer logprob gap": _key("logprob_gap"),
        "Gradient norm": _key("grad_norm"),
        "Entropy": _key("entropy"),
    }
    return _by_step(runs, values)


def time_shares(runs: Sequence[Run]) -> Shares:
    totals = {run.name: _summed(run.values("time")) for run in runs}
    has_replay = any(parts["replay"] for parts in totals.values())
    phases = [phase for phase in _PHASES if phase != "replay" or has_replay]
    return _shares("Where the time went", phases, totals, duration)


def size_shares(runs: Sequence[Run]) -> Shares:
    counts = {run.name: _summed(run.values("group_sizes")) for run in runs}
    sizes = sorted({int(size) for of_run in counts.values() for size in of_run})
    width = max(1, -(-len(sizes) // _MOST_SIZE_BANDS))
    bands = {
        _span(band): band for i in range(0, len(sizes), width) if (band := sizes[i : i + width])
    }
    totals = {
        name: {label: sum(of_run[str(size)] for size in band) for label, band in bands.items()}
        for name, of_run in counts.items()
    }
    return _shares("Group sizes", list(bands), totals, lambda count: f"{count:,.0f} groups")


def _span(sizes: list[int]) -> str:
    return str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]}–{sizes[-1]}"


def _summed(tables: list[dict[str, float]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for table in tables:
        total.update(table)
    return total


def _shares(
    title: str,
    legend: list[str],
    totals: Mapping[str, Mapping[str, float]],
    in_words: Callable[[float], str],
) -> Shares:
    bars = {
        name: [(parts[key] / whole, in_words(parts[key])) for key in legend]
        for name, parts in totals.items()
        if (whole := sum(parts[key] for key in legend))
    }
    return Shares(title, legend, bars)


def _by_step(
    runs: Sequence[Run], values: dict[str, LineValue], marked: bool = False
) -> list[Chart]:
    charts = (
        line_chart(title, "steps", _series(runs, _key("step"), y, marked))
        for title, y in values.items()
    )
    return [chart for chart in charts if chart]


def _series(runs: Sequence[Run], x: LineValue, y: LineValue, marked: bool = False) -> list[Series]:
    return [
        Series(
            colour(number),
            [(x(line) or 0, value) for line in run.lines if (value := y(line)) is not None],
            marked,
        )
        for number, run in enumerate(runs)
    ]


def _key(name: str) -> LineValue:
    return lambda line: line.get(name)


def _score(name: str, measure: str) -> LineValue:
    return lambda line: line.get("eval", {}).get(name, {}).get(measure)


def _part(name: str) -> LineValue:
    return lambda line: line.get("rewards", {}).get(name)


def _ratio(part: str, whole: str, scale: float = 1) -> LineValue:
    return lambda line: (
        scale * line[part] / line[whole] if part in line and line.get(whole) else None
    )


def _percent(part: str, whole: str) -> LineValue:
    return _ratio(part, whole, 100)


def _ended_by_limits(line: Line) -> float | None:
    ends = line.get("ends")
    return 100 * (1 - ends.get("done", 0) / sum(ends.values())) if ends else None


def _first_to_last(values: list[float]) -> str:
    return " → ".join(f"{value:.3f}" for value in values[:1] + values[1:][-1:])


def _time_unit(seconds: float) -> tuple[str, int]:
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 180 else ("s", 1)
