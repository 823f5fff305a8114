"""Sends a run's metrics to Weights & Biases, and its samples as a table."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.sample_log.conversation import question_in
from vigor_trainer.sample_log.shortening import shortened
from vigor_trainer.store.folder import RunFolder, RunRecord
from vigor_trainer.store.step_log import Line, numbers_in

# W&B stores each logged table as a version of an artifact. Its incremental tables keep all their
# rows in memory, and list every earlier increment in each new one. So a table holds one step, and
# is sent only once the run has grown by this factor, which makes about 130 tables in 5,000 steps.
_GROWTH = 1.05
_MOST_ROWS = 512
_CHARACTERS = 500_000
_COLUMNS = (
    *("step", "prompt_id", "source", "question", "completion", "answer", "found_answer"),
    *("correct", "reward", "advantage", "finish_reason", "tokens", "detail", "turns"),
)


@contextlib.contextmanager
def wandb_sink(config: Config, record: RunRecord) -> Iterator[Callable[[Line], None]]:
    import wandb

    services = ("engine", "allocator", "verifier")
    try:
        run = wandb.init(
            project=config.logging.wandb_project,
            name=config.run.dir.name,
            id=record.id,
            resume="allow",
            dir=str(config.run.dir),
            config={name: keys for name, keys in record.config.items() if name not in services},
        )
    except wandb.Error as error:
        raise VigorError(f"logging.wandb_project: {error}") from None
    samples = RunFolder(config.run.dir).samples
    step = tabled_step = 0

    def table() -> dict[str, Any]:
        columns, rows = _table(list(itertools.islice(samples.of_step(step), _MOST_ROWS)))
        return {"samples": wandb.Table(columns=columns, data=rows)} if rows else {}

    def log(line: Line) -> None:
        nonlocal step, tabled_step
        step, values = line["step"], dict[str, Any](numbers_in(line))
        if step >= tabled_step * _GROWTH:
            tabled_step, values = step, values | table()
        run.log(values, step=step, commit=True)

    with run:
        try:
            yield log
        finally:
            # A step takes no more values once it is logged, but the workspace shows the summary.
            if step > tabled_step:
                run.summary.update(table())


def _table(lines: list[Line]) -> tuple[list[str], list[list[Any]]]:
    """A row for each rollout. W&B refuses a column whose cells differ in type."""
    rows = [
        {column: line.get(column) for column in _COLUMNS}
        | {"question": question_in(line["prompt"])}
        | numbers_in(line.get("rewards", {}), "rewards/")
        for line in lines
    ]
    rows = shortened(rows, _CHARACTERS)
    filled = {column: None for row in rows for column in row if row[column] is not None}
    columns = sorted(filled, key=lambda name: (*_COLUMNS, name).index(name))
    return columns, [[_cell(column, row.get(column)) for column in columns] for row in rows]


def _cell(column: str, value: Any) -> Any:
    if value is not None and column in ("answer", "turns") and not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
