"""Runs a problem's checker in a confined process of its own, after the program has ended.

Most checkers raise on output that they cannot parse, so a failure alone does not show who is at
fault. The expected output decides: a checker that does not accept it is broken.
"""

import json
import warnings

from vigor_verifier.code import names
from vigor_verifier.sandbox.pool import SandboxWorker
from vigor_verifier.sandbox.protocol import (
    MB,
    NOT_PYTHON,
    RAISED,
    RETURNED,
    Limits,
    Program,
    UnusableTestError,
)

_LIMITS = Limits(time_s=10, memory_bytes=2048 * MB, output_bytes=MB)
_REJECTED = "returned False"
_PARSING_ERRORS = tuple(f"raised {name}" for name in ("ValueError", "IndexError", "StopIteration"))


class Checker:
    def __init__(self, source: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                defined = names.by_name(names.statements(names.parse(source)))
        except names.NOT_PYTHON as error:
            raise UnusableTestError(f"the checker is not Python: {error}") from None
        if "check" not in defined:
            raise UnusableTestError("the checker does not define check(input, expected, output)")
        self.source = source
        self._trusted: set[int] = set()
        """The tests whose expected output it is known to accept."""

    async def why_failed(
        self, worker: SandboxWorker, index: int, given: bytes, expected: bytes, printed: bytes
    ) -> str | None:
        """None if it accepts `printed`. Raises `UnusableTestError` if the checker is at fault."""
        if (objection := await self._objection(worker, given, expected, printed)) is None:
            return None
        if not expected.strip():
            # There is no right output to try, so only the usual ways of refusing are believed.
            if not objection.startswith((_REJECTED, *_PARSING_ERRORS)):
                raise UnusableTestError(f"the checker {objection}")
        elif index not in self._trusted:
            if fault := await self._objection(worker, given, expected, expected):
                raise UnusableTestError(f"on the expected output, the checker {fault}")
            self._trusted.add(index)
        return f"wrong output: the checker {objection}"

    async def _objection(self, worker: SandboxWorker, *streams: bytes) -> str | None:
        texts = [stream.decode(errors="replace").replace("\r\n", "\n") for stream in streams]
        call = "check", json.dumps(texts).encode()
        outcome = await worker.run(Program(self.source, call), _LIMITS)
        kind, body = outcome.report[:1], outcome.report[1:200].decode(errors="replace")
        if outcome.ending.cause != "exit":
            return f"passed its {outcome.ending.cause} limit"
        if kind in (RAISED, NOT_PYTHON):
            return f"raised {body}"
        if kind != RETURNED or outcome.ending.exit_code:
            return f"exited with status {outcome.ending.exit_code}"
        return {"true": None, "false": _REJECTED}.get(body, f"returned {body}, and not a bool")
