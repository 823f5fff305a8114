"""Grades math and multiple choice, under limits that the kernel enforces."""

import contextlib
import resource
import signal
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from vigor_proto.golds import UnusableGold
from vigor_verifier.choice import grade_choice, read_choices
from vigor_verifier.found import Grade
from vigor_verifier.math.grader import grade, read_gold
from vigor_verifier.workers.child import Handler, serve_jobs

_Grader = Callable[..., Grade]

# The same text would raise these again, so an `error` would be retried until its batch failed.
# Any other exception ends the worker, and is an `error`.
_FAULTS_OF_TEXT = (MemoryError, RecursionError, ArithmeticError, LookupError, ValueError)


def _prepare(options: dict[str, Any]) -> Handler:
    memory = options["memory_mb"] * 2**20
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    return partial(_answer, options["cpu_s"])


def _allow_cpu(seconds: float) -> None:
    """SIGPROF counts only this process's CPU time, and kills it even inside a C call."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _answer(cpu_s: float, job: dict[str, Any]) -> dict[str, Any]:
    try:
        _allow_cpu(cpu_s)
        grader = _grader(job)
        return {"grades": [_grade(grader, text, why, cpu_s) for text, why in job["replies"]]}
    except UnusableGold as error:
        return {"fault": str(error)}
    except _FAULTS_OF_TEXT as error:
        return {"fault": _logged("the gold answer", error)}
    finally:
        _allow_cpu(0)


def _grader(job: dict[str, Any]) -> _Grader:
    shared = {"answer_format": job["format"], "prompt": job["prompt"]}
    if job["type"] == "choice":
        return partial(grade_choice, read_choices(job["options"], job["answer"]), **shared)
    return partial(grade, read_gold(job["answer"]), tolerance=job["tolerance"], **shared)


def _grade(grader: _Grader, text: str, reason: str | None, cpu_s: float) -> Grade:
    _allow_cpu(cpu_s)
    try:
        return grader(text, finish_reason=reason)
    except _FAULTS_OF_TEXT as error:
        return Grade(False, _logged("the answer", error))


def _logged(what: str, error: Exception) -> str:
    traceback.print_exc(limit=-5)
    return f"{what} could not be read ({type(error).__name__})"


if __name__ == "__main__":
    serve_jobs(_prepare)
