"""The caller's side: everything that is remembered of prompts from one step to the next."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from vigor_core.keys import tie_key
from vigor_core.mix import WeightedSource, fewest_prompts, shares_of, sources_by_place
from vigor_core.priors import Priors
from vigor_core.recipe import Recipe
from vigor_core.selectors.selector import SelectorState
from vigor_core.selectors.stream import PromptStream
from vigor_proto.batches import Prior, require_distinct
from vigor_proto.errors import VigorError
from vigor_proto.stream import Group, Outcome

_FORMAT = 1


class Choice(NamedTuple):
    """A prompt to send, with its `prior` and `temperature`."""

    id: str
    prior: Prior | None
    temperature: float | None


class Visit(NamedTuple):
    """What became of a prompt in one batch."""

    id: str
    outcome: Outcome
    rewards: Sequence[float]
    """Of all its rollouts, trained on or not, apart from an audit's."""
    correctness: Sequence[float] | None = None
    """Needed where the rewards are shaped: the part `correct` of each."""

    @classmethod
    def of(cls, group: Group) -> "Visit":
        rollouts = [rollout for rollout in group.rollouts if not rollout.audit]
        rewards, correctness = [r.reward for r in rollouts], [r.correctness for r in rollouts]
        return cls(group.prompt_id, group.outcome, rewards, correctness)

    def correct(self, success_threshold: float) -> list[bool]:
        return [bool(value >= success_threshold) for value in self.correctness or self.rewards]


