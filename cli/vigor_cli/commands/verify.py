"""`vigor verify FILE`: a verdict for each completion on stdout, and their sum on stderr."""

import argparse
import asyncio
import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, get_args

from prometheus_client import CollectorRegistry
from pydantic import ValidationError

from vigor_cli.completion_files import CompletionRow, read_completion_rows
from vigor_proto.errors import VigorError, describe_faults, field_faults
from vigor_proto.tasks import AnswerFormat
from vigor_proto.verify import Verdict, VerifyItem
from vigor_trainer.data import DataConfig
from vigor_verifier.settings import Settings
from vigor_verifier.verifier import Verifier, verdict_label

_ROWS_AT_ONCE = 512
_NOT_JUDGED = ("invalid_task", "error")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="JSON Lines, JSON, CSV or Parquet, of completions and their answers or tests")
    add("--format", choices=get_args(AnswerFormat), help="how a math answer must be stated")
    add("--tolerance", type=float, help="the relative error allowed in a math answer")
    add("--language", choices=("python", "cpp"), help="of programs; default: as each row says")
    add("--plugin", action="append", metavar="MODULE:FUNCTION", help="a custom reward; repeats")
    add("--reward", metavar="NAME", help="score every row with this function of a --plugin")
    add("--workers", type=int, help="processes for each type of task; default: one a core")
    add("--encoding", help="of a text file; default: UTF-8, or what its byte-order mark says")
    add("--column", action="append", metavar="PART=NAME", help="as [data] columns; repeats")
    add("--ignore-columns", nargs="+", metavar="NAME", help="as [data] ignore_columns")
    add("--first-option", type=int, choices=(0, 1), help="as [data] first_option")
    add("--decimal-comma", choices=("true", "false"), help="as [data] decimal_comma")


def run(args: argparse.Namespace) -> int:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    try:
        settings = Settings(**given("plugin", "workers"))
        task = given("format", "tolerance", "language")
        if args.reward:
            task |= {"type": "custom", "name": args.reward}
        columns = dict(pair.partition("=")[::2] for pair in args.column or [])
        reading = given("encoding", "ignore_columns", "first_option", "decimal_comma")
        config = DataConfig(train=args.file, task=task, columns=columns, **reading)
    except ValidationError as error:
        raise VigorError(describe_faults(field_faults(error.errors()))) from None
    counts = asyncio.run(_grade_all(read_completion_rows(args.file, config), settings))
    if not counts:
        raise VigorError(f"{args.file} has no completions")
    print(", ".join(f"{label}: {count:,}" for label, count in counts.items()), file=sys.stderr)
    return int(any(counts[label] for label in _NOT_JUDGED))


async def _grade_all(entries: Iterator[CompletionRow], settings: Settings) -> Counter[str]:
    counts: Counter[str] = Counter()
    verifier = Verifier(settings, CollectorRegistry())
    async with verifier.running():
        while chunk := list(islice(entries, _ROWS_AT_ONCE)):
            items = [entry.item for entry in chunk if isinstance(entry.item, VerifyItem)]
            results = iter(await verifier.verify(items))
            for entry in chunk:
                if isinstance(entry.item, VerifyItem):
                    _report(entry, next(results), counts)
                else:
                    _report(entry, [Verdict(status="invalid_task", detail=entry.item)], counts)
    return counts


def _report(entry: CompletionRow, verdicts: list[Verdict], counts: Counter[str]) -> None:
    for index, verdict in enumerate(verdicts):
        print(json.dumps({"row": entry.row, "completion": index, **verdict.model_dump()}))
        counts[verdict_label(verdict)] += 1
