"""What the loop keeps of a batch. benchmarks/trainer_memory.py measures the whole process."""

import random
import tracemalloc
from array import array

from vigor_proto import Group, Rollout
from vigor_trainer.loop.ordering import in_closing_order
from vigor_trainer.loop.results import StepResults


def group(position, tokens=4, masked=False):
    chance = random.Random(position)
    rollouts = [
        Rollout(
            index=index,
            round=1,
            token_ids=[chance.randrange(2**31) for _ in range(tokens)],
            logprobs=array("f", (-chance.random() for _ in range(tokens))).tolist(),
            loss_mask=[chance.randrange(2) for _ in range(tokens)] if masked else None,
            text=f"text {position} {index}",
            finish_reason="stop",
            reward=index,
            advantage=index - 0.5,
            policy_version=0,
            newest_policy_version=0,
        )
        for index in range(2)
    ]
    return Group(
        seq=1,
        position=position,
        prompt_id=f"p{position}",
        prompt_token_ids=[position, 7],
        outcome="kept",
        rollouts=rollouts,
    )


def test_groups_are_released_in_closing_order_as_early_as_they_can_be():
    arrived = []

    def arriving(positions):
        for position in positions:
            arrived.append(position)
            yield group(position)

    released = [(g.position, len(arrived)) for g in in_closing_order(arriving([1, 0, 3, 2, 4]))]
    assert released == [(0, 2), (1, 2), (2, 4), (3, 4), (4, 5)]


def test_a_group_that_waited_is_unchanged():
    groups = [group(position, masked=position % 2) for position in range(50) if position != 40]
    assert list(in_closing_order(random.Random(0).sample(groups, len(groups)))) == groups


def test_a_batch_that_arrives_backwards_is_never_held_as_lists():
    count, tokens = 64, 2000
    results = StepResults([f"p{position}" for position in range(count)])
    tracemalloc.start()
    try:
        for each in in_closing_order(group(p, tokens) for p in reversed(range(count))):
            results.add(each)
        del each
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / (2 * count * tokens) < 14
    assert kept / (2 * count * tokens) < 2
    assert results.lengths["p9"] == [tokens, tokens]
