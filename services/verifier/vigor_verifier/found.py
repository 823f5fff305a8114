"""What a grader reports of the answer that it found in a reply."""

from typing import NamedTuple

from vigor_proto.rewards import LONGEST_FOUND_ANSWER


class Grade(NamedTuple):
    is_right: bool
    detail: str
    found_answer: str | None = None


def quoted(answer: str) -> str:
    """Its start, without the lone surrogates that JSON cannot carry."""
    return answer[:LONGEST_FOUND_ANSWER].encode(errors="replace").decode()
