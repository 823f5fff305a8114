"""For workers that run an operator's own code: importing it, and showing its errors."""

import asyncio
import sys
import traceback
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from vigor_proto.errors import VigorError

_LONGEST_TRACEBACK = 4000


def import_source(source: str) -> Any:
    """The module of a name, or of a path that ends in `.py`."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    if not source.endswith(".py"):
        return import_module(source)
    file = Path(source).resolve(strict=True)
    sys.path.insert(0, str(file.parent))
    module = import_module(file.stem)
    if Path(module.__file__ or "") != file:
        raise ImportError(f"another module is already named {file.stem}; rename the file")
    return module


def load_named(reference: str) -> Any:
    """What `file.py:name` or `module:name` refers to. The file's own errors are let through."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise VigorError(f"{reference!r} is not of the form file.py:name or module:name")
    if source.endswith(".py") and not Path(source).is_file():
        raise VigorError(f"there is no file {Path(source).absolute()}")
    module = import_source(source)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise VigorError(f"{source} has no {name!r}") from None


def users_traceback(error: BaseException) -> str:
    """The error in a line, and then its traceback from the user's outermost frame on."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and _is_ours(report.stack[0].filename):
        del report.stack[0]
    summary = f"{type(error).__name__}: {report!s:.300}".splitlines()[0]
    # An error's message may quote a whole completion.
    parts = (part if len(part) < 1000 else f"{part:.1000}…\n" for part in report.format())
    return f"{summary}\n{''.join(parts)[-_LONGEST_TRACEBACK:].rstrip()}"


def _is_ours(filename: str) -> bool:
    folders = set(Path(filename).parts[:-1])
    is_plumbing = filename.startswith(("<frozen ", str(Path(asyncio.__file__).parent)))
    return is_plumbing or bool(
        folders & {"vigor_agents", "vigor_service", "vigor_verifier", "importlib"}
    )
