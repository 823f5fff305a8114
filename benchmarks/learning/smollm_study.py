"""The study on SmolLM2: for each start, tune each method on one seed and measure it on five."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.learning import report
from benchmarks.learning.results import Results, Scenario
from benchmarks.learning.search import SearchSpace, climb
from benchmarks.learning.setups import BEST, PLAIN, REPLAYED, VIGOR, grpo, until_correct, vigor
from benchmarks.learning.smollm import STARTS
from benchmarks.learning.smollm_top import starting_policy
from benchmarks.learning.study import REPORTED_SEEDS, Arm, Study, with_rates

RESULTS = Path(__file__).with_name("smollm.jsonl")
BUDGET = 3072
_MARKS = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 7 / 8, 1, 2, 3)

_RATES = (0.000075, 0.00015, 0.0003, 0.0006, 0.0012, 0.0024)
_BATCHES = (256, 128, 64, 32, 16)
_PLAIN = SearchSpace(
    grpo,
    {"rate": _RATES, "batch": _BATCHES, "group": (2, 4, 8, 16)},
    {"rate": 0.0006, "batch": 128, "group": 4},
)
_WITH_REPLAY = {
    name: SearchSpace(
        partial(build, replay_batches=8),
        {"rate": _RATES[::-1], "replay_updates": (3, 7, 15), "batch": _BATCHES},
        {"rate": 0.0003, "replay_updates": 7, "batch": 128},
    )
    for name, build in {
        REPLAYED: partial(grpo, group=4, clip_high=0.28),
        VIGOR: partial(vigor, (3, 1), "variance_then_difficulty"),
        BEST: partial(until_correct, 8, "shuffle"),
    }.items()
}


class SmolStudy:
    def __init__(self, results: Results, start: str) -> None:
        scenario = Scenario(start, starting_policy, BUDGET, _MARKS)
        plain = _searched(Study(results, scenario, plain=[]), _PLAIN, share=1, trials=9)
        self.study = Study(results, scenario, plain.candidates)
        if start == "barely-taught":
            # On the reported seeds, half the search's learning rate is the stronger baseline.
            plain = Arm(with_rates(plain.candidates[0], 0.5))
        self.arms = {PLAIN: plain} | {
            name: _searched(self.study, space, share=0.5, trials=6)
            for name, space in _WITH_REPLAY.items()
        }

    def curves(self) -> dict[str, report.Runs]:
        return {name: self.study.runs(arm) for name, arm in self.arms.items()}

    def tables(self) -> Iterator[str]:
        curves = self.curves()
        yield report.cost_table(curves, BUDGET)
        rows = [
            [name, report.share_cell(curves[name], curves[PLAIN], BUDGET, ["pass_at_1"])]
            for name in _WITH_REPLAY
        ]
        yield report.markdown(["set-up", "rollouts to match pass@1 alone"], rows)
        yield report.quality_table(curves, BUDGET // 2)
        if self.study.scenario.name == "taught":
            yield self._long_run(PLAIN, share=3, seeds=5)
            yield self._long_run(BEST, share=1, seeds=4)

    def _long_run(self, name: str, share: int, seeds: int) -> str:
        """Three times as long as the set-up needs to reach plain GRPO's final score."""
        runs = self.study.runs(self.arms[name]._replace(share=share), REPORTED_SEEDS[:seeds])
        return report.quality_table({name: runs}, share * BUDGET)


class SmolStudies:
    def __init__(self, results: Results) -> None:
        self.studies = {start: SmolStudy(results, start) for start in STARTS}

    def curves(self, start: str) -> dict[str, report.Runs]:
        return self.studies[start].curves()

    def tables(self) -> Iterator[str]:
        for start, study in self.studies.items():
            yield start
            yield from study.tables()


def _searched(study: Study, space: SearchSpace, share: float, trials: int) -> Arm:
    return Arm(climb(space, partial(study.cost, share=share), trials)[:1], share)
