"""Episodes as a run's files show them: their turns as text, and how they went."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from vigor_proto import Rollout


def turns_as_text(episode: Rollout, tokenizer: Any) -> list[dict[str, Any]]:
    """Exactly what the model saw and wrote, control tokens included."""
    tokens = (token for span in episode.spans for token in span.token_ids)
    return [
        {
            "parent": turn.parent,
            "context": tokenizer.decode(list(islice(tokens, turn.context_tokens))),
            "reply": tokenizer.decode(list(islice(tokens, turn.sampled_tokens))),
            "finish_reason": turn.finish_reason,
        }
        for turn in episode.turns
    ]


def episode_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Empty if they are plain completions."""
    if not (episodes := [rollout for rollout in rollouts if rollout.turns]):
        return {}
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "turns": len(turns) / len(episodes),
        "truncated_turns": fmean(turn.finish_reason == "length" for turn in turns),
        "ends": dict(sorted(Counter(str(episode.end) for episode in episodes).items())),
    }
