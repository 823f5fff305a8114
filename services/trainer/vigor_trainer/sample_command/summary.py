"""The counts of a sample so far, and what they tell the user."""

import math
from collections.abc import Iterator

from pydantic import Field

from vigor_proto.base import Reply
from vigor_trainer.sample_command.goal import SampleGoal
from vigor_trainer.sample_command.results import RowResult

_BINS = ("0", "0 to 0.2", "0.2 to 0.4", "0.4 to 0.6", "0.6 to 0.8", "0.8 to 1", "1")
_BAR_WIDTH = 30
_NOTABLE_CUT_OFF = 0.1


class SourceCounts(Reply):
    rows: int = 0
    written: int = 0
    pass_rates: float = 0
    """Their sum."""


class SampleCounts(Reply):
    sources: dict[str, SourceCounts] = Field(default_factory=dict)
    histogram: list[int] = Field(default_factory=lambda: [0] * len(_BINS))
    too_hard: int = 0
    too_easy: int = 0
    complete: int = 0
    """Rows that have as many correct completions as `--until-correct` asks for."""
    rollouts: int = 0
    discarded: int = 0
    """Rollouts that the allocator's look-ahead started, and that no row needed."""
    cut_off: int = 0
    completions: int = 0
    cut_off_completions: int = 0
    versions: tuple[int, int] | None = None
    wrong_detail: str | None = None
    best_correctness: float = 0
    """Of any rollout, or 0 if none scored more."""

    @property
    def rows(self) -> int:
        return sum(self.histogram)

    @property
    def written(self) -> int:
        return sum(source.written for source in self.sources.values())

    def add(self, result: RowResult, goal: SampleGoal) -> None:
        rate, source = result.pass_rate, self.sources.setdefault(result.source, SourceCounts())
        source.rows += 1
        source.written += result.line is not None
        source.pass_rates += rate
        self.histogram[-1 if rate == 1 else math.ceil(round(rate * 5, 9))] += 1
        if goal.keep:
            self.too_hard += rate < goal.keep[0]
            self.too_easy += rate > goal.keep[1]
        self.complete += result.completions == goal.until_correct
        self.rollouts += result.generated
        self.cut_off += result.cut_off
        self.completions += result.completions
        self.cut_off_completions += result.cut_off_completions
        versions = {*result.versions, *(self.versions or ())}
        self.versions = min(versions), max(versions)
        self.wrong_detail = self.wrong_detail or result.wrong_detail
        self.best_correctness = max(self.best_correctness, result.best_correctness)


def summary_lines(counts: SampleCounts, goal: SampleGoal, output: str) -> Iterator[str]:
    rows, rollouts = counts.rows, counts.rollouts + counts.discarded
    yield " pass rate     rows"
    for label, count in zip(_BINS, counts.histogram, strict=True):
        bar = "#" * math.ceil(_BAR_WIDTH * count / max(counts.histogram))
        yield f"{label:>10} {count:>8,}  {bar}".rstrip()
    stops_early = goal.keep or goal.until_correct
    if len(counts.sources) > 1:
        for name, source in counts.sources.items():
            mean = "" if stops_early else f", mean pass rate {source.pass_rates / source.rows:.3f}"
            yield f"{name}: {source.written:,} of {source.rows:,} rows written{mean}"
    if not stops_early:
        mean_rate = sum(source.pass_rates for source in counts.sources.values()) / rows
        solved = 1 - counts.histogram[0] / rows
        yield f"mean pass rate {mean_rate:.3f}, pass@{goal.rollouts} {solved:.3f}"
    spent = f"{rollouts:,} rollouts, {counts.cut_off / counts.rollouts:.0%} of them cut off"
    if stops_early:
        saved = max(0, 1 - rollouts / (rows * goal.rollouts))
        spent += f"; stopping early saved {saved:.0%} of {goal.rollouts} for each row"
    yield spent
    if goal.keep:
        yield f"{counts.too_hard:,} rows were too hard and {counts.too_easy:,} too easy"
    if goal.until_correct:
        yield f"{counts.complete:,} rows reached {goal.until_correct} correct"
    yield (
        f"wrote {counts.written:,} of {rows:,} rows, with {counts.completions:,} correct "
        f"completions, to {output}"
    )


def summary_warnings(counts: SampleCounts, success_threshold: float) -> Iterator[str]:
    if (share := counts.cut_off / counts.rollouts) >= _NOTABLE_CUT_OFF:
        yield (
            f"{share:.0%} of the rollouts were cut off, so rows may look harder than they are; "
            "raise sampling.max_tokens"
        )
    if counts.cut_off_completions:
        yield f"{counts.cut_off_completions:,} correct completions were cut off; --sft omits them"
    if counts.histogram[0] == counts.rows:
        said = (
            f"; the verifier said of one: {counts.wrong_detail:.300}" if counts.wrong_detail else ""
        )
        if counts.best_correctness:
            said = (
                f": the best scored {counts.best_correctness:.6g}, under batch.success_threshold "
                f"({success_threshold:g}); if that is a right answer, lower the threshold and "
                f"sample to another --output{said}"
            )
        yield f"no rollout was correct{said}"
    if counts.versions and counts.versions[0] != counts.versions[1]:
        yield "the weights changed meanwhile, from version {} to {}".format(*counts.versions)
