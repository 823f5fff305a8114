"""Reads a source into problems, with no tokenizer, and accounts for every row that is left out."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

from vigor_proto import VigorError
from vigor_trainer.data.agent_rows import read_agents_row
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.layouts import key_columns, read_row
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.rows import AmbiguousFile, SourceRow, UnusableRow
from vigor_trainer.data.sampled_rows import RowRestorer
from vigor_trainer.data.sources import Source

_ROWS_NAMED = 20
_MOST_CAUSES = 20


class SourceReader:
    """One pass over a source, which accounts for every row."""

    def __init__(self, name: str, config: DataConfig) -> None:
        self.name, self._restorer = name, RowRestorer(config)
        self.source = Source(
            name,
            key_columns(config),
            config.encoding,
            config.gym,
            needs_key_column=config.needs_problems,
        )
        self._read_row = read_row if config.needs_problems else read_agents_row
        self._rows: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))
        self._other_sources: set[str] = set()

    def problems(self) -> Iterator[tuple[int, int, DatasetProblem | None]]:
        """Each row's position from 1, its number in messages, and its problem unless left out."""
        for place, row in enumerate(self.source, 1):
            problem = None
            try:
                problem = self._problem(row)
            except AmbiguousFile as doubt:
                raise VigorError(f"{self.name}, row {row.number}: {doubt}") from None
            except UnusableRow as fault:
                self.leave_out(row.number, str(fault))
            yield place, row.number, problem

    def _problem(self, row: SourceRow) -> DatasetProblem | None:
        original = self._restorer.original(row)
        if self._restorer.is_of_another_source(original):
            self._other_sources.add(str(original.origin.source))
            return None
        problem = self._read_row(original.row, original.config)
        problem.original = original
        return problem

    def leave_out(self, number: int, why: str) -> None:
        self._rows[f"left out, {why}"].append(number)

    def keep(self, number: int, remark: str) -> None:
        self._rows[f"kept, {remark}"].append(number)

    def warnings(self) -> list[str]:
        return [f"{self.name}: {finding}" for finding in self._findings()]

    def commonest_cause(self) -> str | None:
        """Why most of the rows so far were left out."""
        causes = sorted(self._rows, key=lambda cause: -len(self._rows[cause]))
        return causes[0].removeprefix("left out, ") if causes else None

    def nothing_usable(self) -> VigorError:
        if self._other_sources and not self._rows:
            names = ", ".join(sorted(self._other_sources)[:_ROWS_NAMED])
            return VigorError(
                f"{self.name} has rows of the sampled sources {names}, and a table with a name "
                "reads only that source's; give it one of these names, or none to read them all"
            )
        return VigorError("; ".join([f"{self.name} has no usable row", *self._findings()[:1]]))

    def _findings(self) -> list[str]:
        by_size = sorted(self._rows.items(), key=lambda item: (-len(item[1]), item[1][0]))
        findings = [f"{_named(numbers)}: {what}" for what, numbers in by_size[:_MOST_CAUSES]]
        if others := sorted(number for _, rows in by_size[_MOST_CAUSES:] for number in rows):
            findings.append(f"{_named(others)}: left out or remarked on, for rarer causes")
        return findings


def _named(numbers: Sequence[int]) -> str:
    named = ", ".join(map(str, numbers[:_ROWS_NAMED]))
    more = f" and {len(numbers) - _ROWS_NAMED:,} more" if len(numbers) > _ROWS_NAMED else ""
    return f"row{'s' * (len(numbers) > 1)} {named}{more}"
