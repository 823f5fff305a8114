"""Makes Python's garbage collector run seldom, for a server with many requests in flight."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 250_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Requests in flight live long enough for the default collector to scan each several times,
    which took a fifth of the allocator's CPU."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
