"""Test sets made ready to run, and the rule by which each style of test passes."""

import hashlib
import json
import marshal
import secrets
import signal
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vigor_proto.tasks import AssertTests, CallTests, StdioTests
from vigor_verifier.code.matching import output_matches, result_matches
from vigor_verifier.sandbox.pool import Outcome
from vigor_verifier.sandbox.protocol import (
    MAX_FILE_BYTES,
    MB,
    NOT_PYTHON,
    RAISED,
    RETURNED,
    Program,
)

_TEST_FILE = "<test>"
_OVERHEAD_BYTES = 200
_LIMIT_NAMES = {"time": "time", "output": "output", "disk": "scratch folder's"}

# Public test sets are full of invalid escapes, which would each be printed to the log.
warnings.filterwarnings("ignore", module=_TEST_FILE)


class Case(NamedTuple):
    given: bytes
    """Standard input, the JSON of the arguments, or the compiled statement."""
    expected: bytes = b""

    @property
    def output_limit(self) -> int:
        """Room for longer decimals and trailing whitespace."""
        return min(MAX_FILE_BYTES, MB + 8 * len(self.expected))


@dataclass(frozen=True)
class Suite:
    digest: bytes
    cases: Sequence[Case] = ()
    function: str | None = None
    setup: bytes | None = None
    fault: str | None = None
    """Why no program can be judged by it."""

    @property
    def size_bytes(self) -> int:
        cases = sum(len(case.given) + len(case.expected) + _OVERHEAD_BYTES for case in self.cases)
        return cases + len(self.setup or b"") + _OVERHEAD_BYTES

    def program(self, source: str, case: Case) -> tuple[Program, bytes]:
        """What to run for a case, and its standard input."""
        if self.function:
            return Program(source, call=(self.function, case.given)), b""
        if self.setup:
            proof = secrets.token_bytes(16)
            return Program(source, checks=(self.setup, case.given), proof=proof), b""
        return Program(source), case.given


class _UnusableError(Exception):
    pass


def prepare(tests: StdioTests | CallTests | AssertTests) -> Suite:
    function = setup = None
    try:
        if not tests.cases:
            raise _UnusableError("the test set has no cases")
        if isinstance(tests, StdioTests):
            cases = [Case(_text(case.input), _text(case.output)) for case in tests.cases]
        elif isinstance(tests, CallTests):
            function = _function_name(tests.function)
            cases = [Case(_json(case.args), _json(case.expected)) for case in tests.cases]
        else:
            setup = _compiled(tests.setup, "the setup")
            cases = [_statement(text, number) for number, text in enumerate(tests.cases, 1)]
        if any(len(case.expected) >= MAX_FILE_BYTES for case in cases):
            raise _UnusableError(f"a case expects more than {MAX_FILE_BYTES // MB} MB of output")
    except _UnusableError as fault:
        return Suite(b"", fault=str(fault))
    digest = hashlib.sha256(tests.model_dump_json().encode()).digest()
    return Suite(digest, cases, function, setup)


def _text(text: str) -> bytes:
    return text.replace("\r\n", "\n").encode()


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def _function_name(name: str) -> str:
    if not name.isidentifier():
        raise _UnusableError(f"{name[:100]!r} is not the name of a function")
    return name


def _statement(text: str, number: int) -> Case:
    if not text.strip():
        raise _UnusableError(f"test {number} is empty, so every program would pass it")
    return Case(_compiled(text, f"test {number}"))


def _compiled(text: str, name: str) -> bytes:
    try:
        # `optimize=0` keeps the asserts even if the service runs under `python -O`.
        return marshal.dumps(compile(text, _TEST_FILE, "exec", dont_inherit=True, optimize=0))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise _UnusableError(f"{name} is not valid Python: {error}") from None


def why_failed(program: Program, case: Case, outcome: Outcome) -> str | None:
    """None if the test passed."""
    ending, kind, body = outcome.ending, outcome.report[:1], outcome.report[1:]
    if ending.cause != "exit":
        return f"over the {_LIMIT_NAMES[ending.cause]} limit"
    if ending.exit_code < 0:
        return f"killed by a signal: {signal.strsignal(-ending.exit_code)}"
    if ending.exit_code and kind in (RAISED, NOT_PYTHON):
        return body[:400].decode(errors="replace")
    if ending.exit_code:
        return f"exited with status {ending.exit_code}"
    if program.is_script:
        return None if output_matches(outcome.stdout, case.expected) else "wrong output"
    if kind != RETURNED or (program.checks and body != program.proof):
        return "exited before the test ended"
    return None if program.checks or result_matches(body, case.expected) else "wrong result"
