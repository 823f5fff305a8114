"""The HTTP connections with which `Episode` calls the gateway. A process's episodes share them.

They are `http.client`'s, since httpx takes longer to make a client than the service takes for ten
turns.
"""

import contextlib
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import SplitResult

from vigor_proto.limits import CLIENT_KEEP_ALIVE_S

READ_TIMEOUT_S = 300
"""The gateway writes to a waiting request far more often."""

_idle: defaultdict[SplitResult, deque[tuple[HTTPConnection, float]]] = defaultdict(deque)
"""With the time of the last use, oldest first. Threads share these through atomic calls alone."""

# An agent's forked child would otherwise read the replies that are meant for its parent.
os.register_at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def connection_to(url: SplitResult) -> Iterator[HTTPConnection]:
    """Read the whole response inside the block. After an error, the connection is closed."""
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    connection = _recently_used(url) or connect(url.netloc, timeout=READ_TIMEOUT_S)
    try:
        yield connection
    except BaseException:
        connection.close()
        raise
    _idle[url].append((connection, time.monotonic()))


def _recently_used(url: SplitResult) -> HTTPConnection | None:
    """Closes older connections, which the server may be about to close."""
    with contextlib.suppress(IndexError):
        while True:
            connection, used_at = _idle[url].popleft()
            if time.monotonic() - used_at < CLIENT_KEEP_ALIVE_S:
                return connection
            connection.close()
    return None
