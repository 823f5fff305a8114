"""How a call to an engine can fail. Callers decide by these types and fields, never by text."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "unreachable", "timeout", "error", "refused", "invalid", "malformed", "aborted", "stale"
]
_BAD_PATH_SIGNS = (
    "repo id", "no such", "not found", "not exist", "cannot find", "weights iterator",
)  # fmt: skip
_UNFIT_SIGNS = ("shape", "size", "dimension", "no module or parameter", "safetensor", "header")


@dataclass(eq=False)
class EngineFault(Exception):
    """Cause `invalid` blames the request, and `refused` the engine's set-up. The others may be
    temporary. `status`, `route` and `reply` are set if the engine answered with an HTTP error."""

    cause: Cause
    message: str
    status: int | None = None
    route: str = ""
    reply: str = ""

    def __str__(self) -> str:
        return self.message

    @property
    def is_silence(self) -> bool:
        """Nothing answered, or only a proxy or a server that is starting."""
        return self.cause in ("unreachable", "timeout") or self.status in (502, 503, 504)

    @property
    def may_be_restart(self) -> bool:
        return self.is_silence or self.cause == "stale"

    @property
    def is_bad_path(self) -> bool:
        """The servers have no error code for a folder that is missing or holds no weights."""
        return any(sign in self.reply.lower() for sign in _BAD_PATH_SIGNS)

    @property
    def blames_weights(self) -> bool:
        """Whether the same load would break the next engine too."""
        return False


class UnknownToken(EngineFault):
    """The engine rejected a token id as outside its vocabulary. It may kill the next engine."""


class LoadFailed(EngineFault):
    """The engine answered a request to load a model folder with an error."""

    def __init__(self, fault: EngineFault, left_weights_intact: bool) -> None:
        super().__init__(fault.cause, fault.message, fault.status, fault.route, fault.reply)
        self.left_weights_intact = left_weights_intact


class NeedsRestart(EngineFault):
    """A load failed in a way that leaves the engine beyond repair. See `RESTART_LABEL`."""

    def __init__(self, fault: EngineFault) -> None:
        message = f"{fault} (it stays out until it is restarted)"
        super().__init__(fault.cause, message, fault.status, fault.route, fault.reply)

    @property
    def blames_weights(self) -> bool:
        reply = self.reply.strip().lower()
        # Some of vLLM's loaders check a shape with an `assert` that has no message.
        is_bare_assert = reply.endswith("method failed:") or "with error ''" in reply
        return self.is_bad_path or is_bare_assert or any(sign in reply for sign in _UNFIT_SIGNS)


class AwaitsRestart(EngineFault):
    """The engine needed a restart at an earlier load. Until then it counts as absent."""

    def __init__(self) -> None:
        super().__init__("unreachable", "it failed a load, and stays out until it is restarted")


class KilledByLoad(EngineFault):
    def __init__(self, path: str | None) -> None:
        super().__init__(
            "error",
            f"it died while loading {path}, as SGLang does if a tensor has the wrong shape; the "
            "allocator checks that beforehand if it can see both that folder and the model's",
        )

    @property
    def blames_weights(self) -> bool:
        return True


class CannotServe(EngineFault):
    """The engine answers, but has the wrong model or weights."""

    def __init__(self, message: str) -> None:
        super().__init__("stale", message)


class EnginePaused(EngineFault):
    def __init__(self) -> None:
        super().__init__("timeout", "it is paused, or still starting")


def http_fault(route: str, status: int, reply: str) -> EngineFault:
    cause: Cause = "error"
    if status in (400, 413, 422):
        cause = "invalid"
    elif status < 500 and status not in (408, 409, 425, 429):
        cause = "refused"
    kind = UnknownToken if cause == "invalid" and "vocab" in reply.lower() else EngineFault
    return kind(cause, f"{route} answered {status}: {reply}", status, route, reply)
