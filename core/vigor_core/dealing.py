"""Splits a step's groups into mini-batches."""

import heapq
import math
from collections.abc import Sequence


def deal(group_sizes: Sequence[int], prompts_each: int) -> list[list[int]]:
    """Mini-batches of group indices, each with at most `prompts_each`, and about equal rollouts.

    Whole groups go, largest first, to the mini-batch that has room and the fewest rollouts.
    """
    hands: list[list[int]] = [[] for _ in range(math.ceil(len(group_sizes) / prompts_each))]
    with_room = [(0, hand) for hand in range(len(hands))]
    for group in sorted(range(len(group_sizes)), key=lambda group: -group_sizes[group]):
        rollouts, hand = heapq.heappop(with_room)
        hands[hand].append(group)
        if len(hands[hand]) < prompts_each:
            heapq.heappush(with_room, (rollouts + group_sizes[group], hand))
    return [sorted(hand) for hand in hands]
