"""Test sets made ready to run, and the rule by which each style of test passes."""

import hashlib
import json
import marshal
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vigor_proto.tasks import AssertTests, CallTests, StdioTests
from vigor_verifier.code import asserts
from vigor_verifier.code.checkers import Checker
from vigor_verifier.code.matching import EXACT, Leniency, output_matches, result_matches
from vigor_verifier.sandbox.pool import RunOutput
from vigor_verifier.sandbox.protocol import (
    MAX_FILE_BYTES,
    MB,
    NOT_PYTHON,
    RAISED,
    RETURNED,
    UNUSABLE,
    UNUSED,
    Program,
    Test,
    UnusableTestError,
)

_OVERHEAD_BYTES = 200
_LIMIT_NAMES = {"time": "time", "output": "output", "disk": "scratch folder's"}


class Case(NamedTuple):
    given: bytes
    """Standard input, the JSON of the arguments, or the marshalled `Test`."""
    expected: bytes = b""


@dataclass(frozen=True)
class Suite:
    digest: bytes
    cases: Sequence[Case] = ()
    function: str | None = None
    setup: bytes | None = None
    wanted: frozenset[str] = frozenset()
    """The names that the tests may take from the program. There are none with `stdio`."""
    fault: str | None = None
    """Why no program can be judged by it."""
    leniency: Leniency = EXACT
    checker: Checker | None = None

    @property
    def is_stdio(self) -> bool:
        return not (self.function or self.setup)

    def output_limit(self, case: Case) -> int:
        """Room for longer decimals and trailing whitespace, or for another right output."""
        return min(MAX_FILE_BYTES, (16 if self.checker else 1) * MB + 8 * len(case.expected))

    @property
    def size_bytes(self) -> int:
        cases = sum(len(case.given) + len(case.expected) + _OVERHEAD_BYTES for case in self.cases)
        shared = len(self.setup or b"") + (len(self.checker.source) if self.checker else 0)
        return cases + shared + _OVERHEAD_BYTES

    def job(self, source: str, prefix: str, case: Case) -> tuple[Program, bytes, Test | None]:
        """What to run for a case: the program, its standard input, and its assert-style test."""
        if self.function:
            return Program(source, call=(self.function, case.given)), b"", None
        if self.setup:
            test = Test(*marshal.loads(case.given))._replace(setup=self.setup)
            return Program(source, serves_test=True), b"", asserts.with_prefix(test, prefix)
        return Program(source), case.given, None


def prepare(tests: StdioTests | CallTests | AssertTests) -> Suite:
    function = setup = checker = None
    leniency = EXACT
    wanted: frozenset[str] = frozenset()
    try:
        if not tests.cases:
            raise UnusableTestError("the test set has no cases")
        if isinstance(tests, StdioTests):
            cases = [Case(_text(case.input), _text(case.output)) for case in tests.cases]
            leniency = Leniency(tests.ignore_case, tests.ignore_spacing)
            checker = None if tests.checker is None else Checker(tests.checker)
        elif isinstance(tests, CallTests):
            function = _function_name(tests.function)
            wanted = frozenset([function])
            cases = [Case(_json(case.args), _json(case.expected)) for case in tests.cases]
        else:
            setup, read, wanted = asserts.read_tests(tests.setup, tests.cases)
            cases = [Case(marshal.dumps(tuple(test))) for test in read]
        if any(len(case.expected) >= MAX_FILE_BYTES for case in cases):
            raise UnusableTestError(f"a case expects more than {MAX_FILE_BYTES // MB} MB of output")
    except UnusableTestError as fault:
        return Suite(b"", fault=str(fault))
    digest = hashlib.sha256(tests.model_dump_json().encode()).digest()
    return Suite(digest, cases, function, setup, wanted, leniency=leniency, checker=checker)


def _text(text: str) -> bytes:
    return text.replace("\r\n", "\n").encode()


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def _function_name(name: str) -> str:
    if not name.isidentifier():
        raise UnusableTestError(f"{name[:100]!r} is not the name of a function")
    return name


def why_failed(suite: Suite, case: Case, outcome: RunOutput) -> str | None:
    """None if the test passed, or only its checker remains to be asked.

    Raises `UnusableTestError` if the fault is the test's.
    """
    ending, kind, body = outcome.ending, outcome.report[:1], outcome.report[1:]
    if ending.cause != "exit":
        return f"over the {_LIMIT_NAMES[ending.cause]} limit"
    if (lowest := min(ending.exit_code, ending.test_exit_code)) < 0:
        return f"killed by a signal: {signal.strsignal(-lowest)}"
    if ending.exit_code and kind in (RAISED, NOT_PYTHON):
        return _message(body)
    if ending.exit_code:
        return f"exited with status {ending.exit_code}"
    if suite.is_stdio:
        passes = suite.checker or output_matches(outcome.stdout, case.expected, suite.leniency)
        return None if passes else "wrong output"
    if suite.setup:
        kind, body = outcome.test_report[:1], outcome.test_report[1:]
        if kind == UNUSABLE:
            raise UnusableTestError(_message(body))
        if kind in (RAISED, UNUSED):
            return _message(body) if kind == RAISED else None
    if kind != RETURNED:
        return "exited before the test ended"
    return None if suite.setup or result_matches(body, case.expected) else "wrong result"


def _message(body: bytes) -> str:
    return body[:400].decode(errors="replace")
