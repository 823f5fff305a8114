"""`python keyed_engine.py MODULE FLAGS...` runs vLLM or SGLang behind the API key, if there is one.

Neither server can be given a key safely by itself. vLLM's leaves the routes that replace its
weights open. SGLang takes one only as a flag, which any user of the machine can read, and logs it.
"""

import hmac
import logging
import os
import runpy
import sys
from collections.abc import Awaitable, Callable
from typing import Any

_OPEN_PATHS = ("/health", "/metrics", "/metrics/")
_Send = Callable[[dict[str, Any]], Awaitable[None]]


def _key() -> str:
    """The one that the allocator sends."""
    return os.environ.get("VIGOR_ENGINE_API_KEY") or os.environ.get("VIGOR_API_KEY", "")


class VllmKeyGuard:
    """ASGI middleware, which vLLM imports by its name."""

    def __init__(self, app: Callable[[dict[str, Any], Any, _Send], Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {_key()}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: _Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS
        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        if is_open or hmac.compare_digest(offered, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b'{"error": "send the API key"}'})


def _hide_from_logs(key: str) -> None:
    make_record = logging.getLogRecordFactory()

    def without_key(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if isinstance(record.msg, str):
            record.msg = record.msg.replace(key, "<API key>")
        return record

    logging.setLogRecordFactory(without_key)


def _main(module: str, flags: list[str]) -> None:
    has_own_key = "VLLM_API_KEY" in os.environ or any(f.startswith("--api-key") for f in flags)
    if _key() and not has_own_key:
        if module.startswith("vllm"):
            flags += ["--middleware", "keyed_engine.VllmKeyGuard"]
        else:
            # The system keeps showing the command line that the process began with.
            flags += [f"--api-key={_key()}"]
            _hide_from_logs(_key())
    # As under `python -m`, the working directory comes first. This folder then hides no module.
    sys.path[:] = ["", *sys.path[1:], sys.path[0]]
    sys.argv[1:] = flags
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
