import json

import pytest

from vigor_verifier.code.matching import output_matches, result_matches


@pytest.mark.parametrize(
    ("printed", "expected", "matches"),
    [
        ("1 2 \r\n3\t\n\n\n", "1 2\n3", True),
        ("", "\n", True),
        ("1\n2", "1 2", False),
        ("1  2", "1 2", False),
        (" *\n**", "*\n**", False),
        ("1\n\n2", "1\n2", False),
        ("1 2 3", "1 2", False),
        ("yes", "YES", False),
        ("Case 1: 0.3333333", "Case 1: 0.333333333", True),
        ("0.333334", "0.333333", True),
        ("0.333335", "0.333333", False),
        ("1000000500.0", "1000000000.0", True),
        ("1000002000.0", "1000000000.0", False),
        ("2", "2.000000", True),
        ("-0.0", "0.000", True),
        ("1e-07", "0.0000001", True),
        ("0.0000001", "1e-07", True),
        ("2.0", "2", False),
        ("007", "7", False),
        ("1000000008", "1000000007", False),
        ("nan", "1.0", False),
        ("inf", "1.0e+999", False),
        ("1_0.0", "10.0", False),
        ("00e12", "00e34", False),
        ("9" * 5000, "1.5", False),
    ],
)
def test_output(printed, expected, matches):
    assert output_matches(printed.encode(), expected.encode()) is matches


@pytest.mark.parametrize(
    ("returned", "expected", "matches"),
    [
        ({"b": (1, 0.1 + 0.2), "a": None}, {"a": None, "b": [1, 0.3]}, True),
        ({1: 2}, {"1": 2}, True),
        ({"a": 1, "b": 2}, {"a": 1}, False),
        ([1, 2], [2, 1], False),
        ([1, 2], [1], False),
        ([1], 1, False),
        ("1", 1, False),
        (None, 0, False),
        ([], {}, False),
        (3, 3.0000001, True),
        (2.9999999999, 3, True),
        (1000000007.5, 1000000007, False),
        (float(4500000004500000001), 4500000004500000001, False),
        (10**400, 1.0, False),
        (float("nan"), 1, False),
        (float("inf"), 1, False),
        (float("nan"), 1.0, False),
    ],
)
def test_result(returned, expected, matches):
    assert result_matches(json.dumps(returned).encode(), json.dumps(expected).encode()) is matches


@pytest.mark.parametrize("report", [b"", b"\xff", b"[" * 100_000, b"9" * 5000])
def test_a_garbled_result_is_wrong(report):
    assert not result_matches(report, b"1")
