"""Finished runs, kept in a file so that a study can stop and go on anywhere."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.learning.policy import Policy, Quality
from benchmarks.learning.training import Setup, Spent, TrainingRun


class Point(NamedTuple):
    """One evaluation: the fields of `Spent`, then those of `Quality`."""

    rollouts: int
    tokens: int
    updates: int
    seconds: float
    pass_at_1: float
    pass_at_8: float
    entropy: float

    @classmethod
    def of(cls, spent: Spent, quality: Quality) -> "Point":
        pass_at_1, pass_at_8, entropy = (round(value, 3) for value in quality)
        return cls(*spent[:3], round(spent.seconds, 2), pass_at_1, pass_at_8, entropy)

    def meets(self, target: Quality) -> bool:
        return self.pass_at_1 >= target.pass_at_1 and self.pass_at_8 >= target.pass_at_8


@dataclass(frozen=True)
class Scenario:
    """A task and its starting model."""

    name: str
    start: Callable[[str], Policy]
    budget: int
    """The rollouts of plain GRPO's run."""
    marks: Sequence[float]
    """When to evaluate, as shares of the budget."""


class NotRunError(Exception):
    """The file lacks a run, and training is off."""


class Results:
    """A line for each run. One that is missing, or too short, is trained and added."""

    def __init__(self, path: Path, train: bool) -> None:
        self._path, self._train = path, train
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self._runs = {
            (name, _compact(setup), seed): [Point(*point) for point in points]
            for name, setup, seed, points in lines
        }

    def curve(
        self,
        scenario: Scenario,
        setup: Setup,
        seed: int,
        share: float,
        until: Quality | None = None,
    ) -> list[Point]:
        """A run's evaluations, up to `share` of the budget or the first that meets `until`."""

        def is_last(point: Point) -> bool:
            return point.rollouts >= share * scenario.budget or bool(until and point.meets(until))

        def train() -> dict[str, list[Point]]:
            return {scenario.name: self._trained(scenario, setup, seed, is_last)}

        points = self.points(scenario.name, setup, seed, train, is_last)
        return points[: 1 + [is_last(point) for point in points].index(True)]

    def points(
        self,
        scenario: str,
        setup: Setup,
        seed: int,
        train: Callable[[], Mapping[str, list[Point]]],
        is_last: Callable[[Point], bool] = lambda _: True,
    ) -> list[Point]:
        """A run's evaluations. `train` gives them for each scenario that the run is scored in."""
        settings = _compact(setup.model_dump(mode="json", exclude_defaults=True))
        key = (scenario, settings, seed)
        if not any(map(is_last, self._runs.get(key, []))):
            if not self._train:
                raise NotRunError(key)
            self._runs |= {(name, settings, seed): points for name, points in train().items()}
            self._save()
        return self._runs[key]

    def _trained(
        self, scenario: Scenario, setup: Setup, seed: int, is_last: Callable[[Point], bool]
    ) -> list[Point]:
        policy = scenario.start(scenario.name)
        starts = (points[0] for key, points in self._runs.items() if key[0] == scenario.name)
        points = [next(starts, None) or Point.of(Spent(), policy.evaluate())]
        marks = [mark * scenario.budget for mark in scenario.marks]
        for spent in TrainingRun(policy, setup, seed).steps():
            if any(points[-1].rollouts < mark <= spent.rollouts for mark in marks):
                points.append(Point.of(spent, policy.evaluate()))
                if is_last(points[-1]):
                    break
            if spent.rollouts >= marks[-1]:
                raise ValueError(f"{scenario.name} has no evaluation past {marks[-1]:.0f} rollouts")
        return points

    def _save(self) -> None:
        lines = [
            _compact([name, json.loads(setup), seed, points]) + "\n"
            for (name, setup, seed), points in self._runs.items()
        ]
        # Replaced whole, so that a kill cannot leave half a line.
        (draft := self._path.with_suffix(".tmp")).write_text("".join(lines))
        draft.replace(self._path)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)
