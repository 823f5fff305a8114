"""Loopback ports for servers that have yet to start."""

import socket
import sys

from vigor_cli.stack.launches import HOST
from vigor_proto import VigorError


class ReservedPorts:
    """An engine may load for minutes before it binds its port. Meanwhile the system would give
    that port to any program that asks for a free one, and the engine would fail to start."""

    def __init__(self) -> None:
        self._holders: dict[int, socket.socket] = {}

    def reserve(self, wanted: int = 0) -> int:
        """The wanted port, or for 0 a free one. It stays reserved until `close`."""
        if wanted in self._holders:
            raise VigorError(f"port {wanted} is given to two servers")
        while True:
            holder = _bound_to(wanted)
            port: int = holder.getsockname()[1]
            # Only Linux lets a server bind a port that a socket holds without listening.
            if sys.platform != "linux":
                holder.close()
            if self._holders.setdefault(port, holder) is holder:
                return port

    def close(self) -> None:
        while self._holders:
            self._holders.popitem()[1].close()


def _bound_to(port: int) -> socket.socket:
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind((HOST, port))
    except (OSError, OverflowError):
        holder.close()
        raise VigorError(f"port {port} is already in use, or not allowed") from None
    return holder