class Curriculum:
    """Chooses each step's prompts from `ids`. `select` may run steps ahead of `observe`.

    A `mix` divides `ids` among sources. Each then has a stream of its own, from which the selector
    fills that source's share of a batch.
    """

    def __init__(
        self,
        recipe: Recipe,
        ids: Sequence[str],
        *,
        seed: int = 0,
        priors: Priors | None = None,
        mix: Sequence[WeightedSource] = (),
    ) -> None:
        require_distinct(ids)
        if len(ids) < recipe.groups:
            raise VigorError(
                f"a batch needs {recipe.groups} prompts, but the data has only {len(ids)}; "
                "lower batch.prompts or add data"
            )
        self._recipe, self._seed = recipe, seed
        sources = mix or [WeightedSource("", ids, 1)]
        self._names = [source.name for source in mix]
        self._shares, self._fewest = shares_of(sources), fewest_prompts(sources, recipe.groups)
        self._streams = [PromptStream(each.ids, seed + n) for n, each in enumerate(sources)]
        self._source_of = {key: n for n, each in enumerate(sources) if n for key in each.ids}
        """The first source's prompts are left out, so that a single source costs no memory."""
        self._priors = priors or recipe.rules.strategy.priors()
        self._owner = {
            "prompts": len(ids),
            "selector": recipe.selector.name,
            "priors": type(self._priors).__name__,
        }
        self._memory: dict[str, dict[str, Any]] = {
            part: {} for part in ("records", "shared", "solved_visits", "correct_rewards")
        }

    def select(self, step: int) -> list[Choice]:
        """The prompts of a step, in the order in which to send them."""
        sizes = list(map(len, self._streams))
        places = sources_by_place(self._shares, sizes, min(self._recipe.prompts, sum(sizes)), step)
        select = self._recipe.selector.select
        chosen = {
            source: iter(select(self._selector_state(step, self._streams[source]), count))
            for source, count in Counter(places).items()
        }
        return [
            Choice(prompt_id, self._priors.prior(prompt_id), self._temperature(prompt_id))
            for prompt_id in (next(chosen[source]) for source in places)
        ]

    def observe(self, step: int, visits: Iterable[Visit]) -> None:
        """Learn from every group of a step, whatever its outcome. Their order does not matter."""
        threshold = self._recipe.rules.success_threshold
        ordered = sorted(visits, key=lambda visit: tie_key(self._seed, step, visit.id))
        correct = {v.id: v.correct(threshold) for v in ordered if v.rewards}
        if correct:
            # A selector asks the stream whether prompts have begun to repeat.
            furthest = max(self._streams, key=lambda stream: stream.epoch)
            self._recipe.selector.observe(self._selector_state(step, furthest), correct)
            self._priors.observe(correct)
        for visit in ordered:
            successes = compress(visit.rewards, correct.get(visit.id, []))
            self._remember_successes(visit, list(map(float, successes)))
        returning = [v.id for v in ordered if self._returns(v, correct.get(v.id, []))]
        for source, stream in enumerate(self._streams):
            stream.put_back([key for key in returning if self._source_of.get(key, 0) == source])

    def finish(self, step: int, visit: Visit) -> tuple[list[float], list[bool]] | None:
        """New advantages and `train` flags, if response reuse changes this group.

        Call it before the step's `observe`.
        """
        rules, stored = self._recipe.rules, self._memory["correct_rewards"].get(visit.id)
        if not stored or visit.outcome != "kept" or any(visit.correct(rules.success_threshold)):
            return None
        borrowed = stored[tie_key(self._seed, step, visit.id) % len(stored)]
        # Only a success's reward is stored, and shaping may have put that below the threshold.
        solved = max(borrowed, rules.success_threshold)
        correctness = [*(visit.correctness or visit.rewards)[:-1], solved]
        advantages, train = rules.finish([*visit.rewards[:-1], borrowed], correctness)
        return [*advantages[:-1], 0.0], [*train[:-1], False]

    def with_reuse(self, step: int, group: Group) -> Group:
        """`finish`, for a group from the allocator's stream."""
        if (finished := self.finish(step, Visit.of(group))) is None:
            return group
        rollouts = [
            rollout.model_copy(update={"advantage": advantage, "train": train})
            for rollout, advantage, train in zip(group.rollouts, *finished, strict=False)
        ]
        return group.model_copy(update={"rollouts": rollouts + group.rollouts[len(rollouts) :]})

    def state(self) -> dict[str, Any]:
        """A snapshot in plain JSON, to store with the weights."""
        return _copied(
            {
                "format": _FORMAT,
                "owner": self._owner,
                **self._stream_states(),
                "priors": self._priors.records,
                "memory": self._memory,
            }
        )

    def load_state(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise VigorError(
                "the selector's state was saved by a newer vigor-rl; upgrade to resume"
            )
        if state["owner"] != self._owner:
            raise VigorError(
                f"the selector's state is for {state['owner']}, but this run has {self._owner}"
            )
        state = _copied(state)
        # Where weights were added or removed since, the streams start again.
        stored = state.get("streams") or {"": state["stream"]}
        for name, stream in zip(self._names or [""], self._streams, strict=True):
            if name in stored:
                stream.load_state(stored[name])
        self._priors.records, self._memory = state["priors"], state["memory"]

    def _stream_states(self) -> dict[str, Any]:
        states = [stream.state() for stream in self._streams]
        if not self._names:
            return {"stream": states[0]}
        return {"streams": dict(zip(self._names, states, strict=True))}

    def _selector_state(self, step: int, stream: PromptStream) -> SelectorState:
        return SelectorState(
            stream, self._memory["records"], self._memory["shared"], self._seed, step
        )

    def _temperature(self, prompt_id: str) -> float | None:
        if self._recipe.temperature is None:
            return None
        solved_visits = self._memory["solved_visits"].get(prompt_id, 0)
        return self._recipe.temperature.temperature(self._recipe.base_temperature, solved_visits)

    def _remember_successes(self, visit: Visit, successes: list[float]) -> None:
        if not successes:
            return
        if self._recipe.temperature and len(successes) == len(visit.rewards):
            solved = self._memory["solved_visits"]
            solved[visit.id] = solved.get(visit.id, 0) + 1
        if self._recipe.reuse:
            stored = self._memory["correct_rewards"]
            stored[visit.id] = self._recipe.reuse.remembered(stored.get(visit.id, []), successes)

    def _returns(self, visit: Visit, correct: list[bool]) -> bool:
        """Whether the prompt goes to the front of the stream. It may be retired instead."""
        if visit.outcome != "dropped":
            return visit.outcome == "skipped"
        fate = self._recipe.rules.strategy.after_drop(correct)
        source = self._source_of.get(visit.id, 0)
        if fate == "never" and len(self._streams[source]) > self._fewest[source]:
            self._streams[source].retire(visit.id)
        return fate == "at_once"


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    # Several times faster than `deepcopy`, and the copy equals what a checkpoint gives back.
    copy: dict[str, Any] = json.loads(json.dumps(state))
    return copy
