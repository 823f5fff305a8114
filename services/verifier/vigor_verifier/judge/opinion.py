"""Reads the judge's answer. Anything doubtful is refused, since a guess would become a reward."""

import json
import re
from typing import Any, NamedTuple

from vigor_verifier.reasoning import reply_in

RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "opinion",
        "schema": {
            "type": "object",
            # The reason is first, so that the model has written it before it picks a score.
            "properties": {
                "reason": {"type": "string", "maxLength": 600},
                "score": {"type": "number", "minimum": 0, "maximum": 1},
            },
            "required": ["reason", "score"],
            "additionalProperties": False,
        },
    },
}

_LONGEST_REASON = 1000
_MOST_OBJECTS = 64
_OBJECT_START = re.compile(r'\{\s*"')
_decode = json.JSONDecoder(strict=False).raw_decode


class Opinion(NamedTuple):
    score: float
    reason: str


class UnreadableOpinion(Exception):
    """The message says what the judge's answer lacks."""


def read_opinion(answer: str, graded: str) -> Opinion:
    """Reasoning, a code fence or words may surround the object. `graded` is the scored reply."""
    text = answer.strip()
    objects = _scored_objects(text)
    if list(objects) != [text]:
        # A judge may quote a score that the graded reply gave itself, as it explains a bad one.
        objects = _scored_objects(reply_in(text).text)
        objects = {source: found for source, found in objects.items() if source not in graded}
    if not objects:
        raise UnreadableOpinion(f"it holds no JSON object with a score: {text[:200]!r}")
    *others, last = objects.values()
    score = last["score"]
    if any(other["score"] != score for other in others):
        raise UnreadableOpinion(f"it holds several scores: {text[:200]!r}")
    if type(score) not in (int, float) or not 0 <= score <= 1:
        raise UnreadableOpinion(f"its score is {score!r:.50}, not a number from 0 to 1")
    reason = str(last.get("reason") or "")[:_LONGEST_REASON]
    return Opinion(float(score), reason.encode(errors="replace").decode())


def _scored_objects(text: str) -> dict[str, dict[str, Any]]:
    """The outermost JSON objects that have a score, by their text."""
    objects: dict[str, dict[str, Any]] = {}
    end = 0
    for _ in range(_MOST_OBJECTS):
        if not (start := _OBJECT_START.search(text, end)):
            return objects
        try:
            found, end = _decode(text, start.start())
        except (ValueError, RecursionError):
            end = start.end()
            continue
        if "score" in found:
            objects[text[start.start() : end]] = found
    raise UnreadableOpinion(f"it holds {_MOST_OBJECTS} JSON objects or more")
