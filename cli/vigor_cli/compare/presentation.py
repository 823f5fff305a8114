"""The findings as text for a terminal, as a page with curves, and as JSON."""

from dataclasses import asdict, astuple
from pathlib import Path

from vigor_cli.compare.analysis import FEWEST_SEEDS_FOR_A_VERDICT, Estimate, Findings
from vigor_trainer.report.page import write_page
from vigor_trainer.store.files import write_versioned

Table = list[list[str]]

_MEASURES = {"final": "final score", "average": "average score over the budget"}


def as_text(findings: Findings) -> str:
    tables = [f"{title}\n{aligned(table)}" for title, table in _tables(findings).items()]
    return "\n\n".join([_heading(findings), *tables, "\n".join(_verdicts(findings))])


def write_files(findings: Findings, folder: Path) -> Path:
    """Writes `results.json` and the page, and returns the page's path."""
    write_versioned(folder / "results.json", asdict(findings))
    title = " against ".join(findings.variants)
    variants = [
        {
            "label": name,
            "total_rollouts": findings.grid,
            "total_s": result.seconds,
            "y": [point.mean for point in result.curve],
            "low": [point.low for point in result.curve],
            "high": [point.high for point in result.curve],
        }
        for name, result in findings.variants.items()
    ]
    data = {
        "title": title,
        "heading": _heading(findings),
        "verdicts": _verdicts(findings),
        "tables": list(_tables(findings).items()),
        "variants": variants,
    }
    write_page(folder / "compare.html", title, ["comparison.js"], data)
    return folder / "compare.html"


def _heading(findings: Findings) -> str:
    return (
        f"{findings.seeds} seed{'s' * (findings.seeds > 1)} of {findings.grid[-1]:,.0f} generated "
        f"rollouts each; the baseline is {next(iter(findings.variants))}. "
        "Brackets and bands are 95% intervals over seeds."
    )


def _tables(findings: Findings) -> dict[str, Table]:
    scores = [["variant", "at the start", "final", "average", "seconds", "look-ahead discards"]]
    for name, result in findings.variants.items():
        figures = (result.curve[0], result.final, result.average)
        costs = (f"{result.seconds[-1]:,.0f}", f"{result.discarded_rollouts:,.0f}")
        scores.append([name, *(_shown(figure, ".3f") for figure in figures), *costs])
    tables = {"Held-out reward": scores}
    for target, value in findings.targets.items():
        rows = [["variant", "rollouts", "seconds", "runs that got there"]]
        for name, result in findings.variants.items():
            reach = result.reaches[target]
            costs = (_shown(reach.rollouts, ",.0f"), _shown(reach.seconds, ",.0f"))
            rows.append([name, *costs, f"{reach.seeds} of {findings.seeds}"])
        tables[f"To {target} ({value:.3f})"] = rows
    return tables


def _verdicts(findings: Findings) -> list[str]:
    baseline = next(iter(findings.variants))
    sentences = []
    for name, result in findings.variants.items():
        for measure, difference in result.differences.items():
            claim = f"{name} has a {difference.verdict} {_MEASURES[measure]} than {baseline}"
            if difference.verdict == "undecided":
                claim = f"The seeds cannot tell {name} from {baseline} in {_MEASURES[measure]}"
            sentences.append(f"{claim}: {_shown(difference.estimate, '+.3f')}.")
    sentences.append(
        "These differences are paired by seed, and their intervals hold jointly at 95%."
    )
    if findings.seeds < FEWEST_SEEDS_FOR_A_VERDICT:
        sentences.append(f"A verdict needs at least {FEWEST_SEEDS_FOR_A_VERDICT} seeds.")
    if not findings.targets:
        sentences.append("The baseline did not improve, so there is no target to reach.")
    return sentences


def _shown(estimate: Estimate, form: str) -> str:
    mean, low, high = ("not reached" if v is None else format(v, form) for v in astuple(estimate))
    return mean if estimate.mean is None or estimate.low is None else f"{mean} [{low}, {high}]"


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
