"""The strategies of `vigor sample`, against slow and obvious references."""

from itertools import product

import pytest
from scipy.stats import betabinom

from tests.support.plans import play, rules
from vigor_core.settings import SettingsError

BANDS = [(0.2, 0.8), (0, 0), (1, 1), (0, 0.5), (0.01, 0.99), (0.5, 0.5), (0.25, 1)]
EVERY_ORDER = ["".join(digits) for digits in product("01", repeat=8)]


def played(strategy, orders=EVERY_ORDER):
    """Each prompt's name spells out its rewards."""
    return play(strategy, orders, lambda name, index: float(name[index]))


def band(low, high, **more):
    return {"name": "band", "min_pass_rate": low, "max_pass_rate": high, "max_rollouts": 8} | more


def first_decided(order, low, high, confidence):
    for size in range(1, 8):
        correct = order[:size].count("1")
        is_inside = low <= correct / size <= high
        overturning = [
            n for n in range(9 - size) if (low <= (correct + n) / 8 <= high) != is_inside
        ]
        chances = betabinom.pmf(overturning, 8 - size, correct + 0.5, size - correct + 0.5)
        if chances.sum() <= 1 - confidence:
            return size
    return 8


@pytest.mark.parametrize(("low", "high"), BANDS)
def test_a_band_stops_at_the_first_rollout_that_decides(low, high):
    orders = EVERY_ORDER[::5]
    for order, group in played(band(low, high, confidence=0.93), orders).items():
        assert len(group.rewards) == first_decided(order, low, high, 0.93)
        rate = sum(group.rewards) / len(group.rewards)
        assert (group.outcome == "kept") == (low <= rate <= high)


@pytest.mark.parametrize(("low", "high"), BANDS)
def test_at_full_confidence_the_verdict_is_that_of_all_the_rollouts(low, high):
    groups = played(band(low, high, confidence=1))
    for order, group in groups.items():
        assert (group.outcome == "kept") == (low <= order.count("1") / 8 <= high)
    assert sum(len(group.rewards) for group in groups.values()) < 8 * len(groups)


def test_a_prompt_in_the_band_goes_on_for_its_correct_rollouts():
    groups = played(band(0.01, 0.99, min_correct=3), ["10011111", "10000000", "11111111"])
    ends = [(group.outcome, len(group.rewards)) for group in groups.values()]
    assert ends == [("kept", 5), ("kept", 8), ("dropped", 8)]


@pytest.mark.parametrize("wanted", [1, 3, 8])
def test_collecting_stops_at_the_last_correct_rollout_that_is_wanted(wanted):
    for order, group in played({"name": "collect", "correct": wanted, "max_rollouts": 8}).items():
        enough = (size for size in range(9) if order[:size].count("1") == wanted)
        assert len(group.rewards) == next(enough, 8)


@pytest.mark.parametrize(
    ("strategy", "order"),
    [
        ({"name": "collect", "max_rollouts": 4096}, "0" * 4096),
        (band(0, 0, max_rollouts=256, confidence=1), "0" * 256),
    ],
    ids=["collect", "band"],
)
def test_the_largest_group_fits_the_limit_on_rounds(strategy, order):
    assert len(played(strategy, [order])[order].rewards) == len(order)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (band(0.8, 0.2), "low end, 0.8, is above"),
        (band(0.3, 0.32), "no pass rate of 8 rollouts"),
        (band(0, 0.25, min_correct=3), "allows 2 of 8"),
        ({"name": "collect", "correct": 17}, "16 rollouts cannot hold 17"),
    ],
)
def test_settings_that_no_prompt_could_meet_are_refused(strategy, message):
    with pytest.raises(SettingsError, match=message):
        rules(strategy)
