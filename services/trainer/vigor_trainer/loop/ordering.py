"""Puts a batch's groups in an order that arrival times cannot change."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vigor_proto import Group, Span


def in_closing_order(groups: Iterable[Group]) -> Iterator[Group]:
    """Each as soon as those before it are in. Sums of floats depend on their order."""
    early: dict[int, _PackedGroup] = {}
    position = 0
    for group in groups:
        if group.position == position:
            yield group
            position += 1
        else:
            early[group.position] = _PackedGroup(group)
        del group  # Or it would stay until the next group has been parsed.
        while position in early:
            yield early.pop(position).unpacked()
            position += 1
    yield from (early.pop(place).unpacked() for place in sorted(early))


class _PackedGroup:
    """A group that waits, at 8 bytes a token and its text.

    Behind one slow rollout, a whole batch may have to.
    """

    def __init__(self, group: Group) -> None:
        self._prompt = array("i", group.prompt_token_ids)
        rollouts = [
            rollout.model_copy(update={"spans": _narrowed(rollout.spans)})
            for rollout in group.rollouts
        ]
        self._rest = group.model_copy(update={"prompt_token_ids": [], "rollouts": rollouts})

    def unpacked(self) -> Group:
        return self._rest.model_copy(update={"prompt_token_ids": self._prompt.tolist()})


def _narrowed(spans: list[Span]) -> list[Span]:
    """The learner computes with float32 logprobs, so narrowing them here changes no result."""
    return [replace(span, logprobs=array("f", span.logprobs)) for span in spans]
