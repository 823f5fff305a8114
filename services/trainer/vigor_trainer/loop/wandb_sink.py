"""Sends a run's metrics to Weights & Biases, and its samples as a table."""

import contextlib
import itertools
import json
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.loop.side_work import Warn, only_warning
from vigor_trainer.sample_log.conversation import question_in
from vigor_trainer.sample_log.shortening import shortened
from vigor_trainer.store.folder import RunFolder, RunRecord
from vigor_trainer.store.step_log import Line, StepLog, numbers_in

# W&B stores each logged table as a version of an artifact. Its incremental tables keep all their
# rows in memory, and list every earlier increment in each new one. So a table holds one step, and
# is sent only once the run has grown by this factor, which makes about 130 tables in 5,000 steps.
_GROWTH = 1.05
_MOST_WAITING = 4096
_LAST_SEND_S = 120
_MOST_ROWS = 512
_CHARACTERS = 500_000
_COLUMNS = (
    *("step", "prompt_id", "source", "question", "completion", "answer", "found_answer"),
    *("correct", "reward", "advantage", "finish_reason", "tokens", "detail", "turns"),
)


@contextlib.contextmanager
def wandb_sink(config: Config, record: RunRecord, warn: Warn) -> Iterator[Callable[[Line], None]]:
    import wandb

    services = ("engine", "allocator", "verifier")
    # W&B uploads the command line, whose overrides may hold credentials.
    command_line, sys.argv = sys.argv, sys.argv[:1]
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
    finally:
        sys.argv = command_line
    # Logging a table asks W&B's server about its artifact, which no step may wait for.
    lines: queue.Queue[Line | None] = queue.Queue()
    arguments = (run, RunFolder(config.run.dir).samples, lines, warn)
    sender = threading.Thread(target=_send_all, args=arguments, name="wandb", daemon=True)

    def log(line: Line) -> None:
        if lines.qsize() >= _MOST_WAITING:
            raise VigorError(f"{_MOST_WAITING:,} steps are waiting to be sent")
        lines.put(numbers_in(line))

    with run:
        sender.start()
        try:
            yield log
        finally:
            lines.put(None)
            sender.join(_LAST_SEND_S)
            if sender.is_alive():
                warn(f"W&B is missing metrics: it did not take them within {_LAST_SEND_S} s")


def _send_all(run: Any, samples: StepLog, lines: "queue.Queue[Line | None]", warn: Warn) -> None:
    import wandb

    def send_table(send: Callable[[dict[str, Any]], object]) -> None:
        with only_warning("W&B is missing a table of samples", warn):
            columns, rows = _table(list(itertools.islice(samples.of_step(step), _MOST_ROWS)))
            if rows:
                send({"samples": wandb.Table(columns=columns, data=rows)})

    step = tabled_step = 0
    while line := lines.get():
        if (step := line["step"]) >= tabled_step * _GROWTH:
            tabled_step = step
            send_table(partial(run.log, step=step, commit=False))
        with only_warning("W&B is missing metrics", warn):
            run.log(line, step=step, commit=True)
    # A step takes no more values once it is logged, but the workspace shows the summary.
    if step > tabled_step:
        send_table(lambda table: run.summary.update(table))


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
