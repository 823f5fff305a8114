"""How often a slow response writes to its caller."""

import pytest

from vigor_proto.limits import READ_TIMEOUT_HEADER
from vigor_service.patience import keep_alive_for


@pytest.mark.parametrize(
    ("timeout", "keep_alive_s"),
    [("600", 15), ("inf", 15), ("60.0", 6), ("5", 2), ("-1", 2), ("nan", 2), ("NOT_GIVEN", 2)],
)
def test_a_caller_that_states_a_long_timeout_gets_fewer_newlines(timeout, keep_alive_s):
    assert keep_alive_for({READ_TIMEOUT_HEADER: timeout}) == keep_alive_s


def test_a_caller_that_states_none_may_have_a_short_one():
    assert keep_alive_for({}) == 2
