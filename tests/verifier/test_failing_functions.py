"""A reward function that fails on one completion still scores the others."""

import pytest

from tests.support.verifiers import custom_item, running_verifier


@pytest.fixture(scope="module")
def verifier():
    flags = ["--plugin", "tests.support.reward_plugins:fragile", "--plugin-timeout-s", 1]
    with running_verifier(*flags) as running:
        yield running


@pytest.mark.parametrize(
    ("order", "failure", "cause", "place"),
    [
        ("raise", "function", "fragile failed: LookupError: a fault in the plugin\n", "in _obey"),
        ("quit", "function", "SystemExit: giving up", "in _obey"),
        ("crash", "function", "exited with code -11", "in _obey"),
        ("hang", "timeout", "--plugin-timeout-s", "in _obey"),
        ("dict", "function", "the str 'high' as the part 'score'", "line"),
    ],
)
def test_only_the_completion_at_fault_gets_an_error(verifier, order, failure, cause, place):
    [[before, failed, after]] = verifier.verify(custom_item("fragile", None, "a", order, "b"))
    assert (before["reward"], after["reward"]) == (1, 1)
    assert (failed["status"], failed["reward"], failed["failure"]) == ("error", None, failure)
    assert all(part in failed["detail"] for part in (cause, "reward_plugins.py", place))
    assert "vigor_verifier" not in failed["detail"]


def test_an_item_is_not_held_for_a_timeout_on_every_completion(verifier):
    [verdicts] = verifier.verify(custom_item("fragile", "hang", *"abcdefgh"))
    assert {verdict["status"] for verdict in verdicts} == {"error"}
    assert [verdict["failure"] for verdict in verdicts] == ["timeout"] * 2 + [None] * 6
