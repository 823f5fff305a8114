"""Inside a worker: imports the operator's reward functions, calls one, and checks what it gave."""

import inspect
import math
import os
import reprlib
import signal
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from vigor_proto.rewards import LONGEST_PART_NAME, MAX_REWARD_PARTS
from vigor_service.user_code import import_source
from vigor_verifier.workers.child import CannotStart

Job = dict[str, Any]

_KEYWORDS = ("token_counts", "finish_reasons")
_LONGEST_DETAIL = 1000


class _BadReturn(Exception):
    """The function returned, so there is no traceback of its own to show."""


class Plugin:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        parameters = signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._keywords = [name for name in _KEYWORDS if takes_any or name in parameters]
        signature.bind("prompt", "completions", "data", **dict.fromkeys(self._keywords))
        self.traits = {
            "is_async": any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            "needs_token_counts": "token_counts" in parameters
            and parameters["token_counts"].default is inspect.Parameter.empty,
        }

    def call(self, job: Job) -> Any:
        keywords = {name: job[name] for name in self._keywords}
        return self._function(job["prompt"], job["completions"], job["data"], **keywords)

    def reply(self, job: Job, returned: Any) -> dict[str, Any]:
        """Each completion's fields of a verdict, or None where the function declined it."""
        try:
            return {"verdicts": list(map(_verdict, _one_each(returned, len(job["completions"]))))}
        except _BadReturn as error:
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
            return {"error": f"{error}{where}"}


def load_plugins(sources: Mapping[str, str]) -> dict[str, Plugin]:
    _end_children_with_worker()
    sys.stdout = sys.stderr  # Not buffered, so a kill loses none of a plugin's prints.
    return {name: _load(source, name) for name, source in sources.items()}


def _end_children_with_worker() -> None:
    """Forks a watcher, since a service that was killed cannot end what its plugins started."""
    worker = os.getpid()
    if os.fork():
        return
    os.closerange(0, 64)  # The service learns of a worker's exit from its pipes.
    while os.getppid() == worker:
        time.sleep(1)
    os.killpg(worker, signal.SIGKILL)


def _load(source: str, name: str) -> Plugin:
    try:
        return Plugin(getattr(import_source(source), name))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CannotStart(f"the reward function {source}:{name}: {cause}") from None


def _one_each(returned: Any, expected: int) -> list[Any]:
    """A dict of lists, one for each part, becomes a dict for each completion."""
    if not isinstance(returned, Mapping):
        return _listed(returned, expected, "it returned")
    columns = {k: _listed(v, expected, f"as the part {k!r} it gave") for k, v in returned.items()}
    return [{name: column[i] for name, column in columns.items()} for i in range(expected)]


def _listed(returned: Any, expected: int, what: str) -> list[Any]:
    if isinstance(returned, str | bytes | Mapping | set) or not hasattr(returned, "__iter__"):
        raise _BadReturn(f"{what} {_described(returned)}, not a list of rewards")
    if len(rewards := list(returned)) != expected:
        raise _BadReturn(f"{what} {len(rewards)} rewards for {expected} completions")
    return rewards


def _verdict(returned: Any) -> dict[str, Any] | None:
    if returned is None:
        return None
    if not isinstance(returned, Mapping):
        return {"reward": _number(returned, "a reward")}
    parts = dict(returned)
    detail = parts.pop("detail") if isinstance(parts.get("detail", 0), str | None) else None
    if not 0 < len(parts) <= MAX_REWARD_PARTS:
        raise _BadReturn(f"it gave {len(parts)} parts, and a reward has 1 to {MAX_REWARD_PARTS}")
    for name in parts:
        if not (
            isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_PART_NAME
        ):
            raise _BadReturn(f"it gave {_described(name)} as the name of a part")
    parts = {name: _number(value, f"the part {name!r}") for name, value in parts.items()}
    if detail is not None:
        detail = detail[:_LONGEST_DETAIL].encode(errors="replace").decode()
    total = _number(sum(parts.values()), "the sum of its parts")
    return {"reward": total, "rewards": parts, "detail": detail}


def _number(returned: Any, what: str) -> float:
    try:
        number = float(returned)
    except (TypeError, ValueError, OverflowError):
        raise _BadReturn(f"it gave {_described(returned)} as {what}, not a number") from None
    if not math.isfinite(number):
        raise _BadReturn(f"it gave {number} as {what}, which is not finite")
    return number


def _described(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
