"""Work that only shows a run, such as its dashboards and diagnoses, must never end it."""

import contextlib
from collections.abc import Callable, Iterator

from vigor_proto.errors import first_line

Warn = Callable[[str], None]


@contextlib.contextmanager
def only_warning(consequence: str, warn: Warn) -> Iterator[None]:
    """Turns any error into a warning, which starts with `consequence`."""
    try:
        yield
    except Exception as error:
        warn(f"{consequence}: {first_line(error)}")
