"""What passes between the service and a worker: one JSON object a line."""

from typing import Any

import msgspec

MAX_LINE_BYTES = 64 * 2**20
HEARTBEAT_S = 0.5


class Start(msgspec.Struct, tag=True):
    episode: dict[str, Any]
    """The fields of `Episode`."""


class Stop(msgspec.Struct, tag=True):
    key: str


class Heartbeat(msgspec.Struct, tag=True):
    """The first says that the agent is loaded."""


class CannotLoad(msgspec.Struct, tag=True):
    error: str


class Ended(msgspec.Struct, tag=True):
    key: str
    reward: float | dict[str, float] | None = None
    text: str | None = None
    error: str | None = None
    is_outage: bool = False


ToWorker = Start | Stop
FromWorker = Heartbeat | CannotLoad | Ended


def line(message: msgspec.Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"
