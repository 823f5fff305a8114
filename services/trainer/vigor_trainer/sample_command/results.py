"""Turns a row and its group into a line of the output."""

import json
from dataclasses import dataclass
from typing import Any

from vigor_proto import Group
from vigor_trainer.config import Config
from vigor_trainer.data.loading import LoadedRow
from vigor_trainer.data.sampled_rows import EPISODES
from vigor_trainer.episodes import turns_as_text
from vigor_trainer.sample_command.goal import SampleGoal


@dataclass(frozen=True)
class RowFailure:
    """A row that could not be scored. It has no pass rate."""

    position: int
    cause: str


@dataclass(frozen=True)
class RowResult:
    position: int
    source: str
    pass_rate: float
    generated: int
    """Its rollouts, with any that came after the last correct one that was wanted."""
    cut_off: int
    versions: set[int]
    """The policy versions that wrote them."""
    wrong_detail: str | None
    """What the verifier said of a wrong one."""
    best_correctness: float
    line: bytes | None = None
    """None for a row outside the band."""
    completions: int = 0
    """The correct ones in the line."""
    cut_off_completions: int = 0
    for_fine_tuning: str | None = None
    """As JSON, what `--sft` needs beside the line."""


class ResultMaker:
    def __init__(self, config: Config, goal: SampleGoal, tokenizer: Any) -> None:
        self._config, self._goal, self._tokenizer = config, goal, tokenizer
        self._is_mix = len({source.name for source in config.data.train_sources}) > 1

    def of(self, row: LoadedRow, group: Group) -> RowResult | RowFailure:
        if group.outcome == "error":
            return RowFailure(row.position, f"{row.example.id}: {group.error}")
        rollouts, wanted = group.rollouts, self._goal.until_correct
        correct = [rollout for rollout in rollouts if rollout.correct]
        chosen = correct[:wanted]
        count, pass_rate = len(rollouts), len(correct) / len(rollouts)
        if len(chosen) == wanted and not self._goal.keep:
            count = chosen[-1].index + 1
            pass_rate = len(chosen) / count
        facts: dict[str, Any] = {
            "position": row.position,
            "source": row.example.source,
            "pass_rate": pass_rate,
            "generated": len(rollouts),
            "cut_off": sum(rollout.finish_reason == "length" for rollout in rollouts),
            "versions": {v for r in rollouts for v in (r.policy_version, r.newest_policy_version)},
            "wrong_detail": next((r.detail for r in rollouts if not r.correct), None),
            "best_correctness": max(rollout.correctness for rollout in rollouts),
        }
        if group.outcome != "kept":
            return RowResult(**facts)
        line = row.original.columns(row.example.source if self._is_mix else None) | {
            "pass_rate": pass_rate,
            "rollouts": count,
            "correct_completions": [rollout.text for rollout in chosen],
        }
        if self._config.agent:
            line[EPISODES] = [turns_as_text(episode, self._tokenizer) for episode in chosen]
        whole = [place for place, rollout in enumerate(chosen) if rollout.finish_reason == "stop"]
        return RowResult(
            **facts,
            # In ASCII, so that the file reads the same under the `encoding` of its source.
            line=json.dumps(line).encode() + b"\n",
            completions=len(chosen),
            cut_off_completions=len(chosen) - len(whole),
            for_fine_tuning=self._for_fine_tuning(row, whole) if whole else None,
        )

    def _for_fine_tuning(self, row: LoadedRow, whole: list[int]) -> str:
        options = row.original.config.chat_template_kwargs | (row.row_options or {})
        facts = {"prompt": row.example.prompt, "options": options, "whole": whole}
        return json.dumps(facts, default=str)
