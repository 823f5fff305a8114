"""Stored test sets: parsed once, and kept by hash while there is room."""

from collections import OrderedDict

from vigor_verifier.code.suites import Suite


class SuiteStore:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._suites: OrderedDict[str, Suite] = OrderedDict()

    def get(self, sha256: str) -> Suite | None:
        if sha256 in self._suites:
            self._suites.move_to_end(sha256)
        return self._suites.get(sha256)

    def put(self, sha256: str, suite: Suite) -> None:
        if self.get(sha256):
            return
        self._suites[sha256] = suite
        self.used_bytes += suite.size_bytes
        while self.used_bytes > self.capacity_bytes:
            self.used_bytes -= self._suites.popitem(last=False)[1].size_bytes
