"""Runs checks, and prints a line for each."""

from collections.abc import Callable

from vigor_proto import VigorError
from vigor_trainer.display import printable


class Checklist:
    def __init__(self) -> None:
        self.failures = 0

    def check(self, name: str, attempt: Callable[[], str | None], fix: str) -> bool:
        """`attempt` says what it found, or raises the cause."""
        try:
            self.note(name, attempt() or "fine", mark="ok")
        except VigorError as error:
            self.fail(name, error, fix)
            return False
        return True

    def fail(self, name: str, error: VigorError, fix: str) -> None:
        self.failures += 1
        self.note(name, str(error), mark="FAIL")
        self.note("", f"Fix: {fix}.", mark="")

    def note(self, name: str, text: str, mark: str = "note") -> None:
        print(f"{mark:5} {name:11} {printable(text)}", flush=True)
