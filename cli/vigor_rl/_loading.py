"""Inside a worker: reads back the functions that were given in Python.

As a script, it tries that once, so that a function which cannot be loaded stops a run early.
"""

import functools
import linecache
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from vigor_proto.errors import VigorError
from vigor_service.user_code import users_traceback

PRIVATE_FOLDER = "VIGOR_PRIVATE_FOLDER"
"""Names the temporary folder of one call. A pickle may hold keys, so no run folder gets one."""
FILE_PREFIX = "given_"
"""Begins the name of each file that stands for a function."""
FAILURE_FILE = "loading-failure"


def load(kind: str, name: str) -> Any:
    if PRIVATE_FOLDER not in os.environ:
        raise VigorError(
            f"{name} was given to vigor_rl.train, and a run folder does not keep it; call that "
            "again, or put it in a file and name that in the config"
        )
    return _functions(kind)[name]


@functools.cache
def _functions(kind: str) -> dict[str, Any]:
    """One pickle holds them all, so that those which share a variable still do."""
    with Path(os.environ[PRIVATE_FOLDER], f"{kind}.pickle").open("rb") as file:
        search_path, sources, module_values = pickle.load(file)
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        for name, lines in sources.items():
            # A cell has no file. With no time of change, `linecache` never looks for one.
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        functions: dict[str, Any] = pickle.load(file)
    for name in module_values.keys() & sys.modules.keys():
        members = vars(sys.modules[name])
        for key, value in module_values[name].items():
            # A value that is the same stays the same object, which others may refer to.
            if type(members.get(key)) is not type(value) or members.get(key) != value:
                members[key] = value
    return functions


if __name__ == "__main__":
    try:
        for kind in sys.argv[1:]:
            _functions(kind)
    except BaseException as error:
        cause = f"the {kind} cannot be loaded in a worker process: {users_traceback(error)}"
        Path(os.environ[PRIVATE_FOLDER], FAILURE_FILE).write_bytes(cause.encode(errors="replace"))
    os._exit(0)  # Without waiting for the threads that an import started.
