"""Chooses what to keep of each group as it arrives, so that no step's text is ever held whole."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from vigor_proto import Group, Rollout
from vigor_trainer.episodes import turns_as_text
from vigor_trainer.sample_log.conversation import question_in
from vigor_trainer.sample_log.shortening import shortened
from vigor_trainer.store.folder import RunFolder
from vigor_trainer.store.step_log import Line

MOST_ROLLOUTS = 128
"""Of one group."""
GROUP_CHARACTERS = 150_000
"""Shared by a group's lines after the first, which is never shortened."""
MOST_FAILURES = 64
"""In one step."""
FAILURE_CHARACTERS = 2400

_ROLLOUT_FIELDS = {
    *("index", "round", "finish_reason", "reward", "rewards", "correct"),
    *("answered", "found_answer", "detail", "advantage", "train"),
}


class SampleKeeper:
    def __init__(self, folder: RunFolder, tokenizer: Any, groups: int) -> None:
        """Keeps that many groups of each step. With 0, it keeps no failures either."""
        self._folder, self._tokenizer, self._most_groups = folder, tokenizer, groups
        self._last_failure = {
            line.get("prompt_id"): line["step"] for line in folder.failures.since(0)
        }
        self.begin(0, [])

    def begin(self, step: int, prompt_ids: Sequence[str]) -> None:
        self._step = step
        self._places = {prompt_id: place for place, prompt_id in enumerate(prompt_ids)}
        self._samples: dict[int, list[Line]] = {}
        self._failures: dict[tuple[bool, int, int], Line] = {}
        """By rank, in which less is better."""

    def add(self, group: Group, gold: Any, source: str) -> None:
        rollouts = [rollout for rollout in group.rollouts if not rollout.audit]
        if not (rollouts and self._most_groups):
            return
        place = self._places[group.prompt_id]
        about = {"answer": gold, "source": source, "group_size": len(rollouts)}
        # The first prompts of a batch are a fair sample, whatever the strategy favoured.
        if place < self._most_groups:
            first, *others = self._lines(group, rollouts[:MOST_ROLLOUTS], about)
            self._samples[place] = [first, *shortened(others, GROUP_CHARACTERS)]
        if not any(rollout.correct for rollout in group.rollouts):
            self._add_failure(group, rollouts, about)

    def write(self) -> None:
        failures = [self._failures[rank] for rank in sorted(self._failures)]
        self._folder.samples.append(
            line for place in sorted(self._samples) for line in self._samples[place]
        )
        if failures:
            self._folder.failures.append(failures)
        self._last_failure |= {line["prompt_id"]: self._step for line in failures}
        self.begin(self._step + 1, [])

    def _add_failure(self, group: Group, rollouts: list[Rollout], about: Line) -> None:
        """Prefers new prompts, and then those whose rollouts agree, as they do on a wrong gold."""
        last = self._last_failure.get(group.prompt_id, 0)
        if self._step < 2 * last:  # So a prompt that fails n times gets about log n lines.
            return
        found = Counter(rollout.found_answer for rollout in rollouts if rollout.found_answer)
        commonest, agreeing = found.most_common(1)[0] if found else (None, 0)
        rank = (last > 0, -agreeing, self._places[group.prompt_id])
        if len(self._failures) == MOST_FAILURES:
            if rank > (worst := max(self._failures)):
                return
            del self._failures[worst]
        shown = next((r for r in rollouts if r.found_answer == commonest), rollouts[0])
        [line] = self._lines(group, [shown], about | {"agreeing": agreeing})
        self._failures[rank] = shortened(line, FAILURE_CHARACTERS)

    def _lines(self, group: Group, rollouts: list[Rollout], about: Line) -> list[Line]:
        group_prompt = self._tokenizer.decode(group.prompt_token_ids)
        lines = []
        for rollout in rollouts:
            turns = turns_as_text(rollout, self._tokenizer)
            prompt = turns[0]["context"] if turns else group_prompt
            lines.append(
                {
                    "step": self._step,
                    "prompt_id": group.prompt_id,
                    "question": question_in(prompt),
                    "prompt": prompt,
                    "completion": rollout.text,
                    **about,
                    "tokens": rollout.sampled_length,
                    **rollout.model_dump(include=_ROLLOUT_FIELDS),
                    **({"turns": turns, "end": rollout.end} if turns else {}),
                }
            )
        return lines
