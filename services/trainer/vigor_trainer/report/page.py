"""Renders the page. Autoescaping keeps prompts, completions and names as text."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from vigor_trainer.report import charts, figures
from vigor_trainer.report.runs import read_run
from vigor_trainer.store.files import replace_text


def write_report(folders: Sequence[Path], output: Path) -> None:
    names_differ = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = [read_run(f, f.resolve().name if names_differ else str(f)) for f in folders]
    summaries = [figures.summary(run) for run in runs]
    page = (
        templates()
        .get_template("page.html")
        .render(
            runs=runs,
            summaries=summaries,
            columns=list({column: None for summary in summaries for column in summary}),
            reward_charts=figures.reward_charts(runs),
            part_charts=figures.part_charts(runs),
            evaluation_charts=figures.evaluation_charts(runs),
            rollout_charts=figures.rollout_charts(runs),
            health_charts=figures.health_charts(runs),
            size_shares=figures.size_shares(runs),
            time_shares=figures.time_shares(runs),
        )
    )
    replace_text(output, page.encode(errors="replace").decode())


@functools.cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["charts"] = charts
    return environment
