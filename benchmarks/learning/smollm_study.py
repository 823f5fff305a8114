"""The study on SmolLM2: for each start, tune each method on one seed and measure it on five."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.learning import report
from benchmarks.learning.results import Results, Scenario
from benchmarks.learning.search import SearchSpace, climb
from benchmarks.learning.setups import BEST, PLAIN, REPLAYED, VIGOR, grpo, until_correct, vigor
from benchmarks.learning.smollm import STARTS
from benchmarks.learning.smollm_top import starting_policy
from benchmarks.learning.study import Arm, Study, if_run, with_rates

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

    def costs(self) -> str:
        return report.cost_table(self.curves(), BUDGET)

    def long_runs(self) -> str:
        """Both run about three times as long as they need to reach plain GRPO's final score."""
        plain = self.study.runs(self.arms[PLAIN]._replace(share=3))
        best = self.study.runs(self.arms[BEST]._replace(share=1))
        return "\n\n".join(
            [
                report.quality_table({PLAIN: plain, BEST: best}, BUDGET),
                report.quality_table({PLAIN: plain}, 3 * BUDGET),
            ]
        )


def tables(results: Results) -> Iterator[str]:
    def table(start: str, of: Callable[[SmolStudy], str]) -> str:
        return f"{start}\n\n{if_run(lambda: of(SmolStudy(results, start)))}"

    for start in STARTS:
        yield table(start, SmolStudy.costs)
    yield table("taught", SmolStudy.long_runs)


def _searched(study: Study, space: SearchSpace, share: float, trials: int) -> Arm:
    return Arm(climb(space, partial(study.cost, share=share), trials)[:1], share)
