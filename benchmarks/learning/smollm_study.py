"""The study on SmolLM2: each method's tuned set-up, from two starts, on five fresh seeds."""

from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.learning import report
from benchmarks.learning.results import Results, Scenario
from benchmarks.learning.setups import BEST, PLAIN, REPLAYED, VIGOR, uniform
from benchmarks.learning.smollm import STARTS
from benchmarks.learning.smollm_search import CHECKED_SEEDS, final_choices, first_choices
from benchmarks.learning.smollm_top import starting_policy
from benchmarks.learning.study import Arm, Study, changed, with_random_cuts

RESULTS = Path(__file__).with_name("smollm.jsonl")
BUDGET = 3072
STARTER = "starter"

SEEDS = range(20, 25)
_MARKS = (1 / 8, 3 / 16, 1 / 4, 5 / 16, 3 / 8, 1 / 2, 3 / 4, 7 / 8, 1, 2, 3)
_SHARES = {
    "taught": {PLAIN: 1, REPLAYED: 3 / 4, VIGOR: 3 / 8, BEST: 3 / 4, STARTER: 1},
    "barely-taught": {PLAIN: 1, REPLAYED: 1, VIGOR: 1, BEST: 1, STARTER: 1},
}
"""How long each set-up runs, as a share of the budget."""
_LONG_SHARE = 3 / 4
_ABLATION_SHARES = {"taught": 5 / 16, "barely-taught": 1 / 2}
_EQUAL_GROUPS, _RANDOM_CUTS = f"{BEST}, with equal groups", f"{VIGOR}, with random cuts"
_OTHER_BASELINES: dict[str, dict[str, dict[str, float]]] = {
    "taught": {"a lower rate": {"lr": 7.5e-5}},
    "barely-taught": {
        "a lower rate": {"prompts": 8, "lr": 1.1e-4},
        "no warm-up": {"warmup_steps": 1},
    },
}
"""Changes to plain GRPO. The lower rates kept the most pass@8 on the tuning seeds."""
_RIVALS = (BEST, REPLAYED, STARTER)


class SmolStudy:
    def __init__(self, results: Results, start: str) -> None:
        scenario = Scenario(start, starting_policy, BUDGET, _MARKS)
        self._start, self._study = start, Study(results, scenario, plain=[])
        self.setups = final_choices(self._study, first_choices(results, scenario))
        self.setups |= {
            _EQUAL_GROUPS: changed(self.setups[BEST], strategy=uniform(4)),
            _RANDOM_CUTS: with_random_cuts(self.setups[VIGOR]),
            # As in configs/quickstart.toml, but for the learning rate, which was not tuned.
            STARTER: changed(
                self.setups[VIGOR],
                prompts=32,
                replay_updates=3,
                replay_batches=32,
                warmup_steps=1,
                lr=1.1e-4,
            ),
        }

    def runs(self, name: str, share: float) -> report.Runs:
        return self._study.runs(Arm([self.setups[name]], share), SEEDS)

    def curves(self) -> dict[str, report.Runs]:
        shares = _SHARES[self._start]
        return {name: self.runs(name, share) for name, share in shares.items()}

    def allocation_rows(self) -> Iterator[list[str]]:
        """What changes when each of our set-ups has its allocation taken away."""
        share = _ABLATION_SHARES[self._start]
        for name, without in {BEST: _EQUAL_GROUPS, VIGOR: _RANDOM_CUTS}.items():
            ours, ablated = self.runs(name, share), self.runs(without, share)
            needed = report.share_cell(ablated, self.runs(PLAIN, 1), BUDGET)
            changes = [
                report.difference_cell(ablated, ours, field, share * BUDGET)
                for field in report.MATCHED
            ]
            yield [self._start, without, needed, *changes]

    def long_run_rows(self) -> Iterator[list[str]]:
        shares = [(name, n) for name, n in _SHARES[self._start].items() if name != PLAIN]
        for name, share in [(PLAIN, 1), (PLAIN, 3), *shares]:
            if share >= _LONG_SHARE:
                cells = report.quality_cells(self.runs(name, share), share * BUDGET)
                yield [self._start, name, f"{share:.0%}", *cells]

    def other_baseline_rows(self) -> Iterator[list[str]]:
        """How much the result rests on plain GRPO's seeds, its settings and its length."""
        plain, curves = self.setups[PLAIN], self.curves()
        baselines = {
            name: (self._study.runs(Arm([changed(plain, **changes)]), SEEDS), BUDGET)
            for name, changes in _OTHER_BASELINES[self._start].items()
        } | {
            "other seeds": (self._study.runs(Arm([plain]), CHECKED_SEEDS), BUDGET),
            "half the rollouts": (curves[PLAIN], BUDGET // 2),
            "three times the rollouts": (self.runs(PLAIN, 3), 3 * BUDGET),
        }
        for name, (baseline, budget) in baselines.items():
            scores = [report.quality_cell(baseline, field, budget) for field in report.MATCHED]
            shares = [report.share_cell(curves[rival], baseline, budget) for rival in _RIVALS]
            yield [self._start, name, *scores, *shares]


class SmolStudies:
    def __init__(self, results: Results) -> None:
        self.studies = {start: SmolStudy(results, start) for start in STARTS}

    def curves(self, start: str) -> dict[str, report.Runs]:
        return self.studies[start].curves()

    def tables(self) -> Iterator[str]:
        for start in self.studies:
            yield f"{start}\n\n{report.cost_table(self.curves(start), BUDGET)}"
        yield self.allocation_table()
        yield self.long_runs_table()
        yield self.other_baselines_table()

    def other_baselines_table(self) -> str:
        heads = ["plain GRPO with", "pass@1", "pass@8", *_RIVALS]
        return self._table(heads, SmolStudy.other_baseline_rows)

    def allocation_table(self) -> str:
        heads = ["set-up", "rollouts", "change in pass@1", "change in pass@8"]
        return self._table(heads, SmolStudy.allocation_rows)

    def long_runs_table(self) -> str:
        heads = ["set-up", "rollouts", "pass@1", "pass@8", "entropy"]
        return self._table(heads, SmolStudy.long_run_rows)

    def _table(self, heads: list[str], rows: Callable[[SmolStudy], Iterator[list[str]]]) -> str:
        every_row = (row for study in self.studies.values() for row in rows(study))
        return report.markdown(["start", *heads], every_row)
