"""The tiny model's study: tune each method on one seed, then measure it on five others."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.learning import report
from benchmarks.learning.results import Results, Scenario
from benchmarks.learning.search import climb
from benchmarks.learning.setups import BEST, PLAIN, REPLAYED, SPACES, VIGOR, uniform
from benchmarks.learning.study import Arm, Study, changed, with_random_cuts, with_rates
from benchmarks.learning.tiny import REGIMES, starting_policy
from benchmarks.learning.training import Setup

RESULTS = Path(__file__).with_name("tiny.jsonl")
BUDGET = 65_536
_MARKS = [
    *(n / 64 for n in range(2, 16)),
    *(n / 16 for n in range(4, 16)),
    *(n / 4 for n in range(4, 13)),
]
_SEARCHED = ("mixed", "split")
_TRIAL_SHARES = {PLAIN: 1, REPLAYED: 0.375, VIGOR: 0.25, BEST: 0.125}
"""A trial that has not met the target by this share of the budget is stopped."""
_SMALL_BATCHES = Arm([Setup.model_validate({"strategy": uniform(4), "prompts": 32, "lr": 0.001})])
"""A check of plain GRPO's search, which rests on one seed."""


class TinyStudy:
    def __init__(self, results: Results) -> None:
        scenarios = [Scenario(regime, starting_policy, BUDGET, _MARKS) for regime in REGIMES]
        self.studies = {s.name: Study(results, s, plain=[]) for s in scenarios}
        # The baselines pick from their best three trials in each regime. Ours get one for all.
        plain = self.trials(PLAIN)[:3]
        self.studies = {s.name: Study(results, s, plain) for s in scenarios}
        # No trial of GRPO with replay met the target in `split`, so it gets three more than ours.
        replayed = self.trials(REPLAYED)[:3]
        gentler = [
            changed(replayed[0], lr=lr, replay_updates=updates, replay_batches=batches)
            for lr, updates, batches in [(0.001, 15, 8), (0.0014, 7, 2), (0.002, 3, 2)]
        ]
        self.arms = {
            PLAIN: Arm(plain),
            REPLAYED: Arm([*replayed, *gentler], 0.5),
            VIGOR: Arm(self.trials(VIGOR)[:1], 0.25),
            BEST: Arm(self.trials(BEST)[:1], 0.1875),
        }

    def trials(self, method: str) -> list[Setup]:
        def cost(setup: Setup) -> float:
            costs = [self.studies[r].cost(setup, _TRIAL_SHARES[method]) for r in _SEARCHED]
            return fmean(costs) if method == PLAIN else geometric_mean(costs)

        return climb(SPACES[method], cost)

    def curves(self, regime: str) -> dict[str, report.Runs]:
        return {name: self.studies[regime].runs(arm) for name, arm in self.arms.items()}

    def tables(self) -> Iterator[str]:
        """Markdown, the most important first."""
        for regime in REGIMES:
            yield f"{regime}\n\n{report.cost_table(self.curves(regime), BUDGET)}"
        yield self.ablations_table()
        yield self.without_replay_table()
        ours = {name: self.arms[name] for name in (VIGOR, BEST)}
        yield self._by_regime("rollouts to match 32 prompts", ours, self._share_of_small_batches)
        yield self.long_runs_table()

    def ablations_table(self) -> str:
        return self._by_regime("rollouts to match plain GRPO", self._ablations(), self._share)

    def without_replay_table(self) -> str:
        return self._by_regime("final pass@1", self._without_replay(), self._final_score)

    def long_runs_table(self) -> str:
        rows = []
        for regime, study in self.studies.items():
            for name in (PLAIN, BEST):
                runs = study.runs(Arm([study.tuned(self.arms[name])], 3))
                rows.append([regime, name, *report.quality_cells(runs, 3 * BUDGET)])
        return report.markdown(["regime", "set-up", "pass@1", "pass@8", "entropy"], rows)

    def _ablations(self) -> dict[str, Arm]:
        best, vigor = (self.arms[name].candidates[0] for name in (BEST, VIGOR))
        groups = [changed(best, strategy=uniform(n), prompts=512 // n) for n in (2, 4, 8)]
        return {
            f"{BEST}, with equal groups": Arm(groups, 0.1875),
            f"{BEST}, without replay": Arm(with_rates(changed(best, replay_updates=0), 1, 2), 0.5),
            f"{BEST}, with `max_staleness = 1`": Arm([changed(best, max_staleness=1)], 0.1875),
            f"{VIGOR}, with random cuts": Arm([with_random_cuts(vigor)], 0.25),
            "starter": Arm([changed(vigor, replay_updates=3)], 0.5),
        }

    def _without_replay(self) -> dict[str, Arm]:
        vigor = Setup.model_validate({"strategy": {"name": "vigor"}, "prompts": 32, "lr": 0.001})
        # All answers have one length, so verl's weighting by token is the same as by rollout.
        paper = changed(vigor, prompts=160, mini_batch_prompts=32, loss={"weighting": "token"})
        return {
            PLAIN: self.arms[PLAIN],
            f"{PLAIN}, 32 prompts": _SMALL_BATCHES,
            "VIGOR": Arm(with_rates(vigor, 0.5, 1, 2)),
            "VIGOR, the paper's batches": Arm(with_rates(paper, 0.5, 1, 2)),
            "GRPO, the paper's batches": Arm(
                with_rates(changed(paper, strategy=uniform(8)), 0.5, 1, 2)
            ),
        }

    def _by_regime(
        self, title: str, arms: Mapping[str, Arm], cell: Callable[[Study, Arm], str]
    ) -> str:
        rows = [
            [name, *(cell(study, arm) for study in self.studies.values())]
            for name, arm in arms.items()
        ]
        return report.markdown([title, *self.studies], rows)

    @staticmethod
    def _share(study: Study, arm: Arm) -> str:
        return report.share_cell(study.runs(arm), study.runs(study.plain), BUDGET)

    @staticmethod
    def _share_of_small_batches(study: Study, arm: Arm) -> str:
        return report.share_cell(study.runs(arm), study.runs(_SMALL_BATCHES), BUDGET)

    @staticmethod
    def _final_score(study: Study, arm: Arm) -> str:
        return report.quality_cell(study.runs(arm), "pass_at_1", BUDGET)
